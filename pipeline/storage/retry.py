"""Which storage errors are transient, and how often tenacity tries again after them."""

import errno
import io
import logging
from collections.abc import Callable
from typing import IO, Any, TypeVar

import tenacity

from pipeline.errors import RunError, first_line

log = logging.getLogger("shardgen")

Value = TypeVar("Value")
MAX_ATTEMPTS = 7
FIRST_PAUSE_SECONDS = 0.5  # it doubles, so the pauses add up to 32 seconds
PERMANENT = (FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError, NotImplementedError, ValueError)
DISK_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ENOMEM, errno.EMFILE)


class OutageError(RunError):
    """Every attempt has failed."""


def retried(what: str, call: Callable[[], Value], is_hopeless: Callable[[], bool] = lambda: False) -> Value:
    """Raises a permanent error as it is, and else `OutageError`. `what` reads like "read s3://a/b"."""

    def warn(state: Any) -> None:
        log.warning("cannot %s (%s); trying again", what, _describe(state.outcome.exception()))

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: is_retryable(error) and not _lacks_credentials(error)),
        wait=tenacity.wait_exponential(FIRST_PAUSE_SECONDS),
        stop=lambda state: state.attempt_number >= MAX_ATTEMPTS or is_hopeless(),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return attempts(call)
    except Exception as error:
        if not is_retryable(error):
            raise
        raise OutageError(f"cannot {what}: {_describe(error)}; check the storage and its credentials") from None


def is_retryable(error: BaseException) -> bool:
    """Every storage client has errors of its own, so the permanent ones are listed, not the transient ones."""
    if isinstance(error, FileNotFoundError):
        # Over HTTP, fsspec calls every failure "not found".
        from aiohttp import ClientConnectionError  # slow to import, and seldom needed

        cause = error.__cause__
        if isinstance(status := getattr(cause, "status", None), int):
            return status in (408, 429) or status >= 500
        return isinstance(cause, ClientConnectionError | TimeoutError)
    return isinstance(error, Exception) and not isinstance(error, (*PERMANENT, RunError))


def is_disk_fault(error: BaseException) -> bool:
    """Of a disk or a network mount, as opposed to a wrong path or a damaged file."""
    return isinstance(error, OSError) and error.errno in DISK_FAULTS


class RetryingReader(io.RawIOBase):
    """A remote file whose every request is `retried`. An fsspec file keeps its place when a read fails."""

    def __init__(self, name: str, open_file: Callable[[], IO[bytes]]) -> None:
        self._what = f"read {name}"
        self._file = retried(self._what, open_file)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return self.tell()

    def readinto(self, buffer: Any) -> int:
        content = retried(self._what, lambda: self._file.read(len(buffer)))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        if hasattr(self, "_file"):  # it is also called after a failed open
            self._file.close()
        super().close()


def _lacks_credentials(error: BaseException) -> bool:
    return "credentials" in type(error).__name__.lower()


def _describe(error: BaseException) -> str:
    return first_line(error.__cause__ or error) if isinstance(error, FileNotFoundError) else first_line(error)

"""Tries remote storage again after errors that may pass."""

import io
import logging
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from pipeline.errors import RunError, first_line, without_credentials

log = logging.getLogger("shardgen")

Value = TypeVar("Value")
PAUSES_SECONDS = (0.5, 1, 2, 4, 8, 16)
LASTING = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    NotImplementedError,
    ValueError,
)


def retried(what: str, call: Callable[[], Value]) -> Value:
    """Raises what lasts as it is, and `RunError` for what does not pass. `what` reads like "read s3://a/b"."""
    pauses = list(PAUSES_SECONDS)
    while True:
        try:
            return call()
        except LASTING:
            raise
        except Exception as error:  # every storage client has errors of its own
            reason = without_credentials(first_line(error))
            if not pauses or "credentials" in type(error).__name__.lower():
                raise RunError(f"cannot {what}: {reason}; check the storage and its credentials") from None
            log.warning("cannot %s (%s); trying again", what, reason)
            time.sleep(pauses.pop(0))


class RetryingReader(io.RawIOBase):
    """A remote file that is opened again, at the same place, after a failed read."""

    def __init__(self, name: str, open_file: Callable[[], IO[bytes]]) -> None:
        self._what, self._open_file, self._position = f"read {name}", open_file, 0
        self._file: IO[bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._attempt(lambda file: file.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._attempt(lambda file: file.read(len(buffer)))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def _attempt(self, action: Callable[[IO[bytes]], Value]) -> Value:
        def once() -> Value:
            file, self._file = self._file, None
            if file is None:
                file = self._open_file()
                if self._position:
                    file.seek(self._position)
            value, self._file = action(file), file
            return value

        return retried(self._what, once)

"""Reads the files that a row names. The driver does this, because other nodes may not reach them."""

import base64
import io
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

from pipeline.errors import BadRowError, JobError, RunError, first_line, without_credentials
from pipeline.prompts.media.mp3 import lacks_length
from pipeline.prompts.media.roots import WEB, MediaRoots
from pipeline.prompts.prompt import ROW_FILES
from pipeline.storage.files import File
from workers.checkpoints.images import is_image, needs_conversion
from workers.protocol.requests import RowError

MAX_AUDIO_BYTES = 4 << 30  # the most that a WAV file can hold
MAX_IMAGE_BYTES = 512 << 20  # the most pixels that are allowed, in 16-bit RGBA
BLOCK_BYTES = 16 << 20
# The first bytes of what libsndfile reads: WAV, FLAC, Ogg, MP3, AIFF, CAF, AU and SPHERE.
AUDIO_SIGNATURE = re.compile(rb"RIF[FX]|riff|RF64|fLaC|OggS|ID3|\xff[\xe0-\xff]|FORM|caff|\.snd|dns\.|NIST")
BASE64 = re.compile(r"[A-Za-z0-9+/]{60}[A-Za-z0-9+/\s]*=*\s*")
NEVER_CONVERTED = (".jpg", ".jpeg", ".wav", ".flac", ".ogg")


class OverBudgetError(Exception):
    pass


class MediaFile(NamedTuple):
    name: str  # for messages
    content: bytes

    def fault(self, message: str) -> BadRowError:
        """A rerun notices that a file has changed, but not one on the web. So that is tried again."""
        return BadRowError(message, is_transient=self.name.lower().startswith(WEB))


def references_in(values: Iterable[Any]) -> list[str | bytes]:
    """Paths and URLs, and the content of files that the values hold."""
    references = []
    for value in values:
        with suppress(BadRowError):  # building the prompt reports it
            if isinstance(reference := _reference(value), str | bytes) and reference:
                references.append(reference)
    return references


def with_media(
    row: dict[str, Any],
    references: list[str | bytes],
    beside: Sequence[File],
    roots: MediaRoots,
    budget: int | None = None,
) -> tuple[dict[str, Any], int]:
    """A copy of the row that holds its files, and their size. For `beside`, see `MediaRoots.locate`.

    Raises `OverBudgetError` rather than read more than `budget` bytes.
    """
    files, num_bytes = {}, 0
    for path in dict.fromkeys(path for path in references if isinstance(path, str)):
        files[path] = file = _fetch(path, beside, roots, None if budget is None else budget - num_bytes)
        num_bytes += len(file.content) if isinstance(file, MediaFile) else 0
    return row | {ROW_FILES: files}, num_bytes


def fetched(value: Any, row: dict[str, Any], name: str) -> Any:
    """A `MediaFile` for a file that the row names or holds, and any other value as it is. Raises `BadRowError`."""
    reference = _reference(value)
    if isinstance(reference, bytes):
        return MediaFile(name, reference)
    if not reference or not isinstance(reference, str):
        return value
    if isinstance(file := row[ROW_FILES][reference], RowError):
        raise BadRowError(file.message, file.kind, file.is_transient)
    return file


def is_converted(media: File | bytes) -> bool:
    """Whether the model gets something else than the library's plain decoding, which older output folders used.

    Raises `JobError` for a file that is not worth reading.
    """
    if isinstance(media, bytes):
        return needs_conversion(media) if is_image(media) else lacks_length(media)
    size = _checked_size(media)
    if not media.is_local and media.extension in NEVER_CONVERTED:
        return False  # which spares a download
    with media.open_bytes() as stream:
        head, limit = _checked_head(stream, size)
        return is_converted(_whole(head, stream, limit) if head.startswith(b"ID3") or is_image(head) else head)


def _reference(value: Any) -> Any:
    """It stands alone, or in a struct of `datasets`. Base64 is decoded, with or without `data:` before it."""
    if isinstance(value, dict):
        is_decoded = value.get("array") is not None and value.get("sampling_rate")
        value = None if is_decoded else value.get("bytes") or value.get("path")
    if not isinstance(value, str):
        return value
    try:
        if value.startswith("data:"):
            return base64.b64decode(value.partition(";base64,")[2])
        if BASE64.fullmatch(value) and _is_media(base64.b64decode(value[:60])):
            return base64.b64decode(value + "==")
    except ValueError:
        raise BadRowError("the image or recording is not valid base64") from None
    return value


def _fetch(url: str, beside: Sequence[File], roots: MediaRoots, budget: int | None) -> MediaFile | RowError:
    name = without_credentials(url[:1000])
    try:
        file = roots.locate(url, beside)
        size = None if file.path.lower().startswith(WEB) else _checked_size(file)
        with file.open_bytes() as stream:
            if budget is not None:
                if (size or 0) > budget or len(content := stream.read(budget + 1)) > budget:
                    raise OverBudgetError
                return MediaFile(name, content)
            head, limit = _checked_head(stream, size)
            return MediaFile(name, _whole(head, stream, limit))
    except MemoryError:
        problem = f"cannot read {name}: it does not fit in the driver's memory"
    except (OSError, ValueError, RunError) as error:  # a `JobError` is a `ValueError`, as is a path with a zero byte
        cause = error.__cause__ if isinstance(error.__cause__, JobError) else error  # fsspec hides it over HTTP
        is_missing = isinstance(cause, FileNotFoundError)
        problem = f"there is no file {name}" if is_missing else f"cannot read {name}: {first_line(cause)[:1000]}"
    return RowError("input", problem, is_transient=True)


def _checked_size(file: File) -> int:
    """Opening a pipe would wait for ever."""
    info = file.ask(lambda: file.filesystem.info(os.path.realpath(file.path) if file.is_local else file.path))
    if info["type"] != "file":
        raise JobError("it is not a regular file")
    _check_limit(size := int(info["size"] or 0), MAX_AUDIO_BYTES)
    return size


def _checked_head(stream: IO[bytes], size: int | None) -> tuple[bytes, int]:
    """A file's first block, and the most bytes that its kind may have. A small file is left to its decoder."""
    head = stream.read(BLOCK_BYTES)
    if len(head) == BLOCK_BYTES and not _is_media(head):
        raise JobError("it is not an image or a recording in a format that can be read")
    limit = MAX_IMAGE_BYTES if is_image(head) else MAX_AUDIO_BYTES
    _check_limit(size or 0, limit)
    return head, limit


def _whole(head: bytes, stream: IO[bytes], limit: int) -> bytes:
    """A compressed file, or a web server's, can be larger than its stated size."""
    content, block = io.BytesIO(), head
    while block:
        _check_limit(content.tell() + len(block), limit)
        content.write(block)
        block = stream.read(BLOCK_BYTES)
    return content.getvalue()


def _check_limit(size: int, limit: int) -> None:
    if size > limit:
        raise JobError(f"it is larger than {limit >> 20:,} MiB")


def _is_media(head: bytes) -> bool:
    return is_image(head) or bool(AUDIO_SIGNATURE.match(head))

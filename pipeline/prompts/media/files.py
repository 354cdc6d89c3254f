"""Reads the files that a row names. The driver does this, because other nodes may not reach them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pipeline.errors import JobError, RunError, first_line, without_credentials
from pipeline.prompts.prompt import ROW_FILES
from pipeline.storage.files import File, locate
from workers.protocol.requests import RowError

MAX_FILE_BYTES = 4 << 30  # the most that a WAV file can hold
BLOCK_BYTES = 16 << 20


class MediaFile(NamedTuple):
    name: str  # for messages
    content: bytes


def references_in(values: Iterable[Any]) -> list[str]:
    return [reference for value in values if (reference := _reference(value))]


def with_media(row: dict[str, Any], references: list[str], beside: File | None) -> tuple[dict[str, Any], int]:
    """A copy of the row that holds its files, and their size. `beside` is the file that the row came from."""
    files = {reference: _fetch(reference, beside) for reference in references}
    return row | {ROW_FILES: files}, sum(len(file.content) for file in files.values() if isinstance(file, MediaFile))


def fetched(value: Any, row: dict[str, Any]) -> Any:
    """A `MediaFile` or a `RowError` in place of a path; any other value as it is."""
    reference = _reference(value)
    return row[ROW_FILES][reference] if reference else value


def locate_media(url: str, beside: File | None) -> File:
    """A relative path is tried from the working folder, and then from that of `beside`."""
    filesystem, path = locate(url)
    if beside and "://" not in url and not url.startswith(("/", "~")) and not filesystem.exists(path):
        filesystem, path = beside.filesystem, f"{beside.path.rpartition('/')[0]}/{url}"
    return File(filesystem, path)


def _reference(value: Any) -> str | None:
    """A path stands alone, or in a struct of `datasets` that has no content."""
    if isinstance(value, dict):
        is_decoded = value.get("array") is not None and value.get("sampling_rate")
        value = None if is_decoded or value.get("bytes") else value.get("path")
    return value if value and isinstance(value, str) and not value.startswith("data:") else None


def _fetch(url: str, beside: File | None) -> MediaFile | RowError:
    name = without_credentials(url[:1000])
    try:
        return MediaFile(name, _read(locate_media(url, beside)))
    except FileNotFoundError:
        return RowError("input", f"there is no file {name}", is_transient=True)
    except (OSError, ValueError, RunError) as error:  # a `JobError` is a `ValueError`, as is a path with a zero byte
        return RowError("input", f"cannot read {name}: {first_line(error)[:1000]}", is_transient=True)


def _read(file: File) -> bytes:
    blocks: list[bytes] = []
    with file.open_bytes() as stream:
        while block := stream.read(BLOCK_BYTES):
            blocks.append(block)
            if len(blocks) * BLOCK_BYTES > MAX_FILE_BYTES:
                raise JobError(f"it is larger than {MAX_FILE_BYTES >> 30} GiB")
    return b"".join(blocks)

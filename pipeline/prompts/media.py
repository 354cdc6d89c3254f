"""Reads the files that a row names. The driver does this, because other nodes may not reach them."""

from typing import Any, NamedTuple

from pipeline.errors import JobError, RunError, first_line, without_credentials
from pipeline.storage.files import File, locate
from workers.messages import RowError


class MediaFile(NamedTuple):
    name: str  # for messages
    content: bytes


def fetch_media(value: Any, beside: File | None) -> Any:
    """A `MediaFile` or a `RowError` in place of a path; any other value as it is.

    A path stands alone, or in a struct of `datasets` that has no content. `beside` is the input's first file.
    """
    url = value
    if isinstance(value, dict):
        is_decoded = value.get("array") is not None and value.get("sampling_rate")
        url = None if is_decoded or value.get("bytes") else value.get("path")
    if not url or not isinstance(url, str):
        return value
    name = without_credentials(url)
    try:
        return MediaFile(name, _read_file(url, beside))
    except FileNotFoundError:
        return RowError("input", f"there is no file {name}", is_temporary=True)
    except (OSError, JobError, RunError) as error:
        return RowError("input", f"cannot read {name}: {first_line(error)}", is_temporary=True)


def _read_file(url: str, beside: File | None) -> bytes:
    filesystem, path = locate(url)
    if beside and "://" not in url and not url.startswith(("/", "~")) and not filesystem.exists(path):
        filesystem, path = beside.filesystem, f"{beside.path.rpartition('/')[0]}/{url}"
    with File(filesystem, path).open_bytes() as file:
        return file.read()

"""Opens any fsspec URL, as bytes or as text."""

import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import IO, Any, TypeVar, cast

import fsspec
import pyarrow as pa
import xxhash
from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import JobError, RunError, first_line, require_extra, url_without_credentials
from pipeline.storage.retry import RetryingReader, is_disk_fault, retried

Value = TypeVar("Value")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
BUFFER_BYTES = 1 << 20
# The fields of fsspec's `info` that change when a file does. Locally, `created` is the time of its last change.
VERSION_FIELDS = ("mtime", "created", "ETag", "etag", "generation", "LastModified", "last_modified", "blob_id")


def locate(url: str) -> tuple[Any, str]:
    """The filesystem, and the absolute path within it."""
    if re.match(r"(s3a?|gc?s)://[^/]*:.*@", url):
        raise JobError(f"{url_without_credentials(url)} holds credentials; give them in the environment instead")
    if url.startswith(("s3://", "s3a://")):
        require_extra("s3", "S3 URLs", "s3fs")
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise JobError(f"cannot open {url_without_credentials(url)}: {first_line(error)}") from None
    return filesystem, path


def full_url(filesystem: Any, path: str) -> str:
    if isinstance(filesystem, LocalFileSystem):
        return path
    return url_without_credentials(filesystem.unstrip_protocol(path))


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    encoding: str | None = None

    def __str__(self) -> str:
        return full_url(self.filesystem, self.path)

    def __truediv__(self, name: str) -> "File":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def real_location(self) -> str:
        """Where the file is once symbolic links are followed."""
        return os.path.realpath(self.path) if self.is_local else str(self)

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self._suffixes[-1]) if self._suffixes else None

    @property
    def extension(self) -> str:
        """The extension of the content, such as `.csv` for `rows.CSV.gz`."""
        suffixes = [suffix for suffix in self._suffixes if suffix not in COMPRESSIONS]
        return suffixes[-1] if suffixes else ""

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_folder(self) -> bool:
        return self._type() == "directory"

    def _type(self) -> str | None:
        """fsspec's own `isfile` and `isdir` answer no during an outage."""
        try:
            return str(self.ask(lambda: self.filesystem.info(self.path))["type"])
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None

    def version(self) -> str | None:
        """Changes whenever the file does. None if its storage does not say."""
        info = self.ask(lambda: self.filesystem.info(self.path))
        marks = [str(info[name]) for name in VERSION_FIELDS if info.get(name)]
        return " ".join([str(info["size"]), *marks]) if marks else None

    def content_tag(self) -> str:
        """Equal only for equal content. An object store's own tag saves reading the file."""
        info = self.ask(lambda: self.filesystem.info(self.path))
        if tag := info.get("ETag") or info.get("md5Hash"):
            return str(tag)
        with self.open_bytes() as raw:
            return hashlib.file_digest(cast(io.BufferedIOBase, raw), xxhash.xxh3_128).hexdigest()

    def ask(self, call: Callable[[], Value]) -> Value:
        """Makes a request about this file, and retries it if the storage is remote."""
        return call() if self.is_local else retried(f"read {self}", call)

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self._open_raw() as raw:
                yield pa.CompressedInputStream(raw, self.compression) if self.compression else raw
        except OSError as error:
            if is_disk_fault(error):
                raise RunError(f"cannot read {self}: {first_line(error)}; check the disk or the mount") from None
            raise

    def _open_raw(self) -> IO[bytes]:
        if self.is_local:
            return open(self.path, "rb")
        reader = RetryingReader(str(self), partial(self.filesystem.open, self.path, "rb"))
        return io.BufferedReader(reader, BUFFER_BYTES)

    @contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        encoding = self._encoding
        with self.open_bytes() as raw:
            try:
                yield io.TextIOWrapper(raw, encoding, newline=newline)
            except UnicodeError:
                raise JobError(
                    f"{self}, line {self._undecodable_line()}: a byte is not valid {encoding}. Save the file as UTF-8, "
                    "or set input.encoding to the codec of a data file (cp1252 for most that Excel saved in the West)"
                ) from None

    def _undecodable_line(self) -> int:
        """Python decodes in blocks, and so does not say which line is at fault."""
        with self.open_bytes() as first, self.open_bytes() as second:
            marked = io.TextIOWrapper(first, self._encoding, errors="replace")
            dropped = io.TextIOWrapper(second, self._encoding, errors="ignore")
            try:
                return next((number for number, line in enumerate(marked, 1) if line != dropped.readline()), 1)
            except UnicodeError:  # UTF-16 without its byte-order mark
                return 1

    @cached_property
    def _suffixes(self) -> list[str]:
        name = self.path.rpartition("/")[2].partition("?")[0]
        return [f".{part}" for part in name.lower().split(".")[1:]]

    @cached_property
    def _encoding(self) -> str:
        if self.encoding:
            return self.encoding
        with self.open_bytes() as raw:
            return json.detect_encoding(raw.read(4))  # it looks at the first bytes alone, so it suits any text


def read_text(url: str, what: str) -> str:
    try:
        with File(*locate(url)).open_text() as file:
            return file.read()
    except OSError as error:
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else error.strerror or first_line(error)
        raise JobError(f"cannot read {what} {url_without_credentials(url)}: {reason}") from None

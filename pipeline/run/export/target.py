"""The file that `export.path` names: where it may be, what it holds now, and how it is replaced."""

import io
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO

import pyarrow as pa
import xxhash
from fsspec.utils import glob_translate

from pipeline.errors import JobError, RunError, first_line
from pipeline.run.export.formats import write_result
from pipeline.run.export.record import digest_of
from pipeline.sources.source import Source
from pipeline.sources.sql.query import Query, paths_named_by
from pipeline.spec.job import Job
from pipeline.spec.output import ExportSpec
from pipeline.storage.files import File, locate
from pipeline.storage.store import Store


class Target:
    _inner_path = ""  # if the export is a folder: the path of an example file within it

    def __init__(self, spec: ExportSpec) -> None:
        assert spec.path
        url, self._escape_formulas = spec.path.rstrip("/"), spec.escape_formulas
        if url.lower().startswith(("http://", "https://")):
            raise JobError(f"export.path ({url}) cannot be written over HTTP; give a path, or a URL such as s3://")
        self._named = named = File(*locate(url))
        self.extension = "." + url.rpartition(".")[2].lower()
        self._is_local = named.is_local
        # A symbolic link stays, and the file that it points to is replaced.
        self.file = File(named.filesystem, os.path.realpath(named.path)) if self._is_local else named
        parent, slash, self._name = (self.file.path if self._is_local else url).rpartition("/")
        self._folder = Store(parent + slash)
        self._digests: dict[tuple[str, str | None], str] = {}  # by a file's path and version

    def __str__(self) -> str:
        return str(self._named)

    def has_name_of(self, url: str) -> bool:
        return posixpath.basename(url) == posixpath.basename(self._named.path)

    def check_is_apart(self, job: Job, output: Store, inputs: list[File]) -> None:
        """Refuses a path in the output, or one that this run or a later one reads, even with `export.overwrite`."""
        place, folder = str(self.file), output.file("").real_location
        if f"{place}/".startswith(f"{folder}/") or folder.startswith(f"{place}/"):
            raise JobError(f"export.path ({self}) is inside output.path; put it beside that folder")
        if any(f"{file.real_location}/".startswith(f"{place}/") for file in inputs):
            raise JobError(f"export.path ({self}) is among the input's files; name one elsewhere")
        # The input may reach the export's folder through a link.
        folders = {File(file.filesystem, posixpath.dirname(file.path)) for file in inputs}
        linked = (f"{folder}/{self._name}" for folder in folders if folder.real_location == posixpath.dirname(place))
        spellings = {path + self._inner_path for path in (place, str(self), *linked)}
        for key, location in _locations_read(job):
            if any(reads(location, path, with_folders=not key.endswith(".query")) for path in spellings):
                raise JobError(
                    f"export.path ({self}) is where the job reads: {key} names {location}. Put the export elsewhere"
                )

    def overlaps(self, other: "Target") -> bool:
        first, second = sorted(f"{target.file}/" for target in (self, other))
        return second.startswith(first)

    def check_columns(self, schema: pa.Schema) -> None:
        """Raises as `write_result` does."""
        no_rows = Source("the export", schema, 0, lambda: iter(()))
        write_result(no_rows, io.BytesIO(), self.extension, self._escape_formulas)

    def check_is_writable(self) -> None:
        if self.file.is_folder() or (self._is_local and os.path.lexists(self.file.path) and not self.file.is_file()):
            raise JobError(f"export.path ({self}) exists and is not a regular file; name another")
        self._folder.check_is_writable(f"export.path ({self})")

    def try_remote_write(self) -> None:
        """Only an attempt shows whether a bucket exists and takes files."""
        if not self._is_local:
            try:
                with self._staging(self._folder) as staging:
                    self._folder.put(f"{staging}/{uuid.uuid4().hex}", io.BytesIO())
            except (FileNotFoundError, RunError) as error:
                raise RunError(f"cannot create export.path ({self}): {first_line(error)}") from None

    def digests(self) -> set[str]:
        """The digest of each file that the export has now."""
        self.file.filesystem.invalidate_cache()
        return set(filter(None, [self._digest_of(self.file)]))

    def _digest_of(self, file: File) -> str | None:
        try:
            key = file.path, (version := file.version())
            if version is None or key not in self._digests:
                with file.open_bytes() as content:
                    self._digests[key] = digest_of(content)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise JobError(f"cannot read export.path ({self}): {first_line(error)}; check its permissions") from None
        return self._digests[key]

    @contextmanager
    def written(self, result: Source) -> Iterator[tuple[set[str], Callable[[], None]]]:
        """Writes to a temporary place. Gives the digests of that, and a function that puts it in the export's place."""
        with TemporaryFile() as content:
            write_result(result, content, self.extension, self._escape_formulas)
            content.seek(0)
            yield {digest_of(content)}, lambda: self._replace_file(content)

    def _replace_file(self, content: IO[bytes]) -> None:
        with self._staging(self._folder) as staging:
            self.replace(content, self._folder, self._name, staging)

    def replace(self, content: IO[bytes], folder: Store, name: str, staging: str) -> None:
        """`name` and `staging` are both within `folder`."""
        size, old, staged = content.seek(0, os.SEEK_END), folder.file(name), f"{staging}/{uuid.uuid4().hex}"
        path, keeps_access = folder.file(staged).path, self._is_local and old.is_file()
        if keeps_access:  # so that a private file's new rows are never readable by others
            folder.put(staged, io.BytesIO())
            with suppress(PermissionError):  # some mounts have no modes
                os.chmod(path, 0o600)
        folder.put(staged, content)
        if keeps_access:
            _copy_access(old.path, path)
        folder.promote(staged, name, size)

    @contextmanager
    def _staging(self, folder: Store) -> Iterator[str]:
        """A hidden folder within `folder`. Its name is always the same, so what a killed run left goes with it."""
        staging = f".shardgen-{xxhash.xxh3_64_hexdigest(os.fsencode(self._name))}"
        folder.make_folder(staging)
        try:
            yield staging
        finally:
            folder.remove_folder(staging)


def _copy_access(old: str, new: str) -> None:
    status = os.stat(old)
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)  # only root may
    with suppress(PermissionError):
        shutil.copymode(old, new)


def _locations_read(job: Job) -> Iterator[tuple[str, str]]:
    """Every path or pattern that the job reads, with the job key that names it."""
    prompt = job.prompt
    values = [
        *(("input.path", path) for path in (job.input.path if isinstance(job.input.path, list) else [job.input.path])),
        ("prompt.few_shot.path", prompt.few_shot and prompt.few_shot.path),
        ("prompt.chat_template", prompt.chat_template),
        ("prompt.tools", prompt.tools),
        ("label.choices", job.label.choices),
        ("decoding.json_schema", job.decoding.json_schema),
    ]
    for name, question in job.questions.items():
        values += ((f"questions.{name}.{key}", getattr(question, key)) for key in ("choices", "json_schema"))
    queries = list(map(Query.of_export, job.exports))
    if job.input.query:
        queries.append(Query.of_input(job.input))
    values += ((query.key, path) for query in queries for path in paths_named_by(query))
    # Some of these keys take a value in place of a path.
    return ((key, value) for key, value in values if isinstance(value, str) and value and not value.startswith("{"))


def reads(location: str, path: str, with_folders: bool) -> bool:
    """Whether a path or pattern takes in this file, also if the file is yet to be written."""
    if "://" not in location:
        location = os.path.abspath(os.path.expanduser(location))
        patterns = {location, os.path.realpath(location)}
    elif location.lower().startswith(("http://", "https://", "hf://")):
        return False
    else:
        file = File(*locate(location))
        patterns = {str(file).rstrip("/"), file.real_location}
    candidates = [path]
    while with_folders and "/" in candidates[-1]:
        candidates.append(candidates[-1].rpartition("/")[0])
    return any(name == pattern or _matches(pattern, name) for pattern in patterns for name in candidates)


def _matches(pattern: str, path: str) -> bool:
    try:
        return bool(re.match(glob_translate(pattern), path))
    except (ValueError, re.error):  # it is no pattern
        return False

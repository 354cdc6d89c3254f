"""`_state/exports.json`: the digests of the files that a job exported, by which it knows them again."""

import hashlib
import io
import posixpath
from collections.abc import Collection
from typing import IO, cast

from pydantic import TypeAdapter

from pipeline.output.lease import Lease
from pipeline.storage.files import File
from pipeline.storage.store import Store

EXPORTS = "_state/exports.json"
Versions = dict[str, bool]  # by digest, whether a trial wrote it
_BY_PATH = TypeAdapter(dict[str, Versions])


class ExportRecord:
    """The record of one export. It outlasts `output.overwrite`, which replaces the answers and not the job."""

    def __init__(self, output: Store, file: File) -> None:
        self._output, self._path = output, str(file)
        self._versions = self._read().get(self._path, {})

    @property
    def is_known(self) -> bool:
        return bool(self._versions)

    @property
    def is_of_whole_run(self) -> bool:
        return not next(reversed(self._versions.values()), True)

    def has(self, digests: set[str]) -> bool:
        return digests <= self._versions.keys()

    def follow_move(self, digests: set[str]) -> None:
        """A project may be moved, or mounted elsewhere, together with its export."""
        for path, versions in self._read().items():
            if digests <= versions.keys() and posixpath.basename(path) == posixpath.basename(self._path):
                self._versions = {digest: is_trial for digest, is_trial in versions.items() if digest in digests}

    def add(self, digests: set[str], is_trial: bool, replaced: Collection[str] = ()) -> None:
        """The record is saved before files are replaced. A kill between the two leaves `replaced`, so those stay."""
        kept = {digest: self._versions[digest] for digest in sorted(replaced) if digest not in digests}
        self._versions = kept | dict.fromkeys(sorted(digests), is_trial)

    def save(self, lease: Lease) -> None:
        stored = self._read()  # the job's other exports are in it too
        if self._versions != stored.get(self._path, {}):
            lease.write(EXPORTS, _BY_PATH.dump_json(stored | {self._path: self._versions}, indent=2))

    def _read(self) -> dict[str, Versions]:
        try:
            return _BY_PATH.validate_json(self._output.read(EXPORTS))
        except (FileNotFoundError, ValueError):  # without a record, less is replaced and nothing is lost
            return {}


def digest_of(content: IO[bytes]) -> str:
    return hashlib.file_digest(cast(io.BufferedIOBase, content), "sha256").hexdigest()

"""`_state/exports.json`: the digests of the files that a job exported, by which it knows them again."""

import hashlib
import posixpath
from typing import IO

from pydantic import TypeAdapter

from pipeline.output.lease import Lease
from pipeline.storage.files import BUFFER_BYTES, File
from pipeline.storage.store import Store

EXPORTS = "_state/exports.json"
Versions = dict[str, bool]  # by digest, whether a trial wrote it
_BY_PATH = TypeAdapter(dict[str, Versions])


class ExportRecord:
    """Of one file. It outlasts `output.overwrite`, which replaces the answers and not the job."""

    def __init__(self, output: Store, file: File) -> None:
        try:
            self._stored = _BY_PATH.validate_json(output.read(EXPORTS))
        except (FileNotFoundError, ValueError):  # without a record, less is replaced and nothing is lost
            self._stored = {}
        self._path = str(file)
        self._versions = self._stored.get(self._path, {})

    @property
    def is_known(self) -> bool:
        return bool(self._versions)

    @property
    def is_of_whole_run(self) -> bool:
        return not next(reversed(self._versions.values()), True)

    def has(self, digest: str) -> bool:
        return digest in self._versions

    def follow_move(self, digest: str) -> None:
        """A project may be moved, or mounted elsewhere, together with its export."""
        for path, versions in self._stored.items():
            if digest in versions and posixpath.basename(path) == posixpath.basename(self._path):
                self.add(digest, versions[digest])

    def add(self, digest: str, is_trial: bool, replaced: str | None = None) -> None:
        """The record is saved before the file is replaced. A kill between the two leaves `replaced`, so it stays."""
        kept = {replaced: self._versions[replaced]} if replaced and replaced != digest else {}
        self._versions = kept | {digest: is_trial}

    def save(self, lease: Lease) -> None:
        if self._versions != self._stored.get(self._path, {}):
            self._stored[self._path] = self._versions
            lease.write(EXPORTS, _BY_PATH.dump_json(self._stored, indent=2))


def digest_of(content: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := content.read(BUFFER_BYTES):
        digest.update(block)
    return digest.hexdigest()

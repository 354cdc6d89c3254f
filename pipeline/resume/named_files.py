"""Notices that an image or recording has changed under its path.

A row's key has the path. `_state/files` has what each path held when the output first saw it, and only a file that
differs from that alters the key. So folders without that record resume, and a copied or touched file is no change.
A file that `is_converted` always counts as changed, so an answer to its plain decoding is not kept.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy.typing as npt
import xxhash

from pipeline.errors import RunError
from pipeline.prompts.media.files import is_converted
from pipeline.prompts.media.roots import WEB, MediaRoots
from pipeline.resume.keys import positions_in
from pipeline.sources.source import Values
from pipeline.storage.files import File
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")

NAMED_FILES = "_state/files"
# Sorted by path. All are hashes: `first` and `latest` of the content, `version` of what storage said of the latest.
FILE_RECORD = np.dtype([("path", "S16"), ("version", "<u8"), ("first", "<u8"), ("latest", "<u8")])
FileRecord = tuple[bytes, int, int, int]
PARALLEL_READS = 16
CONVERTED = " converted"  # part of the output format: see `is_converted`


class NamedFiles:
    def __init__(
        self, store: Store, references_of: Callable[[Values], list[str | bytes]], beside: File | None, roots: MediaRoots
    ) -> None:
        self._references_of, self._beside, self._roots = references_of, beside, roots
        self._known = _read_records(store)
        self._updates: list[npt.NDArray[np.void]] = []

    def changes(self, rows: list[Values | str]) -> npt.NDArray[np.uint64]:
        """For each row, a hash of what its changed files now hold; 0 if none has changed."""
        references = [[] if isinstance(row, str) else self._references_of(row) for row in rows]
        given = {reference for row in references for reference in row}
        # A web address counts by its URL: a rerun must not ask other people's servers about every row.
        paths = sorted(path for path in given if isinstance(path, str) and not path.lower().startswith(WEB))
        changed = self._changed_among(paths)
        changed |= {held: _hash(CONVERTED) for held in given if isinstance(held, bytes) and is_converted(held)}
        changes = np.zeros(len(rows), np.uint64)
        for index, row in enumerate(references):
            if not changed.keys().isdisjoint(row):
                changes[index] = _hash(
                    repr([changed.get(item) for item in row if item in changed or isinstance(item, str)])
                )
        return changes

    def updated_records(self) -> bytes | None:
        """To be stored as `NAMED_FILES` before any answer is. None if there is nothing new."""
        if not self._updates:
            return None
        records = np.concatenate([*self._updates, self._known])
        _, first_of_path = np.unique(records["path"], return_index=True)
        return records[first_of_path].tobytes()

    def _changed_among(self, paths: list[str]) -> dict[str | bytes, int]:
        positions = positions_in(self._known["path"], np.array(list(map(_path_digest, paths)), "S16"))
        before = [self._known[position].item() if position >= 0 else None for position in positions.tolist()]
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            updates = list(threads.map(self._update, paths, before))
        if any(updates):
            self._updates.append(np.array(list(filter(None, updates)), FILE_RECORD))
        changed: dict[str | bytes, int] = {}
        for path, update, earlier in zip(paths, updates, before, strict=True):
            if record := update or earlier:
                _, _, first, latest = record
                if latest != first:
                    changed[path] = latest
        return changed

    def _update(self, path: str, earlier: FileRecord | None) -> FileRecord | None:
        """None if the file is as it was. One that cannot be read counts as that, so that its row keeps its answer."""
        try:
            file = self._roots.locate(path, self._beside)
            file.filesystem.invalidate_cache(file.path)
            stamp = file.version()
            version = _hash(f"{file} {stamp}{CONVERTED}")
            if earlier and stamp and earlier[1] == version:
                return None
            mark = CONVERTED if is_converted(file) else ""
            tag = file.content_tag()
        except FileNotFoundError:  # it may be half written by the time that its row is read
            return None if earlier else (_path_digest(path), 0, 0, 0)
        except (OSError, ValueError, RunError, MemoryError):  # a row without an answer reports it
            return None
        return _path_digest(path), version, earlier[2] if earlier else _hash(tag), _hash(tag + mark)


def _read_records(store: Store) -> npt.NDArray[np.void]:
    try:
        return np.frombuffer(store.read(NAMED_FILES), FILE_RECORD)
    except FileNotFoundError:
        pass
    except ValueError:
        log.warning("%s/%s is damaged, so changes to images and recordings count from now on", store, NAMED_FILES)
    return np.empty(0, FILE_RECORD)


def _path_digest(path: str) -> bytes:
    return xxhash.xxh3_128_digest(path.encode(errors="surrogatepass"))


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))

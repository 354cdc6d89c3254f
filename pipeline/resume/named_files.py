"""Notices that an image or recording has changed under its path.

A row's key has the path. `_state/files` has what each path held when the output first saw it, and only a file that
differs from that alters the key. So folders without that record resume, and a copied or touched file is no change.
A file that `is_converted` always counts as changed, so an answer to its plain decoding is not kept.

A relative path may name a file in each of the input's folders. Its first content is recorded by the path alone, and
what it holds now also by folder, so two rows have one key only if their files are equal.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from pipeline.errors import RunError
from pipeline.prompts.media.files import is_converted
from pipeline.prompts.media.roots import WEB, MediaRoots, is_relative
from pipeline.resume.keys import Marks, positions_in
from pipeline.sources.source import Values
from pipeline.storage.files import File
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")

NAMED_FILES = "_state/files"
FILE_RECORD = np.dtype([("path", "S16"), ("version", "<u8"), ("first", "<u8"), ("latest", "<u8")])  # sorted by path
PARALLEL_READS = 16
CONVERTED = " converted"  # part of the output format: see `is_converted`


class FileRecord(NamedTuple):
    """All are hashes."""

    version: int  # of what storage said of the latest content
    first: int
    latest: int


NO_FILE = FileRecord(0, 0, 0)  # it may be half written when its row is read, so any content will count as a change


class NamedFiles:
    def __init__(
        self,
        stores: list[Store],
        references_of: Callable[[Values], list[str | bytes]],
        roots: MediaRoots,
        num_folders: int,
    ) -> None:
        """`stores` are the output and those that lend it answers. `num_folders` counts those of the input's files."""
        self._references_of, self._roots, self._has_one_folder = references_of, roots, num_folders < 2
        own, *lent = map(_read_records, stores)
        self._known = _combined([own, *lent]) if lent else own
        self._updates: list[npt.NDArray[np.void]] = []
        self._has_inherited = not np.array_equal(own, self._known)

    def changes(self, rows: list[Values | str], beside: Sequence[File]) -> Marks:
        """For each row, a hash of what its changed files now hold; 0 if none has changed."""
        references = [[] if isinstance(row, str) else self._references_of(row) for row in rows]
        given = {reference for row in references for reference in row}
        # A web address counts by its URL: a rerun must not ask other people's servers about every row.
        paths = sorted(path for path in given if isinstance(path, str) and not path.lower().startswith(WEB))
        changed = self._changed_among(paths, beside)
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
        if not self._updates and not self._has_inherited:
            return None
        records = np.concatenate([*self._updates, self._known])
        _, first_of_path = np.unique(records["path"], return_index=True)
        return records[first_of_path].tobytes()

    def _changed_among(self, paths: list[str], beside: Sequence[File]) -> dict[str | bytes, int]:
        folder = str(beside[0]).rpartition("/")[0] if len(beside) == 1 else ""
        located = [f"{folder}\0{path}" if is_relative(path) else path for path in paths]
        by_path, by_place = self._records(paths), self._records(located)
        is_one_file = [self._has_one_folder or not is_relative(path) for path in paths]
        before = [
            place or (one and path) or None for path, place, one in zip(by_path, by_place, is_one_file, strict=True)
        ]
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            now = list(threads.map(partial(self._look, beside), paths, before))
        changed: dict[str | bytes, int] = {}
        updates: list[tuple[bytes, int, int, int]] = []
        for index, (path, seen) in enumerate(zip(paths, now, strict=True)):
            earlier = by_path[index]
            if not (seen or earlier):
                continue
            seen = seen or NO_FILE
            first = earlier.first if earlier else seen.first if is_one_file[index] else 0
            if seen.latest != first:
                changed[path] = seen.latest
            record = seen._replace(first=first)
            if record != earlier and (is_one_file[index] or not earlier):
                updates.append((_path_digest(path), *(record if is_one_file[index] else NO_FILE)))
            if record != by_place[index] and located[index] != path:
                updates.append((_path_digest(located[index]), *record))
        if updates:
            self._updates.append(np.array(updates, FILE_RECORD))
        return changed

    def _records(self, paths: list[str]) -> list[FileRecord | None]:
        positions = positions_in(self._known["path"], np.array(list(map(_path_digest, paths)), "S16")).tolist()
        return [FileRecord(*self._known[position].item()[1:]) if position >= 0 else None for position in positions]

    def _look(self, beside: Sequence[File], path: str, earlier: FileRecord | None) -> FileRecord | None:
        """A file that cannot be read counts as unchanged, so that its row keeps its answer."""
        try:
            file = self._roots.locate(path, beside)
            file.filesystem.invalidate_cache(file.path)
            stamp = file.version()
            version = _hash(f"{file} {stamp}{CONVERTED}")
            if earlier and stamp and earlier.version == version:
                return earlier
            mark = CONVERTED if is_converted(file) else ""
            tag = file.content_tag()
        except FileNotFoundError:
            return earlier or NO_FILE
        except (OSError, ValueError, RunError, MemoryError):  # a row without an answer reports it
            return earlier
        return FileRecord(version, _hash(tag), _hash(tag + mark))


def _read_records(store: Store) -> npt.NDArray[np.void]:
    try:
        return np.frombuffer(store.read(NAMED_FILES), FILE_RECORD)
    except FileNotFoundError:
        pass
    except ValueError:
        log.warning("%s/%s is damaged, so changes to images and recordings count from now on", store, NAMED_FILES)
    return np.empty(0, FILE_RECORD)


def _combined(arrays: list[npt.NDArray[np.void]]) -> npt.NDArray[np.void]:
    """Where folders first saw different content, a key without a mark is ambiguous, so any content is a change."""
    records = np.concatenate(arrays)
    _, firsts, places = np.unique(records["path"], return_index=True, return_inverse=True)
    combined = records[firsts]
    combined["first"][places[records["first"] != combined["first"][places]]] = NO_FILE.first
    return combined


def _path_digest(path: str) -> bytes:
    return xxhash.xxh3_128_digest(path.encode(errors="surrogatepass"))


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))

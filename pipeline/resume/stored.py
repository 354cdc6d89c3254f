"""What earlier runs left: parts, and journal segments of answers that no part holds yet."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from pipeline.output import names
from pipeline.output.manifest import Manifest, PartEntry
from pipeline.output.reader import read_part
from pipeline.resume.keys import ANSWERED, ROW_KEY, RowKeys
from pipeline.storage.store import Store, damaged

log = logging.getLogger("shardgen")

KEY_COLUMN, RESULTS_ID = "_key", b"results_id"
PARALLEL_READS = 16


@dataclass(frozen=True, eq=False)
class AnswerFile:
    """A file of answers, with a key for each of its rows."""

    name: str
    keys: RowKeys
    part: PartEntry | None = None  # None for a journal segment

    @property
    def is_current(self) -> bool:
        return self.part is not None and self.name == self.part.name

    def read(self, store: Store, columns: list[str] | None = None) -> pa.Table:
        if self.part:
            return read_part(store, self.name, columns)
        try:
            return _open_segment(store, self.name).drop_columns(KEY_COLUMN)
        except (FileNotFoundError, pa.ArrowException) as error:
            raise damaged(store, self.name, error) from None


@dataclass(frozen=True)
class Stored:
    manifest: Manifest = field(default_factory=Manifest)
    answer_files: list[AnswerFile] = field(default_factory=list)

    @classmethod
    def read(cls, store: Store, manifest: Manifest, results_id: str) -> "Stored":
        if manifest.results_id != results_id:  # an overwrite was cut off
            manifest = Manifest()
        sizes = store.sizes() | {f"{names.PENDING}/{name}": size for name, size in store.sizes(names.PENDING).items()}
        parts = {part.name: part for part in manifest.parts}
        parts |= {names.pending(part.name): part for part in manifest.pending}
        for name in [name for name, part in parts.items() if sizes.get(name) != part.bytes]:
            log.warning("%s/%s is missing or was changed, so its rows are computed again", store, name)
            del parts[name]
        segments = [f"{names.JOURNAL}/{name}" for name in store.sizes(names.JOURNAL) if names.run_of(name)]
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            answer_files = list(threads.map(partial(_read_keys, store), parts, parts.values()))
            answer_files += filter(None, threads.map(partial(_read_segment, store, results_id), segments))
        return cls(manifest, answer_files)

    @property
    def has_answers(self) -> bool:
        return any((answer_file.keys["state"] == ANSWERED).any() for answer_file in self.answer_files)

    def parts_by_place(self, layout: str) -> dict[tuple[int, int, str | None], AnswerFile]:
        """By slot, index and checksum: the parts that a run with this layout could leave as they are."""
        return {
            (part.slot, part.index, part.checksum): answer_file
            for answer_file in reversed(self.answer_files)  # a current part wins over a pending one
            if (part := answer_file.part) and part.layout == layout
        }


def segment_bytes(answers: pa.Table, keys: RowKeys, results_id: str) -> bytes:
    column = pa.Array.from_buffers(pa.binary(ROW_KEY.itemsize), len(keys), [None, pa.py_buffer(keys.tobytes())])
    table = answers.append_column(KEY_COLUMN, column).replace_schema_metadata({RESULTS_ID: results_id})
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)
    return bytes(buffer.getvalue())


def _open_segment(store: Store, name: str) -> pa.Table:
    return pa.ipc.open_file(store.read(name)).read_all()


def _read_keys(store: Store, name: str, part: PartEntry) -> AnswerFile:
    try:
        return AnswerFile(name, np.frombuffer(store.read(names.keys_of(part.name)), ROW_KEY).reshape(part.rows), part)
    except (FileNotFoundError, ValueError) as error:
        raise damaged(store, names.keys_of(part.name), error) from None


def _read_segment(store: Store, results_id: str, name: str) -> AnswerFile | None:
    try:
        table = _open_segment(store, name)
    except (FileNotFoundError, pa.ArrowException):  # its rows are in a part by now, or are computed again
        return None
    if table.schema.metadata[RESULTS_ID].decode() != results_id:
        return None
    return AnswerFile(name, np.frombuffer(b"".join(table[KEY_COLUMN].to_pylist()), ROW_KEY))

"""What earlier runs left: parts, and journal segments of answers that no part holds yet."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from pipeline.output import names
from pipeline.output.integrity import PARALLEL_READS, digest_of, stray_parquet, whole_parts, with_hidden_checked
from pipeline.output.manifest import Manifest, PartEntry
from pipeline.output.reader import read_with_hidden
from pipeline.resume.keys import ANSWERED, QUESTION_KEY, ROW_KEY, RowKeys
from pipeline.storage.store import Store, damaged

KEY_COLUMN, RESULTS_ID = "_key", b"results_id"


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
            return read_with_hidden(store, self.name, self.part, columns)
        try:
            return _open_segment(store, self.name).drop_columns(KEY_COLUMN)
        except (FileNotFoundError, pa.ArrowException) as error:
            raise damaged(store, self.name, error) from None


@dataclass(frozen=True)
class Stored:
    manifest: Manifest = field(default_factory=Manifest)
    answer_files: list[AnswerFile] = field(default_factory=list)
    is_damaged: bool = False  # the folder's parts are not those that the manifest names
    keyless: list[PartEntry] = field(default_factory=list)  # current parts whose keys or hidden columns are lost
    recovered: list[AnswerFile] = field(default_factory=list)  # among `answer_files`; their keys are not on file yet
    missing: list[PartEntry] = field(default_factory=list)
    changed: list[PartEntry] = field(default_factory=list)  # current parts that someone else has written to

    @classmethod
    def read(cls, store: Store, manifest: Manifest, results_id: str) -> "Stored":
        if manifest.results_id != results_id:  # an overwrite was cut off
            manifest = Manifest()
        listed = {part.name: part for part in manifest.parts}
        present = store.sizes()
        unlisted = [name for name in present if names.PART.fullmatch(name) and name not in listed]
        # A run that is cut off may leave such parts, but it removes them before it writes the summary.
        if unlisted and manifest.is_complete and names.SUMMARY in present:
            raise stray_parquet(store, unlisted[0])
        listed |= {names.pending(part.name): part for part in manifest.pending}
        parts = whole_parts(store, listed)
        changed = [part for name, part in listed.items() if name not in parts and name in present]
        missing = [part for name, part in listed.items() if name not in parts and name not in present]

        segments = [f"{names.JOURNAL}/{name}" for name in store.sizes(names.JOURNAL) if names.run_of(name)]
        with ThreadPoolExecutor(PARALLEL_READS) as threads:
            answer_files = list(filter(None, threads.map(partial(_read_keys, store), parts, parts.values())))
            answer_files += filter(None, threads.map(partial(_read_segment, store, results_id), segments))
        with_keys = {answer_file.name for answer_file in answer_files}
        keyless = [part for name, part in parts.items() if name == part.name and name not in with_keys]
        return cls(manifest, answer_files, bool(unlisted) or len(parts) < len(listed), keyless, [], missing, changed)

    @property
    def has_answers(self) -> bool:
        return bool(self.keyless or self.changed) or any(
            (file.keys["state"] == ANSWERED).any() for file in self.answer_files
        )

    def has_answers_to(self, question_id: int) -> bool:
        arrays = (file.keys for file in self.answer_files if len(file.keys))
        return bool(self.keyless or self.changed) or any(
            ((keys["state"] == ANSWERED) & (keys["question"] == question_id)).any() for keys in arrays
        )

    def parts_by_place(self, layout: str) -> dict[tuple[int, int, str | None], AnswerFile]:
        """By slot, index and checksum: the parts that a run with this layout could leave as they are."""
        return {
            (part.slot, part.index, part.checksum): answer_file
            for answer_file in reversed(self.answer_files)  # a current part wins over a pending one
            if (part := answer_file.part) and part.layout == layout
        }


def segment_bytes(answers: pa.Table, keys: RowKeys, results_id: str) -> bytes:
    column = pa.Array.from_buffers(pa.binary(keys.itemsize), len(keys), [None, pa.py_buffer(keys.tobytes())])
    table = answers.append_column(KEY_COLUMN, column).replace_schema_metadata({RESULTS_ID: results_id})
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)
    return bytes(buffer.getvalue())


def _open_segment(store: Store, name: str) -> pa.Table:
    return pa.ipc.open_file(store.read(name)).read_all()


def _read_keys(store: Store, name: str, listed: PartEntry) -> AnswerFile | None:
    if (part := with_hidden_checked(store, listed)) is None:
        return None
    try:
        content = store.read(names.keys_of(part.name))
    except FileNotFoundError:
        return None
    digest = digest_of(content)
    kind = ROW_KEY if part.num_question_keys is None else QUESTION_KEY
    if len(content) != (part.num_question_keys or part.rows) * kind.itemsize or part.keys_digest not in (None, digest):
        return None
    return AnswerFile(name, np.frombuffer(content, kind), part.model_copy(update={"keys_digest": digest}))


def _read_segment(store: Store, results_id: str, name: str) -> AnswerFile | None:
    try:
        table = _open_segment(store, name)
    except (FileNotFoundError, pa.ArrowException):  # its rows are in a part by now, or are computed again
        return None
    if table.schema.metadata[RESULTS_ID].decode() != results_id:
        return None
    kind = ROW_KEY if table[KEY_COLUMN].type.byte_width == ROW_KEY.itemsize else QUESTION_KEY
    return AnswerFile(name, np.frombuffer(b"".join(table[KEY_COLUMN].to_pylist()), kind))

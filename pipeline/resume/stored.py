"""What earlier runs left: parts, and segments, which hold answers that no part does."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pipeline.errors import RunError, first_line
from pipeline.output import names
from pipeline.output.integrity import PARALLEL_READS, digest_of, stray_parquet, whole_parts, with_hidden_checked
from pipeline.output.manifest import Manifest, PartEntry
from pipeline.output.reader import read_with_hidden
from pipeline.resume.keys import (
    ANSWERED,
    KEYS_VERSION,
    QUESTION_KEY,
    RETRY,
    ROW_KEY,
    Digests,
    RowKeys,
    answer_keys,
    joined,
    positions_in,
)
from pipeline.storage.store import Store, damaged

KEY_COLUMN, RESULTS_ID, VERSION_OF_KEYS = "_key", b"results_id", b"keys_version"


@dataclass(frozen=True, eq=False)
class AnswerFile:
    """A file of answers, with a key for each of its rows."""

    store: Store
    name: str
    keys: RowKeys
    part: PartEntry | None = None  # None for a segment
    keys_version: int = KEYS_VERSION

    @property
    def is_current(self) -> bool:
        return self.part is not None and self.name == self.part.name

    @property
    def entry(self) -> PartEntry:
        assert self.part
        return self.part

    def read(self, columns: list[str] | None = None) -> pa.Table:
        """A segment is read whole."""
        if self.part:
            return read_with_hidden(self.store, self.name, self.part, columns)
        try:
            return pa.ipc.open_file(self.store.read(self.name)).read_all().drop_columns(KEY_COLUMN)
        except (FileNotFoundError, pa.ArrowException) as error:
            raise damaged(self.store, self.name, error) from None


@dataclass(frozen=True)
class Stored:
    manifest: Manifest = field(default_factory=Manifest)
    answer_files: list[AnswerFile] = field(default_factory=list)  # current and pending parts, and the journal
    is_damaged: bool = False  # the folder's parts are not those that the manifest names
    keyless: list[PartEntry] = field(default_factory=list)  # current parts whose keys or hidden columns are lost
    recovered: list[AnswerFile] = field(default_factory=list)  # among `answer_files`; their keys are not on file yet
    missing: list[PartEntry] = field(default_factory=list)
    changed: list[PartEntry] = field(default_factory=list)  # current parts that someone else has written to
    removed: list[AnswerFile] = field(default_factory=list)  # the parts in `_removed/` that are as they were written
    set_aside: list[AnswerFile] = field(default_factory=list)
    borrowed: list[AnswerFile] = field(default_factory=list)  # of other folders: see `run/lenders.py`
    outdated: RowKeys = field(default_factory=lambda: joined([]))  # of answers that are not worth setting aside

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

        # `_removed/` is the user's to delete or to edit, so neither is damage.
        removed = {names.removed(part.name): part for part in manifest.removed}
        in_folder = store.sizes(names.REMOVED) if removed else {}
        manifest = manifest.model_copy(update={"removed": [p for p in manifest.removed if p.name in in_folder]})
        with ThreadPoolExecutor(PARALLEL_READS) as threads:

            def read_parts(whole: dict[str, PartEntry]) -> list[AnswerFile]:
                return list(filter(None, threads.map(partial(read_keys, store), whole, whole.values())))

            def read_segments(folder: str) -> list[AnswerFile]:
                segments = [f"{folder}/{name}" for name in store.sizes(folder) if names.run_of(name)]
                return list(filter(None, threads.map(partial(read_segment, store, results_id), segments)))

            answer_files = read_parts(parts) + read_segments(names.JOURNAL)
            removed_files, set_aside = read_parts(whole_parts(store, removed)), read_segments(names.SET_ASIDE)
        with_keys = {answer_file.name for answer_file in answer_files}
        keyless = [part for name, part in parts.items() if name == part.name and name not in with_keys]
        is_damaged = bool(unlisted) or len(parts) < len(listed)
        return cls(manifest, answer_files, is_damaged, keyless, [], missing, changed, removed_files, set_aside)

    @property
    def all_files(self) -> list[AnswerFile]:
        """Every file that an answer may come from."""
        return [*self.answer_files, *self.removed, *self.set_aside, *self.borrowed]

    @property
    def num_lenders(self) -> int:
        """Neighbouring rows may have their answers in a file of each."""
        return len({file.store.path for file in self.borrowed})

    @property
    def has_answers(self) -> bool:
        return bool(self.keyless or self.changed) or any(
            (file.keys["state"] == ANSWERED).any() for file in self.all_files
        )

    def has_answers_to(self, question_id: int) -> bool:
        return bool(self.keyless or self.changed) or question_id in self._answered_questions

    @cached_property
    def _answered_questions(self) -> set[int]:
        arrays = (file.keys for file in self.all_files if len(file.keys))
        return {id_ for keys in arrays for id_ in np.unique(keys["question"][keys["state"] == ANSWERED]).tolist()}

    def parts_by_place(self, layout: str) -> dict[tuple[int, int, str | None], AnswerFile]:
        """By slot, index and checksum: the parts that a run with this layout could leave as they are."""
        return {
            (part.slot, part.index, part.checksum): answer_file
            for answer_file in reversed(self.answer_files)  # a current part wins over a pending one
            if (part := answer_file.part) and part.layout == layout
        }


class AnswerIndex:
    """Finds answers among some files by their keys. It sorts the keys when it is first asked."""

    def __init__(self, files: list[AnswerFile], with_transient_errors: bool = False) -> None:
        self.files, self._with_transient_errors = files, with_transient_errors

    def find(self, wanted: Digests) -> npt.NDArray[np.int64]:
        """For each key, the row of the concatenated files that has its answer, or -1."""
        keys, rows = self._sorted
        found = positions_in(keys, wanted)
        found[found >= 0] = rows[found[found >= 0]]
        return found

    def by_file(self, wanted: Digests) -> Iterator[tuple[AnswerFile, npt.NDArray[np.intp], npt.NDArray[np.intp]]]:
        """Each file that answers some of the keys, their positions among `wanted`, and their rows in the file."""
        found, starts = self.find(wanted), np.cumsum([0, *(len(file.keys) for file in self.files)])
        for number, places, rows in split_by_file(starts, found):
            yield self.files[number], places, rows

    @cached_property
    def _sorted(self) -> tuple[Digests, npt.NDArray[np.intp]]:
        keys = np.concatenate([np.empty(0, "S16"), *(answer_keys(file.keys) for file in self.files)])
        is_final = np.concatenate([np.empty(0, bool), *(file.keys["state"] != RETRY for file in self.files)])
        usable = np.flatnonzero(is_final)
        if self._with_transient_errors:  # last, so that an answer wins
            usable = np.concatenate([usable, np.flatnonzero(~is_final)])
        usable = usable[np.argsort(keys[usable], kind="stable")]
        return keys[usable], usable


def split_by_file(
    starts: npt.ArrayLike, rows: npt.NDArray[np.int64]
) -> Iterator[tuple[int, npt.NDArray[np.intp], npt.NDArray[np.intp]]]:
    """`rows` count through files that begin at `starts`, and are -1 where no file has them.

    Gives each file's number, the places of its rows among `rows`, and those rows counted within the file.
    """
    starts = np.asarray(starts)
    numbers = np.searchsorted(starts, rows, "right") - 1
    for number in np.unique(numbers[rows >= 0]).tolist():
        places = np.flatnonzero(numbers == number)
        yield number, places, rows[places] - starts[number]


def segment_bytes(answers: pa.Table, keys: RowKeys, results_id: str) -> bytes:
    column = pa.Array.from_buffers(pa.binary(keys.itemsize), len(keys), [None, pa.py_buffer(keys.tobytes())])
    metadata = {RESULTS_ID: results_id, VERSION_OF_KEYS: str(KEYS_VERSION)}
    table = answers.append_column(KEY_COLUMN, column).replace_schema_metadata(metadata)
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)
    return bytes(buffer.getvalue())


def read_keys(store: Store, name: str, listed: PartEntry) -> AnswerFile | None:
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
    part = part.model_copy(update={"keys_digest": digest})
    return AnswerFile(store, name, np.frombuffer(content, kind), part, part.keys_version)


def read_segment(store: Store, results_id: str, name: str) -> AnswerFile | None:
    """Reads only its keys, since every run reads all that is set aside."""
    try:
        with store.file(name).open_bytes() as file:
            column = pa.ipc.open_file(file).schema.get_field_index(KEY_COLUMN)
            table = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=[column])).read_all()
    except (FileNotFoundError, pa.ArrowException):  # its rows are in a part by now, or are computed again
        return None
    except OSError as error:
        raise RunError(f"cannot read {store}/{name}: {first_line(error)}; check it, or delete it") from None
    if table.schema.metadata[RESULTS_ID].decode() != results_id:
        return None
    kind = ROW_KEY if table[KEY_COLUMN].type.byte_width == ROW_KEY.itemsize else QUESTION_KEY
    keys = np.frombuffer(b"".join(table[KEY_COLUMN].to_pylist()), kind)
    return AnswerFile(store, name, keys, None, int(table.schema.metadata.get(VERSION_OF_KEYS, 0)))

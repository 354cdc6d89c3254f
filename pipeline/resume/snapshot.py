"""Reads some of a folder's answers while a run may be writing and deleting its files. Takes no lease."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pipeline.errors import DamagedOutputError
from pipeline.output import names
from pipeline.output.integrity import PARALLEL_READS
from pipeline.output.job_record import JobRecord
from pipeline.output.manifest import Manifest, PartEntry
from pipeline.resume.columns import stored_column, stored_samples
from pipeline.resume.keys import QUESTION_KEY, Mask, RowKeys, identities, input_row_of, is_in, sorted_digests
from pipeline.resume.stored import AnswerFile, read_keys, read_segment
from pipeline.sources.source import schema_from_text, take_rows
from pipeline.storage.store import Store
from pipeline.task import UNCALIBRATED, mixed_name, uncalibrated

ATTEMPTS = 5
ROWS_PER_SEGMENT = 100  # what one counts for at least, since opening it takes time
Places = npt.NDArray[np.intp]


class Wanted(NamedTuple):
    """Columns have the names that they have in a job that asks one question, with no prefix."""

    counted: list[str]  # are read of up to about `max_rows` rows of parts, and as many of the journal
    max_rows: int
    shown: list[str]  # are read of the latest answers
    num_shown: int


class Latest(NamedTuple):
    answers: pa.Table
    inputs: pa.Table | None  # a row for each answer. The journal holds none


@dataclass
class Snapshot:
    """By question, and the newest first."""

    counted: dict[str, list[pa.Table]] = field(default_factory=dict)  # no answer is there twice
    latest: dict[str, list[Latest]] = field(default_factory=dict)
    is_whole: bool = True
    is_uncalibrated: bool = False


def take_snapshot(store: Store, wanted: Wanted, is_finished: bool) -> Snapshot:
    """The journal of a folder whose last run `is_finished` holds only a trial's answers, and is left out."""
    for _ in range(ATTEMPTS - 1):
        with suppress(DamagedOutputError):  # the run has replaced a part, so the manifest is newer by now
            return _take(store, wanted, is_finished)
    return _take(store, wanted, is_finished)


def _take(store: Store, wanted: Wanted, is_finished: bool) -> Snapshot:
    if (record := JobRecord.read(store)) is None:
        return Snapshot()
    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        # The journal comes first: a segment is deleted only once the manifest names a part with its answers.
        unread = [f"{names.JOURNAL}/{name}" for name in store.sizes(names.JOURNAL) if names.run_of(name)][::-1]
        if is_finished and Manifest.read(store).is_complete:
            unread = []
        segments: dict[AnswerFile, pa.Table] = {}
        num_read = 0
        while unread and num_read < wanted.max_rows:
            group, unread = unread[:PARALLEL_READS], unread[PARALLEL_READS:]
            found = dict(filter(None, threads.map(partial(_whole_segment, store, record.results_id), group)))
            segments |= found
            num_read += sum(max(len(table), ROWS_PER_SEGMENT) for table in found.values())

        manifest = Manifest.read(store)
        manifest = manifest if manifest.results_id == record.results_id else Manifest()  # an overwrite has begun
        listed = {names.pending(part.name): part for part in manifest.pending[::-1]}
        listed |= {part.name: part for part in manifest.parts[::-1]}
        chosen = _evenly_spread(listed, wanted.max_rows)
        parts = list(threads.map(partial(_with_keys, store), chosen, chosen.values()))

        reader = _Reader(record, manifest, segments)
        is_newest = _without_repeats([*segments, *parts])
        snapshot = Snapshot(is_whole=not unread and chosen == listed, is_uncalibrated=reader.is_uncalibrated)
        for name in record.questions or [""]:
            places = {file: reader.places(file, name) for file in is_newest}
            rows = {file: np.flatnonzero(is_newest[file][places[file]]) for file in places}
            rows = {file: each for file, each in rows.items() if len(each)}
            snapshot.counted[name] = list(
                threads.map(partial(reader.answers, name, wanted.counted), rows, rows.values())
            )
            snapshot.latest[name] = [
                Latest(reader.answers(name, wanted.shown, file, each), reader.inputs(file, places[file][each]))
                for file, each in _latest(rows, wanted.num_shown).items()
            ]
    return snapshot


class _Reader:
    def __init__(self, record: JobRecord, manifest: Manifest, segments: dict[AnswerFile, pa.Table]) -> None:
        self._questions, self._segments, self._prefix = record.questions, segments, record.job["output"]["prefix"]
        self._inputs = schema_from_text(manifest.columns).names if manifest.columns else []
        # The journal has no calibrated labels, so beside it the parts give the model's own too.
        is_calibrated = any(fit.correction for fit in record.fits.values())
        self.is_uncalibrated = is_calibrated and (bool(segments) or not manifest.is_complete)

    def places(self, file: AnswerFile, question: str) -> Places:
        """Of the question's answers, among the file's keys."""
        if question and len(file.keys):
            return np.flatnonzero(file.keys["question"] == self._questions[question].id)
        return np.arange(len(file.keys))

    def answers(self, question: str, columns: list[str], file: AnswerFile, rows: Places) -> pa.Table:
        """`rows` count among the question's answers. Columns that the job does not have are left out."""
        stored_as = self._questions[question].stored_as if question else ""
        columns = [*columns, *(UNCALIBRATED + name for name in columns if self.is_uncalibrated)]
        if file in self._segments:
            table, rows = self._segments[file], self.places(file, question)[rows]
            stored = {name: mixed_name(stored_as, name) for name in columns}
        elif question:
            table = stored_samples(file.read([stored_column(stored_as)]), stored_as)
            stored = {name: name for name in columns}
        else:
            stored = {name: self._prefix + name for name in columns if self._prefix + name not in self._inputs}
            table = file.read(list(stored.values()))
        found = {name: table[column] for name, column in stored.items() if column in table.column_names}
        return take_rows(uncalibrated(pa.table(found)), rows)

    def inputs(self, file: AnswerFile, places: Places) -> pa.Table | None:
        if file.part is None or not (table := file.read(self._inputs)).num_columns:
            return None
        return take_rows(table, input_row_of(file.keys)[places] if self._questions else places)


def _whole_segment(store: Store, results_id: str, name: str) -> tuple[AnswerFile, pa.Table] | None:
    """None if its answers are in a part by now."""
    with suppress(DamagedOutputError):
        if segment := read_segment(store, results_id, name):
            return segment, segment.read()
    return None


def _with_keys(store: Store, name: str, part: PartEntry) -> AnswerFile:
    if file := read_keys(store, name, part):
        return file
    raise DamagedOutputError(f"{store}/{name} has lost its files in _state; run the job again, which mends that")


def _evenly_spread(parts: dict[str, PartEntry], max_rows: int) -> dict[str, PartEntry]:
    """The first is always among them."""
    total = sum(max(part.rows, ROWS_PER_SEGMENT) for part in parts.values())
    return dict(list(parts.items())[:: max(-(-total // max_rows), 1)])


def _without_repeats(files: list[AnswerFile]) -> dict[AnswerFile, Mask]:
    """Which keys of each file count. Segments have the newest answers, then pending parts, then current ones."""
    digests = {file: _slots(file.keys) for file in files}
    seen, is_newest = sorted_digests([]), dict[AnswerFile, Mask]()
    for kind in ((False, False), (True, False), (True, True)):
        if not (of_kind := [file for file in files if (bool(file.part), file.is_current) == kind]):
            continue
        together = np.concatenate([digests[file] for file in of_kind])
        is_new = ~is_in(seen, together)
        if not of_kind[0].is_current:  # several runs may have answered a row
            is_new &= np.isin(np.arange(len(together)), np.unique(together, return_index=True)[1])
        ends = np.cumsum([len(file.keys) for file in of_kind])
        is_newest |= zip(of_kind, np.split(is_new, ends[:-1]), strict=True)
        seen = sorted_digests([seen, together])
    return is_newest


def _slots(keys: RowKeys) -> npt.NDArray[np.bytes_]:
    """Equal for the answers that would take the same place in the output."""
    slots = np.zeros(len(keys), [("identity", "S16"), ("sample", "<u4"), ("question", "<u8")])
    slots["identity"], slots["sample"] = identities(keys), keys["sample"]
    slots["question"] = keys["question"] if keys.dtype == QUESTION_KEY else 0
    return slots.view(f"S{slots.itemsize}")


def _latest(rows: dict[AnswerFile, Places], count: int) -> dict[AnswerFile, Places]:
    """Where there are parts, half come from those, which show their input too."""
    num_in_parts = sum(len(each) for file, each in rows.items() if file.part)
    chosen, left = {}, count
    for file, each in rows.items():
        if (size := min(len(each), left if file.part else left - min(count // 2, num_in_parts))) > 0:
            chosen[file], left = each[::-1][:size], left - size
    return chosen

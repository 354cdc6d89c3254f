"""Makes answers durable within seconds, and joins them to their input rows once a part is whole."""

import time
from bisect import bisect_right
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pipeline.resume.columns import MAX_CHUNK_BYTES, OutputColumns
from pipeline.resume.diff import REQUEST, ResumePlan
from pipeline.resume.keys import UNREADABLE
from pipeline.resume.scan import Slice
from pipeline.resume.stored import AnswerFile, split_by_file
from pipeline.resume.writer import OutputWriter
from pipeline.sources.source import take_rows
from pipeline.task import Ask, mixed_table

MAX_FILES_IN_MEMORY = 4
FLUSH_SECONDS = 2.0
FLUSH_ROWS = 8192
# Answered parts may wait for a slow row before them, or for storage. Past this, reading stops.
BACKLOG_BYTES = 128 << 20
ANSWER_BYTES = 1024  # a guess, for the backlog
# Where the answer to one question of a row goes, and what is stored with it. `position` is that of its first wanted
# sample, among all output rows.
DESTINATION = np.dtype(
    [(name, np.int64) for name in ("position", "ask", "num_samples", "num_input_tokens", "truncated")]
)
Destinations = npt.NDArray[np.void]


class Answers(NamedTuple):
    positions: npt.NDArray[np.int64]  # among all output rows
    table: pa.Table
    states: npt.NDArray[np.uint8]

    def take(self, rows: npt.NDArray[np.int64], positions: npt.NDArray[np.int64]) -> "Answers":
        return Answers(positions, take_rows(self.table, rows), self.states[rows])


@dataclass(eq=False)
class OpenPart:
    slice: Slice
    inputs: pa.Table
    num_waiting: int  # output rows that were asked for, and are not yet in `fresh`
    fresh: list[Answers] = field(default_factory=list)
    covered_segments: list[str] = field(default_factory=list)  # whose last answers are for this part


class Assembler:
    """Takes parts in input order, because a row may repeat the answer of an earlier one."""

    def __init__(self, resume: ResumePlan, columns: OutputColumns, writer: OutputWriter) -> None:
        self._resume, self._columns, self._writer = resume, columns, writer
        self._answer_files = resume.stored.all_files
        self._starts: list[int] = resume.file_starts[:-1].tolist()
        self._answers_in = lru_cache(MAX_FILES_IN_MEMORY + resume.stored.num_lenders)(self._read_answers)

    def assemble(self, part: OpenPart) -> None:
        input_slice, resume = part.slice, self._resume
        origins = resume.origin[input_slice.positions]
        part_origin = resume.num_stored + input_slice.start  # origins from here on are rows of this part
        found = list(part.fresh)
        for number, places, rows in split_by_file(self._starts, np.where(origins < part_origin, origins, REQUEST)):
            found.append(self._answers_in(number).take(rows, places + input_slice.start))

        row_at = np.empty(len(origins), np.int64)
        positions = np.concatenate([answers.positions for answers in found]) - input_slice.start
        row_at[positions] = np.arange(len(positions))
        repeats = origins >= part_origin
        row_at[repeats] = row_at[origins[repeats] - part_origin]
        keys = resume.scan.keys[input_slice.positions].copy()
        states = np.concatenate([answers.states for answers in found])[row_at]
        keys["state"] = np.where(keys["state"] == UNREADABLE, UNREADABLE, states)
        answers = pa.concat_tables([answers.table for answers in found])
        if not np.array_equal(row_at, np.arange(len(answers))):
            answers = take_rows(answers, row_at)
        table = self._columns.table(part.inputs, answers, keys)
        answer_file = self._writer.write_slice(input_slice, table, keys, part.covered_segments)
        self._add(answer_file, part_origin)

    def _add(self, answer_file: AnswerFile, start: int) -> None:
        assert bisect_right(self._starts, start) == len(self._starts)
        self._answer_files.append(answer_file)
        self._starts.append(start)

    def _read_answers(self, number: int) -> Answers:
        answer_file = self._answer_files[number]
        table = self._columns.read_answers(answer_file)
        return Answers(np.empty(0, np.int64), table, answer_file.keys["state"])


def sample_rows(destinations: Destinations, places: npt.NDArray[np.intp]) -> npt.NDArray[np.intp]:
    """Among the samples of all destinations, those of the ones at `places`."""
    counts = destinations["num_samples"]
    return _ranges((np.cumsum(counts) - counts)[places], counts[places])


def _ranges(starts: npt.NDArray[np.int64], counts: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    return np.asarray((starts - np.cumsum(counts) + counts).repeat(counts) + np.arange(counts.sum()))


class Journal:
    def __init__(self, resume: ResumePlan, columns: OutputColumns, writer: OutputWriter) -> None:
        self._resume, self._columns, self._writer = resume, columns, writer
        self._assembler = Assembler(resume, columns, writer)
        self._thread = ThreadPoolExecutor(1, "shardgen-parts")
        self._open: deque[OpenPart] = deque()
        self._writing: deque[tuple[Future[None], int]] = deque()
        self._filed: dict[Ask, list[tuple[Destinations, pa.Table, npt.NDArray[Any]]]] = defaultdict(list)
        self._num_filed = 0
        self._flushed_at = time.monotonic()
        self._answered_bytes = 0

    @property
    def has_room(self) -> bool:
        return self._answered_bytes + sum(size for _, size in self._writing) < BACKLOG_BYTES

    def open(self, parts: list[OpenPart]) -> None:
        self._open += parts
        self._answered_bytes += sum(backlog_bytes(part) for part in parts if not part.num_waiting)

    def add(self, ask: Ask, destinations: Destinations, samples: pa.Table, states: npt.NDArray[Any]) -> None:
        """`samples` has the task's answer columns, for each sample of each destination."""
        self._filed[ask].append((destinations, samples, states))
        self._num_filed += len(samples)

    def poll(self) -> None:
        """Call often. Raises what writing a part raised."""
        if self._num_filed >= FLUSH_ROWS or time.monotonic() - self._flushed_at >= FLUSH_SECONDS:
            self.flush()
        while self._writing and self._writing[0][0].done():
            self._writing.popleft()[0].result()
        while self._open and not self._open[0].num_waiting:
            part = self._open.popleft()
            self._answered_bytes -= backlog_bytes(part)
            self._writing.append((self._thread.submit(self._assembler.assemble, part), backlog_bytes(part)))

    def flush(self) -> None:
        self._flushed_at = time.monotonic()
        if not self._num_filed:
            return
        filed = [entry for entries in self._filed.values() for entry in entries]
        destinations, states = (np.concatenate([entry[column] for entry in filed]) for column in (0, 2))
        counts, schema = destinations["num_samples"], self._columns.answer_schema
        positions, states = _ranges(destinations["position"], counts), states.repeat(counts)
        keys = self._resume.scan.keys[positions]
        by_ask = [(ask, pa.concat_tables(samples for _, samples, _ in entries)) for ask, entries in self._filed.items()]
        columns = dict(zip(schema.names, mixed_table(by_ask, schema).columns, strict=True))
        columns |= {
            "sample_index": keys["sample"].astype(np.int32),
            "num_input_tokens": destinations["num_input_tokens"].repeat(counts),
            "truncated": destinations["truncated"].repeat(counts) > 0,
        }
        table = pa.table(columns, schema)
        table = table.combine_chunks() if table.nbytes < MAX_CHUNK_BYTES else table
        answers = Answers(positions, table, states.astype(np.uint8))
        keys["state"] = answers.states
        self._writer.begin()
        segment = self._writer.write_segment(table, keys)
        self._filed, self._num_filed = defaultdict(list), 0
        self._hand_to_parts(answers, segment)

    def drain(self) -> None:
        """Returns once every part is written. Every row must have its answer."""
        self.flush()
        self.poll()
        assert not self._open
        while self._writing:
            self._writing.popleft()[0].result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _hand_to_parts(self, answers: Answers, segment: str) -> None:
        # A row is asked for from its first missing sample on, which may bring some that are stored.
        is_wanted = self._resume.origin[answers.positions] == REQUEST
        parts = list(self._open)
        numbers = np.searchsorted([part.slice.end for part in parts], answers.positions, "right")
        for number in np.unique(numbers[is_wanted]).tolist():
            part, rows = parts[number], np.flatnonzero(is_wanted & (numbers == number))
            part.fresh.append(answers.take(rows, answers.positions[rows]))
            part.num_waiting -= len(rows)
            self._answered_bytes += 0 if part.num_waiting else backlog_bytes(part)
        parts[numbers[is_wanted].max()].covered_segments.append(segment)


def backlog_bytes(part: OpenPart) -> int:
    return int(part.inputs.nbytes) + ANSWER_BYTES * (part.slice.end - part.slice.start)

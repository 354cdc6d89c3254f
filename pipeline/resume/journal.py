"""Makes answers durable within seconds, long before their part is whole."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.resume.assembly import Answers, Assembler, OpenPart
from pipeline.resume.columns import OutputColumns
from pipeline.resume.diff import REQUEST, ResumePlan
from pipeline.resume.stored import segment_bytes
from pipeline.resume.writer import OutputWriter

FLUSH_SECONDS = 2.0
FLUSH_ROWS = 8192
# Answered parts may wait for a slow row before them, or for storage. Past this, reading stops.
BACKLOG_BYTES = 128 << 20
ANSWER_BYTES = 1024  # a guess, for the backlog


class Destination(NamedTuple):
    """Where a row's answer goes, and what is stored with it."""

    position: int  # of its first wanted sample, among all output rows
    samples: range
    num_input_tokens: int = 0
    is_truncated: bool = False


class Journal:
    def __init__(self, resume: ResumePlan, columns: OutputColumns, writer: OutputWriter) -> None:
        self._resume, self._columns, self._writer = resume, columns, writer
        self._assembler = Assembler(resume, columns, writer)
        self._thread = ThreadPoolExecutor(1, "shardgen-parts")
        self._open: deque[OpenPart] = deque()
        self._writing: deque[tuple[Future[None], int]] = deque()
        self._filed: list[tuple[int, ...]] = []
        self._records: list[dict[str, Any]] = []
        self._flushed_at = time.monotonic()
        self._answered_bytes = 0

    @property
    def has_room(self) -> bool:
        return self._answered_bytes + sum(size for _, size in self._writing) < BACKLOG_BYTES

    def open(self, parts: list[OpenPart]) -> None:
        self._open += parts
        self._answered_bytes += sum(_size(part) for part in parts if not part.num_waiting)

    def add(self, destination: Destination, records: list[dict[str, Any]], state: int) -> None:
        """A record for each of the destination's samples."""
        self._filed.append(
            (destination.position, len(records), destination.num_input_tokens, destination.is_truncated, state)
        )
        self._records += records

    def poll(self) -> None:
        """Call often. Raises what writing a part raised."""
        if len(self._records) >= FLUSH_ROWS or time.monotonic() - self._flushed_at >= FLUSH_SECONDS:
            self.flush()
        while self._writing and self._writing[0][0].done():
            self._writing.popleft()[0].result()
        while self._open and not self._open[0].num_waiting:
            self._writer.begin()
            part = self._open.popleft()
            self._answered_bytes -= _size(part)
            self._writing.append((self._thread.submit(self._assembler.assemble, part), _size(part)))

    def flush(self) -> None:
        self._flushed_at = time.monotonic()
        if not self._records:
            return
        filed = np.array(self._filed, np.int64)
        firsts, _, lengths, truncated, states = filed.repeat(filed[:, 1], axis=0).T
        positions = firsts + np.arange(len(firsts)) - (np.cumsum(filed[:, 1]) - filed[:, 1]).repeat(filed[:, 1])
        keys, schema = self._resume.scan.keys[positions], self._columns.answer_schema
        columns = dict(zip(schema.names, pa.array(self._records, pa.struct(schema)).flatten(), strict=True))
        columns |= {
            "sample_index": keys["sample"].astype(np.int32),
            "num_input_tokens": lengths,
            "truncated": truncated > 0,
        }
        table = pa.table(columns, schema)
        answers = Answers(positions, table, states.astype(np.uint8))
        keys["state"] = answers.states
        self._writer.begin()
        segment = self._writer.write_segment(segment_bytes(table, keys, self._writer.record.results_id))
        self._filed, self._records = [], []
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
            self._answered_bytes += 0 if part.num_waiting else _size(part)
        parts[numbers[is_wanted].max()].covered_segments.append(segment)


def _size(part: OpenPart) -> int:
    return int(part.inputs.nbytes) + ANSWER_BYTES * (part.slice.end - part.slice.start)

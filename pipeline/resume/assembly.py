"""Joins a slice's input rows to their answers, wherever those are."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pipeline.resume.columns import OutputColumns
from pipeline.resume.diff import ASK, Work
from pipeline.resume.keys import UNREADABLE
from pipeline.resume.scan import Slice
from pipeline.resume.stored import Holding
from pipeline.resume.writer import OutputWriter
from pipeline.sources.source import take_rows

HOLDINGS_IN_MEMORY = 4


class Answers(NamedTuple):
    positions: npt.NDArray[np.int64]  # among all output rows
    table: pa.Table
    states: npt.NDArray[np.uint8]

    def take(self, rows: npt.NDArray[np.int64], positions: npt.NDArray[np.int64]) -> "Answers":
        return Answers(positions, self.table.take(rows), self.states[rows])


@dataclass(eq=False)
class OpenPart:
    slice: Slice
    inputs: pa.Table
    num_waiting: int  # output rows that were asked for, and are not yet in `fresh`
    fresh: list[Answers] = field(default_factory=list)
    covered_segments: list[str] = field(default_factory=list)  # whose last answers are for this part


class Assembler:
    """Takes parts in input order, because a row may repeat the answer of an earlier one."""

    def __init__(self, work: Work, columns: OutputColumns, writer: OutputWriter) -> None:
        self._work, self._columns, self._writer = work, columns, writer
        self._holdings = list(work.stored.holdings)
        self._starts: list[int] = work.holding_starts[:-1].tolist()
        self._answers_in = lru_cache(HOLDINGS_IN_MEMORY)(self._read_answers)

    def assemble(self, part: OpenPart) -> None:
        each, work = part.slice, self._work
        origins, own_start = work.origin[each.start : each.end], work.num_stored + each.start
        pieces = list(part.fresh)
        elsewhere = np.flatnonzero((origins != ASK) & (origins < own_start))
        numbers = np.searchsorted(self._starts, origins[elsewhere], "right") - 1
        for number in np.unique(numbers).tolist():
            rows = elsewhere[numbers == number]
            pieces.append(self._answers_in(number).take(origins[rows] - self._starts[number], rows + each.start))

        row_at = np.empty(len(origins), np.int64)
        positions = np.concatenate([piece.positions for piece in pieces]) - each.start
        row_at[positions] = np.arange(len(positions))
        repeats = origins >= own_start
        row_at[repeats] = row_at[origins[repeats] - own_start]
        keys = work.survey.keys[each.start : each.end].copy()
        states = np.concatenate([piece.states for piece in pieces])[row_at]
        keys["state"] = np.where(keys["state"] == UNREADABLE, UNREADABLE, states)
        answers = pa.concat_tables([piece.table for piece in pieces]).take(row_at)
        inputs = (
            part.inputs if len(keys) == each.num_rows else take_rows(part.inputs, np.cumsum(keys["sample"] == 0) - 1)
        )
        holding = self._writer.write_slice(each, self._columns.table(inputs, answers), keys, part.covered_segments)
        self._add(holding, own_start)

    def _add(self, holding: Holding, start: int) -> None:
        assert bisect_right(self._starts, start) == len(self._starts)
        self._holdings.append(holding)
        self._starts.append(start)

    def _read_answers(self, number: int) -> Answers:
        holding = self._holdings[number]
        table = self._columns.answers_of(holding.read(self._writer.lease.store, self._columns.answer_names))
        return Answers(np.empty(0, np.int64), table, holding.keys["state"])

"""Joins a slice's input rows to their answers, wherever those are."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pipeline.resume.columns import OutputColumns
from pipeline.resume.diff import REQUEST, ResumePlan
from pipeline.resume.keys import UNREADABLE
from pipeline.resume.scan import Slice
from pipeline.resume.stored import AnswerFile
from pipeline.resume.writer import OutputWriter

MAX_FILES_IN_MEMORY = 4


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

    def __init__(self, resume: ResumePlan, columns: OutputColumns, writer: OutputWriter) -> None:
        self._resume, self._columns, self._writer = resume, columns, writer
        self._answer_files = list(resume.stored.answer_files)
        self._starts: list[int] = resume.file_starts[:-1].tolist()
        self._answers_in = lru_cache(MAX_FILES_IN_MEMORY)(self._read_answers)

    def assemble(self, part: OpenPart) -> None:
        input_slice, resume = part.slice, self._resume
        origins = resume.origin[input_slice.positions]
        part_origin = resume.num_stored + input_slice.start  # origins from here on are rows of this part
        pieces = list(part.fresh)
        elsewhere = np.flatnonzero((origins != REQUEST) & (origins < part_origin))
        file_numbers = np.searchsorted(self._starts, origins[elsewhere], "right") - 1
        for number in np.unique(file_numbers).tolist():
            rows = elsewhere[file_numbers == number]
            pieces.append(self._answers_in(number).take(origins[rows] - self._starts[number], rows + input_slice.start))

        row_at = np.empty(len(origins), np.int64)
        positions = np.concatenate([piece.positions for piece in pieces]) - input_slice.start
        row_at[positions] = np.arange(len(positions))
        repeats = origins >= part_origin
        row_at[repeats] = row_at[origins[repeats] - part_origin]
        keys = resume.scan.keys[input_slice.positions].copy()
        states = np.concatenate([piece.states for piece in pieces])[row_at]
        keys["state"] = np.where(keys["state"] == UNREADABLE, UNREADABLE, states)
        answers = pa.concat_tables([piece.table for piece in pieces])
        if not np.array_equal(row_at, np.arange(len(answers))):
            answers = answers.take(row_at)
        table = self._columns.table(part.inputs, answers, keys)
        answer_file = self._writer.write_slice(input_slice, table, keys, part.covered_segments)
        self._add(answer_file, part_origin)

    def _add(self, answer_file: AnswerFile, start: int) -> None:
        assert bisect_right(self._starts, start) == len(self._starts)
        self._answer_files.append(answer_file)
        self._starts.append(start)

    def _read_answers(self, number: int) -> Answers:
        answer_file = self._answer_files[number]
        table = self._columns.read_answers(self._writer.lease.store, answer_file)
        return Answers(np.empty(0, np.int64), table, answer_file.keys["state"])

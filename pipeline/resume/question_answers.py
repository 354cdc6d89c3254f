"""Reads a question's answers from its hidden column, which holds the list of each row's samples."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.output.reader import FinishedOutput
from pipeline.sources.source import take_rows
from pipeline.spec.questions import ALONE_PREFIX


def stored_column(question: str) -> str:
    return f"_answers.{question}"


def stored_samples(part: pa.Table, question: str) -> pa.Table:
    return pa.Table.from_struct_array(pc.list_flatten(part[stored_column(question)]))


@dataclass(frozen=True, kw_only=True)
class QuestionOutput(FinishedOutput):
    """What a job that asked one question alone would have written: a row for each sample."""

    question: str

    def read(self, columns: list[str]) -> Iterator[pa.Table]:
        inputs, stored = [name for name in columns if not name.startswith(ALONE_PREFIX)], stored_column(self.question)
        for part in super().read([*inputs, stored]):
            samples = stored_samples(part, self.question)
            rows = take_rows(part.select(inputs), pc.list_parent_indices(part[stored]).to_numpy())
            found = {
                name: rows[name] if name in inputs else samples[name.removeprefix(ALONE_PREFIX)] for name in columns
            }
            yield pa.table(found)

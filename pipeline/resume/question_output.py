"""Reads a finished output one question at a time, as if a job had asked only that."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from tempfile import TemporaryFile

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from pipeline.output.reader import FinishedOutput
from pipeline.resume.columns import stored_column, stored_samples
from pipeline.sources.source import take_rows
from pipeline.spec.questions import ALONE_PREFIX
from pipeline.task import Ask


@dataclass(frozen=True, kw_only=True)
class QuestionOutput(FinishedOutput):
    """What a job that asked one question alone would have written: a row for each sample."""

    question: str  # its stored name
    read_stored: Callable[[list[str]], Iterator[pa.Table]] | None = None  # in place of reading the parts

    def read(self, columns: list[str]) -> Iterator[pa.Table]:
        inputs, stored = [name for name in columns if not name.startswith(ALONE_PREFIX)], stored_column(self.question)
        for part in (self.read_stored or super().read)([*inputs, stored]):
            samples = stored_samples(part, self.question)
            rows = take_rows(part.select(inputs), pc.list_parent_indices(part[stored]).to_numpy())
            own = {ALONE_PREFIX + name for name in samples.column_names}
            found = {
                name: rows[name] if name in inputs else samples[name.removeprefix(ALONE_PREFIX)]
                for name in columns
                if name in inputs or name in own
            }
            yield pa.table(found)


def answers_by_question(asks: tuple[Ask, ...], finished: FinishedOutput, scored: list[str]) -> Iterator[FinishedOutput]:
    """For each question, an output with a row for each of its samples. They last until the iterator ends.

    `scored` names the input's columns that they may be asked for. Opening a part takes time for every question
    that it holds, so each is read once, into a temporary file from which one column can be read alone.
    """
    if not asks[0].name:
        yield finished
        return
    with TemporaryFile() as file:
        spans: list[dict[str, tuple[int, int]]] = []  # for each part and column, its offset and size
        for part in finished.read([*dict.fromkeys(scored), *(stored_column(ask.stored_as) for ask in asks)]):
            spans.append({})
            for name in part.column_names:
                sink = pa.BufferOutputStream()
                feather.write_feather(part.select([name]), sink)
                spans[-1][name] = file.tell(), file.write(sink.getvalue())
        file.flush()

        def read(wanted: list[str]) -> Iterator[pa.Table]:
            names = list(dict.fromkeys(wanted))
            for span in spans:
                contents = (os.pread(file.fileno(), size, offset) for offset, size in map(span.__getitem__, names))
                yield pa.table([feather.read_table(pa.BufferReader(data)).column(0) for data in contents], names)

        for ask in asks:
            yield QuestionOutput(finished.store, finished.parts, [], question=ask.stored_as, read_stored=read)

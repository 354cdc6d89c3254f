"""The one schema of a run's parts: the input's columns, the answers', then those derived from both."""

import numpy as np
import pyarrow as pa
import xxhash

from pipeline.errors import JobError
from pipeline.output.causes import Causes
from pipeline.resume.keys import RowKeys, input_row_of
from pipeline.sources.features import features_metadata, features_of
from pipeline.sources.frames import index_metadata
from pipeline.sources.source import Rows
from pipeline.sources.unification import conform
from pipeline.task import Task


class OutputColumns:
    def __init__(self, inputs: pa.Schema, task: Task, prefix: str) -> None:
        self.inputs, self.answer_schema, self._task, self._prefix = inputs, task.answer_schema, task, prefix
        added = [column.with_name(prefix + column.name) for column in [*task.answer_schema, *task.derived_schema]]
        if clashes := [column.name for column in added if column.name in inputs.names]:
            raise JobError(
                f"the input already has the column '{clashes[0]}', which the job would add; "
                f"set output.prefix to something else, such as {prefix}new_"
            )
        if len({column.name for column in added}) < len(added):
            raise JobError("eval.metrics: a function has the name of one of the output's own columns; rename it")
        metadata = features_metadata(features_of(inputs)) | index_metadata(inputs)
        self.schema = pa.schema([*inputs, *added], metadata or None)
        self.answer_names = [prefix + name for name in task.answer_schema.names]
        described = [f"{column.name}: {column.type}" for column in self.schema]
        described += map(bytes.decode, metadata.values())
        # Parts with equal layouts may stand side by side.
        self.layout = xxhash.xxh3_64_hexdigest(repr((described, task.shape({})[0], task.derivation)).encode())

    def table(self, inputs: pa.Table, answers: pa.Table) -> pa.Table:
        derived = self._task.derive(inputs, answers)
        return pa.Table.from_arrays([*inputs.columns, *answers.columns, *derived], schema=self.schema)

    def empty_table(self) -> pa.Table:
        """Arrow's own cannot make a column with JSON inside it."""
        return pa.Table.from_arrays([pa.nulls(0, column.type) for column in self.schema], schema=self.schema)

    def answers_of(self, table: pa.Table) -> pa.Table:
        """From a part, whose names have the prefix, or from a journal segment."""
        names = self.answer_names if self.answer_names[0] in table.column_names else self.answer_schema.names
        return pa.Table.from_arrays(table.select(names).columns, schema=self.answer_schema)

    def rebuild(self, table: pa.Table, name: str) -> pa.Table:
        """An earlier run's rows, in this run's layout."""
        return self.table(conform(Rows(table), self.inputs, name).table, self.answers_of(table))

    def errors(self, table: pa.Table, keys: RowKeys) -> tuple[dict[str, int], str | None]:
        """Failed input rows by cause, and the first one's message."""
        messages, kinds = table[f"{self._prefix}error"], table[f"{self._prefix}error_kind"]
        if messages.null_count == len(messages):
            return {}, None
        failed_samples = np.flatnonzero(messages.is_valid().to_numpy())
        _, first_of_row = np.unique(input_row_of(keys)[failed_samples], return_index=True)
        failed = failed_samples[first_of_row]
        causes, texts = Causes(), messages.take(failed).to_pylist()
        for kind, message in zip(kinds.take(failed).to_pylist(), texts, strict=True):
            causes.add(kind, message)
        return causes.counts, next(iter(texts), None)

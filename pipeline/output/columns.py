"""The one schema of a run's parts: the input's columns, then the task's."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import JobError, first_line
from pipeline.parts import Part
from pipeline.task import Task


class OutputColumns:
    def __init__(self, source: pa.Schema, task: Task, prefix: str) -> None:
        self._task = task
        added = [column.with_name(prefix + column.name) for column in task.schema]
        if clashes := [column.name for column in added if column.name in source.names]:
            raise JobError(
                f"the input already has the column '{clashes[0]}', which the job would add; "
                f"set output.prefix to something else, such as {prefix}new_"
            )
        for column in source:
            try:
                pq.write_table(pa.schema([column]).empty_table(), pa.BufferOutputStream())
            except pa.ArrowException as error:
                raise JobError(
                    f"parquet cannot hold the input's column '{column.name}' ({first_line(error)}); drop or fill it"
                ) from None
        self.schema = pa.schema([*source, *added])

    def table(self, part: Part) -> pa.Table:
        records = [
            record
            for row, length in zip(part.rows, part.prompt_lengths, strict=True)
            for record in self._task.records(length, part.outcomes[row])
        ]
        inputs = part.table
        if (samples := self._task.samples_per_row) > 1:
            inputs = inputs.take(np.arange(inputs.num_rows).repeat(samples))
        added = pa.Table.from_pylist(records, self._task.schema)
        return pa.Table.from_arrays([*inputs.columns, *added.columns], schema=self.schema)

"""The table that a query reads: the input, as a stream that starts afresh for each scan."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.sources.combined import Input
from pipeline.sources.source import BATCH_BYTES, BATCH_ROWS, Rows, regroup
from pipeline.sources.sql.types import for_duckdb


class StreamedTable:
    def __init__(self, data: Input) -> None:
        self._data = data
        self._schema = pa.schema([(column.name, for_duckdb(column.type)) for column in data.schema])
        self.on_rows: Callable[[Rows], None] = lambda rows: None
        self.faults: dict[str, None] = {}  # of malformed rows, which SQL does not see; once each, in order
        self.error: BaseException | None = None  # DuckDB would keep only its text

    def __arrow_c_schema__(self) -> Any:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__(requested_schema)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for source in self._data.sources:
                for rows in regroup(self._data.read(source), itertools.repeat(BATCH_ROWS), BATCH_BYTES):
                    if rows.faults:
                        self.faults |= dict.fromkeys(rows.faults.values())
                        rows = rows.take(np.delete(np.arange(len(rows)), list(rows.faults)))
                    self.on_rows(rows)
                    yield from rows.table.cast(self._schema).to_batches()
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
            raise

"""The values that a job reads from its rows, and their keys. Other columns stay in Arrow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.errors import first_line
from pipeline.resume.keys import ROW_KEY, UNREADABLE, RowKeys, as_words, digest, id_digest
from pipeline.sources.source import Rows, Values


@dataclass(frozen=True)
class RowReader:
    columns: list[str]  # that an answer depends on
    id_column: str | None
    shape: Callable[[Values], tuple[int, bool]]  # a row's number of samples, and whether they are random

    def values(self, rows: Rows) -> list[Values | str]:
        """Each row's values, or why it has none."""
        values = _python_rows(rows.table.select(sorted({*self.columns, *filter(None, [self.id_column])})))
        if (name := self.id_column) is not None:
            values = [f"its id, '{name}', is null" if isinstance(v, dict) and v[name] is None else v for v in values]
        for offset, fault in rows.faults.items():
            values[offset] = fault
        return values

    def keys(self, rows: list[Values | str]) -> RowKeys:
        """Without an id, `number_copies` completes them."""
        columns, id_column = self.columns, self.id_column
        keys = np.zeros(len(rows), ROW_KEY)
        contents = [digest({"": row}, [""]) if isinstance(row, str) else digest(row, columns) for row in rows]
        keys["content"] = keys["identity"] = as_words(contents)
        if id_column:
            pairs = zip(rows, contents, strict=True)
            keys["identity"] = as_words(
                [content if isinstance(row, str) else id_digest(row[id_column]) for row, content in pairs]
            )
        keys["state"][[isinstance(row, str) for row in rows]] = UNREADABLE
        shapes = np.array([self.shape({} if isinstance(row, str) else row) for row in rows], np.int64).reshape(-1, 2)
        counts, keys["is_sampled"] = shapes[:, 0], shapes[:, 1]
        keys = keys.repeat(counts)
        keys["sample"] = np.arange(len(keys)) - (np.cumsum(counts) - counts).repeat(counts)
        return keys


def _python_rows(table: pa.Table) -> list[Values | str]:
    """Python cannot hold every Arrow value: a date in the year 50,000, or bad UTF-8."""
    try:
        return list(table.to_pylist()) if table.num_columns else [{} for _ in range(table.num_rows)]
    except (ValueError, OverflowError) as error:
        if table.num_rows == 1:
            return [f"a value cannot be read: {first_line(error)}"]
        half = table.num_rows // 2
        return _python_rows(table.slice(0, half)) + _python_rows(table.slice(half))

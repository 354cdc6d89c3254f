"""The values that a job reads from its rows, and their keys. Other columns stay in Arrow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.resume.keys import ROW_KEY, UNREADABLE, RowKeys, as_words, digest, id_digest
from pipeline.sources.source import Rows, Values
from pipeline.sources.values import values_as_written


@dataclass(frozen=True)
class RowReader:
    columns: list[str]  # that an answer depends on
    id_column: str | None
    shape: Callable[[Values], tuple[int, bool]]  # a row's number of samples, and whether they are random

    def values(
        self, rows: Rows, read: Callable[[Rows, list[str]], list[Values | str]] = values_as_written
    ) -> list[Values | str]:
        """Each row's values, or why it has none."""
        values = read(rows, sorted({*self.columns, *filter(None, [self.id_column])}))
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

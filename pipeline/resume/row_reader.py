"""The values that a job reads from its rows, and their keys. Other columns stay in Arrow."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from pipeline.resume.keys import ROW_KEY, UNREADABLE, RowKeys, as_words, digest, id_digest, nan_marks, spread
from pipeline.resume.named_files import NamedFiles
from pipeline.sources.source import Rows, Values
from pipeline.sources.values import values_as_written
from pipeline.spec.section import as_list
from pipeline.task import Ask


@dataclass(frozen=True)
class RowReader:
    columns: list[str]  # that every question's answer depends on
    id_column: str | list[str] | None
    asks: tuple[Ask, ...]
    files: NamedFiles | None = None  # if rows may name images or recordings

    @property
    def id_columns(self) -> list[str]:
        return list(as_list(self.id_column or []))

    def values(
        self, rows: Rows, read: Callable[[Rows, list[str]], list[Values | str]] = values_as_written
    ) -> list[Values | str]:
        """Each row's values, or why it has none."""
        asked = (name for ask in self.asks for name in ask.columns)
        values = read(rows, sorted({*self.columns, *self.id_columns, *asked}))
        for name in self.id_columns:
            values = [f"its id, '{name}', is null" if isinstance(v, dict) and v[name] is None else v for v in values]
        for offset, fault in rows.faults.items():
            values[offset] = fault
        return values

    def keys(self, rows: list[Values | str]) -> RowKeys:
        """Without an id, `number_copies` completes them."""
        keys = np.zeros(len(rows), ROW_KEY)
        keys["content"] = keys["identity"] = as_words(self._contents(rows))
        if self.id_column:
            keys["identity"] = as_words(self._ids(rows))
        # Not the identity: the row stays the same row, with the same noise.
        keys["content"][:, 0] ^= nan_marks(rows, self.columns)
        if self.files:
            keys["content"][:, 0] ^= self.files.changes(rows)
        is_marked = [isinstance(row, dict) and self.asks[0].task.is_asked_anew(row) for row in rows]
        keys["content"][:, 1] ^= np.array(is_marked, np.uint64)
        keys["state"][[isinstance(row, str) for row in rows]] = UNREADABLE
        return spread(keys, self.asks, rows)

    def identities(self, rows: Rows) -> list[bytes]:
        """One for each row, before its copies are numbered."""
        if self.id_column:
            return self._ids(replace(self, columns=[], asks=()).values(rows))
        return self._contents(self.values(rows))

    def _contents(self, rows: list[Values | str]) -> list[bytes]:
        return [_fault_digest(row) if isinstance(row, str) else digest(row, self.columns) for row in rows]

    def _ids(self, rows: list[Values | str]) -> list[bytes]:
        names = self.id_columns
        return [_fault_digest(row) if isinstance(row, str) else row_id(row, names) for row in rows]


def row_id(row: Values, id_columns: list[str]) -> bytes:
    if len(id_columns) == 1:
        return id_digest(row[id_columns[0]])
    return xxhash.xxh3_128_digest(b"".join(id_digest(row[name]) for name in id_columns))


def _fault_digest(fault: str) -> bytes:
    return digest({"": fault}, [""])

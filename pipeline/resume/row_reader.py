"""The values that a job reads from its rows, and their keys. Other columns stay in Arrow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from pipeline.resume.keys import (
    ROW_KEY,
    UNREADABLE,
    Marks,
    RowKeys,
    as_words,
    digest,
    digests_of,
    id_digest,
    id_digests_of,
    is_flat,
    nan_marks,
    order_marks,
    places_of,
    reasoning_marks,
    spread,
    with_order_marks,
)
from pipeline.resume.named_files import NamedFiles
from pipeline.sources.source import Rows, Values
from pipeline.sources.values import RowValues, values_as_written
from pipeline.spec.section import as_list
from pipeline.storage.files import File
from pipeline.task import Ask

HAS_NAN = "NaN is now null in a prompt"
ALWAYS_REASONS = "the model always reasons, and their answers began where its reasoning would"


class KeyedRows(NamedTuple):
    rows: Rows
    values: list[Values | str]
    marks: dict[str, Marks]
    keys: RowKeys


@dataclass(frozen=True)
class RowReader:
    columns: list[str]  # that every question's answer depends on
    id_column: str | list[str] | None
    asks: tuple[Ask, ...]
    templated_columns: Sequence[str] = ()  # among `columns`
    chat_columns: Sequence[str] = ()  # among `columns`: messages and tools
    files: NamedFiles | None = None  # if rows may name images or recordings
    was_scored_without_gap: bool = False  # see `version_1.py`
    has_corrected_tokenizer: bool = False

    @property
    def id_columns(self) -> list[str]:
        return list(as_list(self.id_column or []))

    @property
    def all_columns(self) -> list[str]:
        return sorted({*self.columns, *self.id_columns, *(name for ask in self.asks for name in ask.columns)})

    def of_values(self) -> "RowReader":
        """One that gives the same values and no keys, and that can be pickled."""
        return RowReader(self.all_columns, self.id_column, ())

    def values(
        self, rows: Rows, read: Callable[[Rows, list[str]], list[Values | str]] = values_as_written
    ) -> list[Values | str]:
        """Each row's values, or why it has none."""
        values = read(rows, self.all_columns)
        for name in self.id_columns:
            values = [f"its id, '{name}', is null" if isinstance(v, dict) and v[name] is None else v for v in values]
        for offset, fault in rows.faults.items():
            values[offset] = fault
        return values

    def read(self, rows: Rows, beside: Sequence[File] = ()) -> KeyedRows:
        """For `beside`, see `MediaRoots.locate`."""
        values = self.values(rows)
        marks = self._marks(values, beside)
        return KeyedRows(rows, values, marks, self.keys(values, marks))

    def keys_by_columns(self, rows: Rows) -> RowKeys | None:
        """The keys that `read` gives, without Python for each row. None unless the values are text and whole numbers.

        Such rows have no marks of their own, so their keys differ from a blank row's only by their digests.
        """
        table, ids = self._flat_table(rows), self.id_columns
        if table is None or self.files or any(ask.task.reads_each_row for ask in self.asks):
            return None
        blank: list[Values | str] = [RowValues()]
        keys = np.tile(self.keys(blank, self._marks(blank, ())), (len(table), 1))  # [rows, keys of a row]
        contents, nothing = digests_of(table, self.columns), as_words([digest({}, [])])
        keys["content"] ^= (contents ^ nothing)[:, None]
        keys["identity"] = (id_digests_of(table[ids[0]]) if ids else contents)[:, None]
        for ask in (ask for ask in self.asks if ask.columns):
            keys["ask_content"][:, places_of(ask, keys[0])] ^= (digests_of(table, ask.columns) ^ nothing)[:, :1]
        return keys.reshape(-1)

    def _marks(self, rows: list[Values | str], beside: Sequence[File]) -> dict[str, Marks]:
        """What keeps a row from an answer that was given to another input, by the reason that a user is told."""
        is_asked_anew = [isinstance(row, dict) and self.asks[0].task.is_asked_anew(row) for row in rows]
        marks = {
            HAS_NAN: nan_marks(rows, self.columns),
            "their requests are now read more fully": np.array(is_asked_anew, np.uint64),
        }
        if not self.asks[0].name:  # a question has that mark in its own keys
            marks[ALWAYS_REASONS] = reasoning_marks(rows, self.asks[0])
        if self.files:
            marks["an image or recording has changed, or is now decoded better"] = self.files.changes(rows, beside)
        if self.was_scored_without_gap:
            reason = "their choices may have been scored without the space that the chat template writes first"
            marks[reason] = np.full(len(rows), 2, np.uint64)
        if self.has_corrected_tokenizer:
            marks["the tokenizer's splitting pattern is now corrected"] = np.full(len(rows), 8, np.uint64)
        return marks

    def keys(self, rows: list[Values | str], marks: dict[str, Marks]) -> RowKeys:
        """Without an id, `number_copies` completes them."""
        keys = np.zeros(len(rows), ROW_KEY)
        keys["content"] = keys["identity"] = as_words(self._contents(rows))
        if self.id_column:
            keys["identity"] = as_words(self._ids(rows))
        for mark in marks.values():  # not the identity: the row stays the same row, with the same noise
            keys["content"][:, 0] ^= mark
        keys["state"][[isinstance(row, str) for row in rows]] = UNREADABLE
        return self.with_order_marks(spread(keys, self.asks, rows), rows)

    def with_order_marks(self, keys: RowKeys, rows: list[Values | str]) -> RowKeys:
        """Doing it again takes them off."""
        return with_order_marks(keys, self.asks, rows, order_marks(rows, self.templated_columns, self.chat_columns))

    def identities(self, rows: Rows) -> npt.NDArray[np.uint64]:
        """[rows, 2], before the copies of a row are numbered."""
        ids = self.id_columns
        reader = replace(self, columns=[], asks=()) if ids else self
        if (table := reader._flat_table(rows)) is not None:
            return id_digests_of(table[ids[0]]) if ids else digests_of(table, self.columns)
        values = reader.values(rows)
        return as_words(self._ids(values) if ids else self._contents(values))

    def _flat_table(self, rows: Rows) -> pa.Table | None:
        """The rows, if their digests can be taken by columns."""
        table, ids = rows.written, self.id_columns
        if isinstance(table, list) or rows.faults or len(ids) > 1 or not is_flat(table, self.all_columns):
            return None
        return None if any(table[name].null_count for name in ids) else table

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

"""SQL sees one type for a column, where 1 may be 1.0 and an object has other rows' keys. A prompt must not.

So each value that differs from its form in the table is noted on disk under that form, and looked up in the result.
"""

import json
import logging
import sqlite3
import weakref

import pyarrow as pa
import xxhash

from pipeline.sources.source import Rows
from pipeline.sources.values import JSON, nested_types, values_as_written

log = logging.getLogger("shardgen")

JSON_KINDS = (
    *(pa.types.is_struct, pa.types.is_list, pa.types.is_large_list, pa.types.is_string, pa.types.is_large_string),
    *(pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null),
)


class Originals:
    def __init__(self, columns: list[pa.Field]) -> None:
        self._watched = [column.name for column in columns if _may_differ(column.type)]
        self.altered: set[str] = set()  # the columns that have such a value
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file
        self._database.execute("CREATE TABLE forms (name, in_table, digest, written, UNIQUE (name, in_table, digest))")
        weakref.finalize(self, self._database.close)

    def note(self, rows: Rows) -> None:
        written = rows.written
        for name in self._watched:
            if not isinstance(written, list) and (
                name not in written.column_names or written[name].type == rows.table[name].type
            ):
                continue
            forms = []
            for value, row in zip(rows.table[name].to_pylist(), values_as_written(rows, [name]), strict=True):
                if isinstance(row, str):
                    continue
                in_table, text = json.dumps(value), json.dumps(row[name], default=str)
                if text != in_table:
                    self.altered.add(name)
                if text != in_table or ".0" in text:  # a true 1.0, which another row may have as 1
                    forms.append((name, _digest(in_table), _digest(text), text))
            self._database.executemany("INSERT OR IGNORE INTO forms VALUES (?, ?, ?, ?)", forms)

    def warn_of_doubts(self, key: str) -> None:
        doubts = "SELECT min(written), max(written) FROM forms WHERE name = ? GROUP BY in_table HAVING count(*) > 1"
        for name in sorted(self.altered):
            if forms := self._database.execute(doubts, [name]).fetchone():
                log.warning(
                    "%s: '%s' has both %.60s and %.60s, which are one value in SQL; all get the form that comes first",
                    *(key, name, *forms),
                )

    def restored(self, column: pa.ChunkedArray, name: str) -> pa.Array:
        """The values in their original forms, as JSON text. `name` is the input's column that they come from."""
        first_form = "SELECT written FROM forms WHERE name = ? AND in_table = ? ORDER BY rowid LIMIT 1"
        texts = []
        for in_table in map(json.dumps, column.to_pylist()):
            found = self._database.execute(first_form, [name, _digest(in_table)]).fetchone()
            texts.append(found[0] if found else in_table)
        return pa.array(texts, JSON)


def _may_differ(kind: pa.DataType) -> bool:
    kinds = [kind]
    for outer in kinds:
        kinds += nested_types(outer)
    is_json = all(any(is_kind(kind) for is_kind in JSON_KINDS) for kind in kinds)
    return is_json and any(pa.types.is_struct(kind) or pa.types.is_floating(kind) for kind in kinds)


def _digest(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())

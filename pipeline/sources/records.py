"""A source made of parsed records, for the formats that state no schema.

The file is read twice: once for its schema and row count, so that a column which first appears
in the last line is not lost, and once for its rows.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.errors import JobError, first_line
from pipeline.sources.limits import check_schema
from pipeline.sources.source import BATCH_BYTES, BATCH_ROWS, Rows, Source
from pipeline.storage.files import File

CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError, RecursionError)


class Record(NamedTuple):
    place: str  # such as "line 7"
    values: dict[str, Any]
    fault: str | None = None
    size: int = 0  # in characters


def open_records(
    file: File,
    parse: Callable[[], Iterator[Record]],
    limit: int | None,
    schema: pa.Schema | None = None,
    read_sound: Callable[[pa.Schema], Iterator[Rows]] | None = None,
) -> Source:
    """`read_sound` is a faster way to read a file that proves to have no fault."""
    found, num_rows, is_sound = pa.schema([]), 0, limit is None
    for records in _batched(islice(parse(), limit or None)):
        num_rows += len(records)
        is_sound = is_sound and not any(record.fault for record in records)
        if schema is None:
            found = _widen(found, records, file)
            check_schema(found, file)
    final = found if schema is None else schema

    def read() -> Iterator[Rows]:
        for records in _batched(islice(parse(), limit)):
            faults = {row: f"{file}, {r.place}: {r.fault}" for row, r in enumerate(records) if r.fault}
            try:
                table = pa.Table.from_pylist([record.values for record in records], final)
            except CONVERSION_ERRORS as error:
                raise JobError(f"{file}, from {records[0].place} on: {first_line(error)}") from None
            yield Rows(table, faults)

    if num_rows and not final.names:
        first = next(parse())
        raise JobError(f"{file} has no readable row ({first.place}: {first.fault or 'no fields'}); check input.format")
    return Source(str(file), final, num_rows, partial(read_sound, final) if read_sound and is_sound else read)


def _batched(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        if (size := size + record.size) >= BATCH_BYTES or len(batch) == BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _widen(schema: pa.Schema, records: list[Record], file: File) -> pa.Schema:
    try:
        return _with_values(schema, [record.values for record in records])
    except CONVERSION_ERRORS:
        pass
    # Again, a value at a time, to name the one at fault.
    for record in records:
        for name, value in record.values.items():
            try:
                schema = _with_values(schema, [{name: value}])
            except CONVERSION_ERRORS as error:
                raise JobError(
                    f"{file}, {record.place}: the value of '{name}' does not fit the column "
                    f"({first_line(error)}). Give it one type in every row; text can hold anything."
                ) from None
    return schema


def _with_values(schema: pa.Schema, rows: list[dict[str, Any]]) -> pa.Schema:
    return pa.unify_schemas([schema, pa.schema(pa.array(rows).type)], promote_options="permissive")

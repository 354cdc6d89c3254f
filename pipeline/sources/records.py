"""A source made of parsed records, for the formats that state no schema.

The file is read twice: once for its schema and row count, so that a column which first appears
in the last line is not lost, and once for its rows.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from pipeline.errors import JobError, first_line
from pipeline.sources.inference import ValueType
from pipeline.sources.json_values import is_json, json_array
from pipeline.sources.limits import too_many_columns
from pipeline.sources.source import BATCH_BYTES, BATCH_ROWS, Rows, Source, Values, folded, renamed
from pipeline.storage.files import File


class Record(NamedTuple):
    place: str  # such as "line 7"
    values: Values
    fault: str | None = None
    size: int = 0  # in characters


Parse = Callable[[], Iterator[Record]]


def open_records(file: File, parse: Parse, limit: int | None, schema: pa.Schema | None = None) -> Source:
    """Without a `schema`, the values are JSON's."""

    def batches() -> Iterator[list[Record]]:
        return _batched(islice(parse(), limit or None))

    if schema is not None:
        return _source(file, parse, limit, schema, sum(map(len, batches())))
    row_type, key_sets = ValueType(), Counter[tuple[str, ...]]()
    for records in batches():
        rows = [record.values for record in records]
        row_type.add(rows)
        if row_type.has_too_many_keys:
            raise too_many_columns(file)
        if len(set(map(folded, row_type.fields))) < len(row_type.fields):
            key_sets.update(map(tuple, rows))
    if spellings := _commonest_spellings(row_type, key_sets):
        return open_records(file, lambda: (r._replace(values=renamed(r.values, spellings)) for r in parse()), limit)
    if row_type.num_values and not row_type.fields:
        first = next(parse())
        raise JobError(f"{file} has no readable row ({first.place}: {first.fault or 'no fields'}); check input.format")
    schema = pa.schema({name: column.arrow_type() for name, column in row_type.fields.items()})
    return _source(file, parse, limit, schema, row_type.num_values)


def _source(file: File, parse: Parse, limit: int | None, schema: pa.Schema, num_rows: int) -> Source:
    def read() -> Iterator[Rows]:
        for records in _batched(islice(parse(), limit)):
            faults = {row: f"{file}, {r.place}: {r.fault}" for row, r in enumerate(records) if r.fault}
            rows = [record.values for record in records]
            try:
                table = pa.Table.from_arrays([_array(rows, column) for column in schema], schema=schema)
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                raise JobError(f"{file}, from {records[0].place} on: {first_line(error)}") from None
            yield Rows(table, faults, rows)

    return Source(str(file), schema, num_rows, read)


def _array(rows: list[Values], column: pa.Field) -> pa.Array:
    name = column.name
    values = [row.get(name) for row in rows]
    return json_array(values) if is_json(column.type) else pa.array(values, column.type)


def _commonest_spellings(row_type: ValueType, key_sets: Iterable[tuple[str, ...]]) -> dict[str, str]:
    """`Body` in one row and `body` in another are one column, unless some row has both."""
    apart = {name for keys in key_sets for name, count in Counter(map(folded, keys)).items() if count > 1}
    commonest: dict[str, str] = {}
    for name in sorted(row_type.fields, key=lambda name: -row_type.fields[name].num_values):
        commonest.setdefault(folded(name), name)
    spellings = {name: commonest[folded(name)] for name in row_type.fields if folded(name) not in apart}
    return {name: spelling for name, spelling in spellings.items() if name != spelling}


def _batched(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        if (size := size + record.size) >= BATCH_BYTES or len(batch) == BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

"""A source made of parsed records, for the formats that state no schema.

The file is read twice: once for its schema and row count, so that a column which first appears
in the last line is not lost, and once for its rows.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from types import NoneType
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import JobError, first_line
from pipeline.sources.limits import MAX_FIELDS, MAX_SPARSE_FIELDS, too_many_columns
from pipeline.sources.source import BATCH_BYTES, BATCH_ROWS, Rows, Source, Values, folded, renamed
from pipeline.sources.values import JSON, is_json, json_array
from pipeline.storage.files import File

MAX_EXACT_IN_FLOAT = 2**53
MIN_FILLED_FRACTION = 0.1


class ValueType:
    """What has been seen at one place in the rows: in a column, a key of its objects, or the items of its lists."""

    def __init__(self) -> None:
        self.fields: dict[str, ValueType] = defaultdict(ValueType)
        self.num_values = 0
        self._items: ValueType | None = None
        self._classes: set[type] = set()
        self._smallest = self._largest = 0  # of the integers
        self._has_only_nan = True  # among the floats

    def add(self, values: list[Any]) -> None:
        """Takes many values at once, which keeps the loops in C."""
        classes = set(map(type, values))
        self._classes |= classes - {NoneType}
        self.num_values += len(values) - (values.count(None) if NoneType in classes else 0)

        def of_class(wanted: type) -> list[Any]:
            return values if len(classes) == 1 else [value for value in values if type(value) is wanted]

        if float in classes and self._has_only_nan:
            self._has_only_nan = all(map(math.isnan, of_class(float)))
        if int in classes:
            integers = of_class(int)
            self._smallest, self._largest = min(self._smallest, min(integers)), max(self._largest, max(integers))
        if list in classes:
            self._items = self._items or ValueType()
            self._items.add(list(chain.from_iterable(of_class(list))))
        if dict in classes and len(self.fields) <= MAX_FIELDS:
            by_key = defaultdict(list)
            for mapping in of_class(dict):
                for key, value in mapping.items():
                    by_key[key].append(value)
            for key, key_values in by_key.items():
                self.fields[key].add(key_values)

    def add_table(self, table: pa.Table) -> None:
        """Adds rows that have no nulls, lists or objects. A column's extremes stand for all its values."""
        self._classes.add(dict)
        self.num_values += len(table)
        for name, column in zip(table.column_names, table.columns, strict=True):
            extremes = (
                list(pc.min_max(column).as_py().values()) if pa.types.is_integer(column.type) else [column[0].as_py()]
            )
            self.fields[name].add(extremes)
            self.fields[name].num_values += len(table) - len(extremes)

    @property
    def has_too_many_keys(self) -> bool:
        """Arrow gives every row a slot for every key, so keys that few rows share cost rows times keys."""
        num_keys = len(self.fields)
        num_filled = sum(field.num_values for field in self.fields.values())
        is_sparse = num_filled < MIN_FILLED_FRACTION * num_keys * self.num_values
        return num_keys > (MAX_SPARSE_FIELDS if is_sparse else MAX_FIELDS)

    def arrow_type(self) -> pa.DataType:
        """JSON text, if some part of the values has no one Arrow type."""
        classes = self._classes
        if self._has_only_nan and not classes <= {int, float}:  # pandas writes NaN for a missing value of any type
            classes = classes - {float}
        if classes == {int, float}:
            return pa.float64() if max(self._largest, -self._smallest) <= MAX_EXACT_IN_FLOAT else JSON
        if classes == {int}:
            return pa.int64() if self._smallest >= -(2**63) and self._largest < 2**63 else JSON
        if classes == {list} and self._items:
            item_type = self._items.arrow_type()
            return JSON if is_json(item_type) else pa.list_(item_type)
        if classes == {dict} and not self.has_too_many_keys:
            types = {key: field.arrow_type() for key, field in self.fields.items()}
            return JSON if any(map(is_json, types.values())) else pa.struct(types)
        return _SCALARS.get(tuple(classes), JSON)


_SCALARS: dict[tuple[type, ...], pa.DataType] = {
    (): pa.null(),
    (bool,): pa.bool_(),
    (float,): pa.float64(),
    (str,): pa.string(),
}


class Record(NamedTuple):
    place: str  # such as "line 7"
    values: Values
    fault: str | None = None
    size: int = 0  # in characters


Parse = Callable[[], Iterator[Record | pa.Table]]  # a table stands for many records; it comes only without a limit


def open_records(file: File, parse: Parse, limit: int | None, schema: pa.Schema | None = None) -> Source:
    """Without a `schema`, one is inferred from the values, which must be those of JSON."""

    def batches() -> Iterator[list[Record] | pa.Table]:
        return _batched(islice(parse(), limit or None))

    if schema is not None:
        return _source(file, parse, limit, schema, sum(map(len, batches())))
    row_type, key_sets = ValueType(), Counter[tuple[str, ...]]()
    for records in batches():
        if isinstance(records, list):
            row_type.add(rows := [record.values for record in records])
        else:
            row_type.add_table(records)
            rows = [dict.fromkeys(records.column_names)]
        if row_type.has_too_many_keys:
            raise too_many_columns(file)
        if len(set(map(folded, row_type.fields))) < len(row_type.fields):
            key_sets.update(map(tuple, rows))
    if spellings := _commonest_spellings(row_type, key_sets):
        return open_records(file, partial(_respelt, parse, spellings), limit)
    if row_type.num_values and not row_type.fields:
        first = next(_each(parse()))
        raise JobError(f"{file} has no readable row ({first.place}: {first.fault or 'no fields'}); check input.format")
    schema = pa.schema({name: column.arrow_type() for name, column in row_type.fields.items()})
    return _source(file, parse, limit, schema, row_type.num_values)


def _source(file: File, parse: Parse, limit: int | None, schema: pa.Schema, num_rows: int) -> Source:
    def read() -> Iterator[Rows]:
        for records in _batched(islice(parse(), limit)):
            if not isinstance(records, list) and records.schema == schema:
                yield Rows(records)
                continue
            records = records if isinstance(records, list) else list(_each([records]))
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
    if is_json(column.type):
        return json_array(values)
    try:
        return pa.array(values, column.type)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # NaN where the type has no floats
        return pa.array(values, column.type, from_pandas=True)


def _commonest_spellings(row_type: ValueType, key_sets: Iterable[tuple[str, ...]]) -> dict[str, str]:
    """`Body` in one row and `body` in another are one column, unless some row has both."""
    apart = {name for keys in key_sets for name, count in Counter(map(folded, keys)).items() if count > 1}
    commonest: dict[str, str] = {}
    for name in sorted(row_type.fields, key=lambda name: -row_type.fields[name].num_values):
        commonest.setdefault(folded(name), name)
    spellings = {name: commonest[folded(name)] for name in row_type.fields if folded(name) not in apart}
    return {name: spelling for name, spelling in spellings.items() if name != spelling}


def _respelt(parse: Parse, spellings: dict[str, str]) -> Iterator[Record]:
    return (record._replace(values=renamed(record.values, spellings)) for record in _each(parse()))


def _each(items: Iterable[Record | pa.Table]) -> Iterator[Record]:
    for item in items:
        if isinstance(item, Record):
            yield item
        else:
            yield from (Record("a row", values) for values in item.to_pylist())


def _batched(items: Iterable[Record | pa.Table]) -> Iterator[list[Record] | pa.Table]:
    """Batches end at the same rows whichever parser read them, because a part's checksum depends on its chunks."""
    batch: list[Record | pa.Table] = []
    room, size = BATCH_ROWS, 0
    for item in items:
        if isinstance(item, Record):
            room, size = room - 1, size + item.size
        else:
            while len(item) > room:
                yield _joined([*batch, item[:room]])
                item = item[room:]
                batch, room, size = [], BATCH_ROWS, 0
            room, size = room - len(item), size + item.nbytes
        batch.append(item)
        if not room or size >= BATCH_BYTES:
            yield _joined(batch)
            batch, room, size = [], BATCH_ROWS, 0
    if batch:
        yield _joined(batch)


def _joined(batch: list[Record | pa.Table]) -> list[Record] | pa.Table:
    tables = [item for item in batch if not isinstance(item, Record)]
    if len(tables) == len(batch) and all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables).combine_chunks()
    return list(_each(batch))

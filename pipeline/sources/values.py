"""A row's values as its source has them, and columns of JSON text, which hold what has no one Arrow type."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from pipeline.errors import first_line
from pipeline.sources.source import Rows, Values

JSON = pa.json_()


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)


def nested_types(kind: pa.DataType) -> list[pa.DataType]:
    return [kind.field(index).type for index in range(kind.num_fields)]


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(with_leaves(field.type, change)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(with_leaves(kind.key_type, change), with_leaves(kind.item_type, change))
    if kind.num_fields == 1 and hasattr(kind, "value_field"):
        item = with_leaves(kind.value_type, change)
        return kind if item == kind.value_type else pa.list_(item)
    return change(kind)


def holds_json(kind: pa.DataType) -> bool:
    return is_json(kind) or any(map(holds_json, nested_types(kind)))


def json_array(values: Iterable[Any]) -> pa.Array:
    """What JSON has no type for, such as a date, becomes a string."""
    return pa.array([None if value is None else _ENCODER.encode(value) for value in values], JSON)


def python_values(column: pa.ChunkedArray) -> list[Any]:
    """As `to_pylist`, with JSON text parsed at any depth."""
    values: list[Any] = column.to_pylist()
    kind = column.type
    return [_parsed(value, kind) for value in values] if holds_json(kind) else values


def without_nulls(value: Any) -> Any:
    """Arrow pads a struct with the keys of other rows, which must not change this row. Stored keys depend on this."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _parsed(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if is_json(kind):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):  # Arrow does not check the text
            return value
    if isinstance(value, dict):
        return {name: _parsed(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and not pa.types.is_map(kind):
        return [_parsed(item, kind.value_type) for item in value]
    return value


def _as_json_type(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's, from a frame


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_as_json_type)


class Unreadable(str):
    """A cell without a value. It fails its row only if the job reads its column."""

    fault: str


def fault_in(values: Iterable[Any]) -> str | None:
    for value in values:
        if type(value) is Unreadable:
            return value.fault
    return None


class RowValues(dict[str, Any]):
    """A column that only other rows have reads as null, but is not one of this row's."""

    def __missing__(self, name: str) -> None:
        return None

    def __or__(self, other: Any) -> Any:
        return RowValues({**self, **other})


def values_as_written(rows: Rows, names: list[str]) -> list[Values | str]:
    """Each row's values, or why it has none."""
    written = rows.written
    if isinstance(written, list):
        chosen = (RowValues({name: row[name] for name in names if name in row}) for row in written)
        return [fault_in(row.values()) or row for row in chosen]
    present = set(written.column_names)
    return _python_rows(written.select([name for name in names if name in present]), parse_json=True)


def values_in_table(rows: Rows, names: list[str]) -> list[Values | str]:
    """As the output has them: 1 is 1.0 in a column that also has fractions."""
    if not isinstance(rows.written, list):
        names = [name for name in names if name in rows.written.column_names]
    return _python_rows(rows.table.select(names), parse_json=False)


def _python_rows(table: pa.Table, parse_json: bool) -> list[Values | str]:
    """Python cannot hold every Arrow value: a date in the year 50,000, or bad UTF-8."""
    if not (names := table.column_names):
        return [RowValues() for _ in range(table.num_rows)]
    try:
        columns = [python_values(column) if parse_json else column.to_pylist() for column in table.columns]
    except (ValueError, OverflowError) as error:
        if table.num_rows == 1:
            return [f"a value cannot be read: {first_line(error)}"]
        half = table.num_rows // 2
        return _python_rows(table.slice(0, half), parse_json) + _python_rows(table.slice(half), parse_json)
    return [RowValues(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]

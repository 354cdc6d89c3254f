"""Columns of JSON text, which hold what has no one Arrow type, and the Python values behind any column."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

JSON = pa.json_()


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType)


def nested_types(kind: pa.DataType) -> list[pa.DataType]:
    return [kind.field(index).type for index in range(kind.num_fields)]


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

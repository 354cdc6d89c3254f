"""Arrow has types that DuckDB lacks, or tells apart what DuckDB does not. This takes them there and back."""

import uuid
from typing import Any

import pyarrow as pa

from pipeline.sources.values import JSON, with_leaves


def for_duckdb(kind: pa.DataType) -> pa.DataType:
    """A type in which DuckDB holds the same values exactly."""

    def leaf(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_duration(kind):  # an INTERVAL has no nanoseconds, and parquet has no intervals
            return pa.int64()
        if pa.types.is_float16(kind):
            return pa.float32()
        return pa.string() if pa.types.is_decimal256(kind) else kind

    return with_leaves(kind, leaf)


def passed_on_type(original: pa.DataType) -> pa.DataType:
    """Categories come back as their values: DuckDB does not say in which order they stood."""
    return with_leaves(original, lambda kind: kind.value_type if pa.types.is_dictionary(kind) else kind)


def computed_type(kind: pa.DataType, sql_type: Any) -> pa.DataType:
    """`kind` is how DuckDB exports `sql_type`. It gives JSON as plain text, and a sum of integers as a decimal."""
    if str(sql_type) == "JSON":
        return JSON
    if str(sql_type) == "HUGEINT":
        return pa.int64()
    if sql_type.id == "list":
        return pa.list_(computed_type(kind.value_type, sql_type.child))
    if sql_type.id == "struct":
        pairs = zip(kind, sql_type.children, strict=True)
        return pa.struct([field.with_type(computed_type(field.type, child)) for field, (_, child) in pairs])
    return kind


def cast_exactly(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Raises `ArrowException` rather than change a value."""
    if kind == pa.uuid() and column.type == pa.string():
        return pa.array([text and uuid.UUID(text).bytes for text in column.to_pylist()], kind)
    return column.view(_named_like(column.type, kind)).cast(kind)


def _named_like(kind: pa.DataType, model: pa.DataType) -> pa.DataType:
    """DuckDB renames a field whose name is empty, and Arrow would cast it to null."""
    if pa.types.is_struct(kind) and pa.types.is_struct(model):
        pairs = zip(kind, model, strict=True)
        return pa.struct([(named.name, _named_like(field.type, named.type)) for field, named in pairs])
    if pa.types.is_list(kind) and hasattr(model, "value_field"):
        return pa.list_(_named_like(kind.value_type, model.value_type))
    return kind

"""One schema for all of a job's sources, which loses no column and changes no value."""

import logging
from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import JobError, first_line
from pipeline.sources.features import Features, features_metadata, features_of, label_names, labelled_values
from pipeline.sources.limits import MAX_DEPTH, MAX_FIELDS, too_many_columns
from pipeline.sources.source import Rows, Source, folded, renamed
from pipeline.sources.values import JSON, is_json, json_array, nested_types, python_values, with_leaves

log = logging.getLogger("shardgen")


class _Column(NamedTuple):
    source: Source
    field: pa.Field


def unified_schema(sources: list[Source]) -> pa.Schema:
    columns: dict[str, list[_Column]] = defaultdict(list)
    for source in sources:
        names = source.schema.names
        if len(set(names)) < len(names):
            raise JobError(f"{source.name} has two columns named '{max(names, key=names.count)}'; rename one")
        for name, field in zip(_spellings(names, list(columns)), source.schema, strict=True):
            columns[name].append(_Column(source, field))
        if len(columns) > MAX_FIELDS:
            raise too_many_columns(source.name)
    fields, features = [], Features()
    for name, versions in columns.items():
        kind, feature = _unified(name, versions)
        fields.append(versions[0].field.with_name(name).with_type(kind).with_nullable(True))
        if feature:
            features[name] = feature
        elif is_json(kind):
            log.warning("the column '%s' is kept as JSON text, since its values have no one type in parquet", name)
    return pa.schema(fields, features_metadata(features) or None)


def conform(rows: Rows, schema: pa.Schema, name: str) -> Rows:
    table, written = rows.table, rows.written
    spellings = dict(zip(table.column_names, _spellings(table.column_names, schema.names), strict=True))
    if not isinstance(written, list):
        written = written.rename_columns([spellings[column] for column in written.column_names])
    elif any(column != spelling for column, spelling in spellings.items()):
        written = [renamed(row, spellings) for row in written]
    present = {spelling: column for column, spelling in spellings.items()}
    arrays = []
    try:
        for field in schema:
            if field.name not in present:
                arrays.append(pa.nulls(len(table), field.type))
            elif is_json(field.type) and isinstance(written, list) and not is_json(table[present[field.name]].type):
                arrays.append(json_array(row.get(field.name) for row in written))
            else:
                arrays.append(_cast(table, present[field.name], field.type))
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise JobError(f"{name}: '{field.name}' does not fit the input's other files: {first_line(error)}") from None
    return Rows(pa.Table.from_arrays(arrays, schema=schema), rows.faults, written)


def _cast(table: pa.Table, name: str, kind: pa.DataType) -> pa.ChunkedArray:
    column = table[name]
    if column.type == kind:
        return column
    if is_json(kind):
        return json_array(python_values(column))
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), kind)
    if kind == pa.string() and (names := label_names(table.schema, name)):
        return pa.array([getattr(label, "name", None) for label in labelled_values(table, name, names)], kind)
    return column.cast(kind)


def _unified(name: str, versions: list[_Column]) -> tuple[pa.DataType, object]:
    """The column's type, and its `datasets` feature if it has one."""
    types = list(dict.fromkeys(field.type for _, field in versions))
    kind = _common_type(types) or _common_type([with_leaves(kind, _plain_layout) for kind in types])
    if kind is None or not _fits_parquet(kind) or not all(_survives(version, kind) for version in versions):
        return JSON, None
    features = [features_of(source.schema).get(field.name) for source, field in versions if field.type == kind]
    features = [feature for feature in features if feature]
    if all(feature == features[0] for feature in features):
        return kind, next(iter(features), None)
    if pa.types.is_integer(kind) and len(features) == len(versions):
        log.warning("the files number the labels of '%s' differently, so the output has the labels' names", name)
        return pa.string(), None
    log.warning("the files give '%s' different features of `datasets`, so the output gives it none", name)
    return kind, None


def _common_type(types: list[pa.DataType]) -> pa.DataType | None:
    try:
        schemas = [pa.schema({"": kind}) for kind in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def _plain_layout(kind: pa.DataType) -> pa.DataType:
    """Views and categories hold the same values as plain arrays, but Arrow does not unify them."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def _fits_parquet(kind: pa.DataType) -> bool:
    level, num_fields = [kind], 0
    for _ in range(MAX_DEPTH):
        level = [nested for outer in level for nested in nested_types(outer)]
        num_fields += len(level)
    if level or num_fields > MAX_FIELDS:
        return False
    try:
        pq.write_table(pa.table({"": pa.nulls(1, kind)})[:0], pa.BufferOutputStream())
    except pa.ArrowException:
        return False
    return True


def _survives(version: _Column, kind: pa.DataType) -> bool:
    """Arrow refuses a cast that would change a value, and only the values tell whether it would."""
    source, field = version
    if not _may_lose(field.type, kind):
        return True
    try:
        for rows in source.read():
            rows.table[field.name].cast(kind)
    except pa.ArrowException:
        return False
    return True


def _may_lose(before: pa.DataType, after: pa.DataType) -> bool:
    if before == after:
        return False
    if pa.types.is_struct(before):
        return any(_may_lose(field.type, after.field(field.name).type) for field in before)
    if before.num_fields:
        return any(map(_may_lose, nested_types(before), nested_types(after)))
    return before in (pa.int64(), pa.uint64()) or bool(pa.types.is_timestamp(before))


def _spellings(names: list[str], known: list[str]) -> list[str]:
    """`Body` in one file and `body ` in another are one column, under its first spelling."""
    exact = set(known)
    unused = {folded(name): name for name in exact.difference(names)}
    return [name if name in exact else unused.pop(folded(name), name) for name in names]

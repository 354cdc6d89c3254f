"""All of a job's sources, under one schema that loses no column."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa

from pipeline.errors import JobError, first_line
from pipeline.sources.openai_batch import is_openai_batch
from pipeline.sources.source import Rows, Source
from pipeline.storage.files import File


@dataclass(frozen=True)
class Input:
    sources: list[Source]
    schema: pa.Schema
    limit: int | None
    files: list[File] = field(default_factory=list)  # also those beyond the limit

    @classmethod
    def of(cls, sources: list[Source], limit: int | None, files: list[File] | None = None) -> "Input":
        schema = pa.schema([])
        for source in sources:
            schema = _widen(schema, source.schema, source.name, "the files before it")
        if len({is_openai_batch(source.schema) for source in sources if source.num_rows}) > 1:
            raise JobError("input.path mixes OpenAI batch files with other files; list one kind")
        return cls(sources, schema, limit, files or [])

    @property
    def num_rows(self) -> int | None:
        counts = [source.num_rows for source in self.sources if source.num_rows is not None]
        return sum(counts) if len(counts) == len(self.sources) else None

    @property
    def is_openai_batch(self) -> bool:
        return is_openai_batch(self.schema)

    def with_columns(self, earlier: pa.Schema, replace_current: bool = False) -> "Input":
        schema = earlier if replace_current else _widen(earlier, self.schema, "the input", "the rows in the output")
        return replace(self, schema=schema)

    def read(self, source: Source) -> Iterator[Rows]:
        for rows in source.read():
            yield Rows(conform(rows.table, self.schema, source.name), rows.faults)


def first_rows(source: Source, limit: int | None) -> Source:
    if limit is None or (source.num_rows is not None and source.num_rows < limit):
        return source

    def read() -> Iterator[Rows]:
        left = limit
        for rows in source.read() if limit else ():
            yield rows.slice(0, min(left, len(rows)))
            if (left := left - len(rows)) <= 0:
                return

    return Source(source.name, source.schema, limit if source.num_rows is not None or not limit else None, read)


def conform(table: pa.Table, schema: pa.Schema, name: str) -> pa.Table:
    columns = dict(zip(_spellings(table.schema.names, schema.names), table.columns, strict=True))
    try:
        return pa.Table.from_arrays(
            [
                _cast(columns[column.name], column.type)
                if column.name in columns
                else pa.nulls(len(table), column.type)
                for column in schema
            ],
            schema=schema,
        )
    except pa.ArrowException as error:
        raise JobError(f"{name} does not fit the input's other files: {first_line(error)}") from None


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    return column if column.type == kind else column.cast(kind)


def _widen(schema: pa.Schema, other: pa.Schema, name: str, others: str) -> pa.Schema:
    if len(set(other.names)) < len(other.names):
        repeated = next(column for column in other.names if other.names.count(column) > 1)
        raise JobError(f"{name} has two columns named '{repeated}'; rename one")
    spellings = _spellings(other.names, schema.names)
    respelled = pa.schema(
        [column.with_name(new).with_nullable(True) for column, new in zip(other, spellings, strict=True)]
    )
    try:
        widened = pa.unify_schemas([schema, respelled], promote_options="permissive")
    except pa.ArrowException as error:
        raise JobError(f"{name} disagrees with {others}: {first_line(error)}. Give the column one type.") from None
    return widened.with_metadata(other.metadata) if is_openai_batch(other) else widened


def _spellings(names: list[str], known: list[str]) -> list[str]:
    """`Body` in one file and `body ` in another are one column, under its first spelling."""
    exact = set(known)
    unused = {name.strip().casefold(): name for name in exact.difference(names)}
    return [name if name in exact else unused.pop(name.strip().casefold(), name) for name in names]

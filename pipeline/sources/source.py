"""What the driver reads from, whatever the format."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from pipeline.errors import JobError, first_line

BATCH_ROWS = 1024


@dataclass(frozen=True)
class Rows:
    table: pa.Table
    faults: dict[int, str] = field(default_factory=dict)  # by row: why it could not be read

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def slice(self, start: int, end: int) -> "Rows":
        faults = {row - start: fault for row, fault in self.faults.items() if start <= row < end}
        return Rows(self.table.slice(start, end - start), faults)


@dataclass(frozen=True)
class Source:
    name: str
    schema: pa.Schema
    num_rows: int | None  # None where only reading everything would tell
    read: Callable[[], Iterator[Rows]]


def combine(sources: list[Source], limit: int | None) -> Source:
    """One source with every column of all, cut off after `limit` rows."""
    schema = pa.schema([])
    for source in sources:
        schema = _widen(schema, source)
    counts = [source.num_rows for source in sources if source.num_rows is not None]
    total = sum(counts) if len(counts) == len(sources) else None
    if limit is not None and total is not None:
        total = min(total, limit)

    def read() -> Iterator[Rows]:
        batches = (_conform(rows, schema, source) for source in sources for rows in source.read())
        return batches if limit is None else _first(batches, limit)

    return Source(", ".join(source.name for source in sources), schema, total, read)


def _widen(schema: pa.Schema, source: Source) -> pa.Schema:
    names = source.schema.names
    if repeated := [name for name in names if names.count(name) > 1]:
        raise JobError(f"{source.name} has two columns named '{repeated[0]}'; rename one")
    own = pa.schema([column.with_nullable(True) for column in source.schema])
    try:
        return pa.unify_schemas([schema, own], promote_options="permissive")
    except pa.ArrowException as error:
        raise JobError(
            f"{source.name} disagrees with the files before it: {first_line(error)}. Give the column one type."
        ) from None


def _conform(rows: Rows, schema: pa.Schema, source: Source) -> Rows:
    table = rows.table
    try:
        columns = [
            table[column.name].cast(column.type)
            if column.name in table.column_names
            else pa.nulls(len(rows), column.type)
            for column in schema
        ]
    except pa.ArrowException as error:
        raise JobError(f"{source.name} does not fit the input's other files: {first_line(error)}") from None
    return Rows(pa.Table.from_arrays(columns, schema=schema), rows.faults)


def _first(batches: Iterable[Rows], limit: int) -> Iterator[Rows]:
    for rows in batches if limit else ():
        yield rows.slice(0, limit)
        limit -= len(rows)
        if limit <= 0:
            return

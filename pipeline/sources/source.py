"""What the driver reads from, whatever the format."""

import base64
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

BATCH_ROWS = 1024
BATCH_BYTES = 32 << 20  # far below the 2 GiB that one Arrow array of text can hold

Values = dict[str, Any]  # of one row, by column


@dataclass(frozen=True)
class Rows:
    table: pa.Table
    faults: dict[int, str] = field(default_factory=dict)  # by row: why it could not be read
    as_written: "list[Values] | pa.Table | None" = None  # the same rows before they were given common types

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def written(self) -> "list[Values] | pa.Table":
        return self.table if self.as_written is None else self.as_written

    def slice(self, start: int, end: int) -> "Rows":
        faults = {row - start: fault for row, fault in self.faults.items() if start <= row < end}
        return Rows(self.table.slice(start, end - start), faults, self.written[start:end])

    def batches(self) -> Iterator["Rows"]:
        """For work that copies its rows, since a table in memory comes in one piece."""
        return (self.slice(start, min(start + BATCH_ROWS, len(self))) for start in range(0, len(self), BATCH_ROWS))

    def take(self, indices: npt.NDArray[np.intp]) -> "Rows":
        rows, written = indices.tolist(), self.as_written
        faults = {position: self.faults[row] for position, row in enumerate(rows) if row in self.faults}
        if isinstance(written, list):
            written = [written[row] for row in rows]
        elif written is not None:
            written = take_rows(written, indices)
        return Rows(take_rows(self.table, indices), faults, written)


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    schema: pa.Schema
    num_rows: int | None  # None where only reading everything would tell
    read: Callable[[], Iterator[Rows]]
    stamp: str | None = None  # equal only if the rows are; None where only reading them would tell


def regroup(batches: Iterable[Rows], sizes: Iterable[int], max_bytes: int = 1 << 62) -> Iterator[Rows]:
    """Groups of the given numbers of rows, or fewer where they would exceed `max_bytes`."""
    remaining, rest = iter(batches), None
    for size in sizes:
        group: list[Rows] = []
        num_rows = num_bytes = 0
        while num_rows < size and (batch := rest or next(filter(None, remaining), None)):
            count = _num_rows_within(batch.table[: size - num_rows], max_bytes - num_bytes)
            if not count and group:
                rest = batch
                break
            count = max(count, 1)
            head, rest = batch.slice(0, count), batch.slice(count, len(batch))
            group.append(head)
            num_rows, num_bytes = num_rows + count, num_bytes + head.table.nbytes
        if not group:
            return
        yield _joined(group)


def _num_rows_within(table: pa.Table, max_bytes: int) -> int:
    """All that fit, so that reading a group again by its length gives the same chunks, and the same checksum."""
    if table.nbytes <= max_bytes:
        return len(table)
    return bisect_right(range(1, len(table)), max_bytes, key=lambda count: table[:count].nbytes)


def _joined(group: list[Rows]) -> Rows:
    faults: dict[int, str] = {}
    start = 0
    for rows in group:
        faults |= {start + row: fault for row, fault in rows.faults.items()}
        start += len(rows)
    parts = [rows.written for rows in group]
    if any(isinstance(part, list) for part in parts):
        written = list(chain.from_iterable(part if isinstance(part, list) else part.to_pylist() for part in parts))
    else:
        written = pa.concat_tables(parts)
    return Rows(pa.concat_tables([rows.table for rows in group]), faults, written)


def spool(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, limit: int | None = None
) -> tuple[int, Callable[[], Iterator[pa.RecordBatch]]]:
    """Keeps a stream in a temporary file without a name. Returns its number of rows, and what reads it again."""
    file, num_rows = TemporaryFile(), 0  # noqa: SIM115
    with pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        for batch in batches:
            writer.write(batch)
            num_rows += len(batch)
            if limit is not None and num_rows >= limit:
                break
    reader = pa.ipc.open_file(file)
    return num_rows, lambda: map(reader.get_batch, range(reader.num_record_batches))


def folded(name: str) -> str:
    """Equal for the spellings of one column."""
    return name.strip().casefold()


def renamed(row: Values, spellings: dict[str, str]) -> Values:
    return {spellings.get(name, name): value for name, value in row.items()}


def take_rows(table: pa.Table, indices: npt.NDArray[np.intp]) -> pa.Table:
    """Arrow's own `take` lacks some types, such as the string views of Polars, and fails on a column of over 2 GiB."""
    try:
        first, last = (int(indices.min()), int(indices.max())) if len(indices) else (0, -1)
        return table[first : last + 1].take(indices - first)  # it copies all that it is given into one chunk first
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowCapacityError):
        return pa.concat_tables([table.slice(0, 0), *(table.slice(index, 1) for index in indices.tolist())])


def schema_to_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))

"""What the driver reads from, whatever the format."""

import base64
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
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

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def slice(self, start: int, end: int) -> "Rows":
        faults = {row - start: fault for row, fault in self.faults.items() if start <= row < end}
        return Rows(self.table.slice(start, end - start), faults)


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
        tables: list[pa.Table] = []
        faults: dict[int, str] = {}
        num_rows = num_bytes = 0
        while num_rows < size and (batch := rest or next(filter(None, remaining), None)):
            count = min(size - num_rows, len(batch))
            while count > 1 and num_bytes + batch.table.slice(0, count).nbytes > max_bytes:
                count //= 2
            head, rest = batch.slice(0, count), batch.slice(count, len(batch))
            if tables and num_bytes + head.table.nbytes > max_bytes:
                rest = batch
                break
            tables.append(head.table)
            faults |= {num_rows + row: fault for row, fault in head.faults.items()}
            num_rows, num_bytes = num_rows + count, num_bytes + head.table.nbytes
        if not tables:
            return
        yield Rows(pa.concat_tables(tables), faults)


def take_rows(table: pa.Table, indices: npt.NDArray[np.intp]) -> pa.Table:
    """For the input's columns: Arrow's own `take` lacks some types, such as the string views of Polars."""
    try:
        return table.take(indices)
    except pa.ArrowNotImplementedError:
        return pa.concat_tables([table.slice(0, 0), *(table.slice(index, 1) for index in indices.tolist())])


def schema_to_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))

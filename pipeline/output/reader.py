"""Reads an output by its manifest."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import RunError, first_line
from pipeline.output import names
from pipeline.output.manifest import Manifest, PartEntry
from pipeline.storage.store import Store, damaged


@dataclass(frozen=True)
class FinishedOutput:
    """The parts that hold the current input's rows, for what a task makes of them."""

    store: Store
    parts: list[PartEntry]
    new_rows: list[npt.NDArray[np.bool_]]  # for each part: which of its rows this run computed
    files: dict[str, Iterator[bytes]] = field(default_factory=dict)  # the task adds those to write

    def read(self, columns: list[str]) -> Iterator[pa.Table]:
        return read_parts(self.store, columns, self.parts)


def read_parts(
    store: Store, columns: list[str] | None = None, parts: list[PartEntry] | None = None
) -> Iterator[pa.Table]:
    """In input order. Hidden columns are read only by name."""
    for part in Manifest.read(store).parts if parts is None else parts:
        yield read_part(store, part.name) if columns is None else read_with_hidden(store, part.name, part, columns)


def read_with_hidden(store: Store, name: str, part: PartEntry, columns: list[str] | None = None) -> pa.Table:
    """`name` is where the part lies now. The table has the order of `columns`, without any that the part lacks."""
    hidden, wanted = part.hidden.names if part.hidden else [], set(columns or ())
    hidden = [column for column in hidden if columns is None or column in wanted]
    if not hidden:
        return read_part(store, name, columns)
    table = read_part(store, names.hidden_of(part.name), hidden)
    wanted.difference_update(hidden)
    shown = columns and [column for column in columns if column in wanted]
    if shown == []:
        return table
    visible = read_part(store, name, shown)
    schema = pa.schema([*table.schema, *visible.schema], table.schema.metadata)
    whole = pa.Table.from_arrays([*table.columns, *visible.columns], schema=schema)
    present = set(whole.column_names)
    return whole if columns is None else whole.select([name for name in dict.fromkeys(columns) if name in present])


def read_part(store: Store, name: str, columns: list[str] | None = None) -> pa.Table:
    try:
        with store.file(name).open_bytes() as file:
            parquet = pq.ParquetFile(file)
            if parquet.num_row_groups < 2:
                return parquet.read(columns)
            # Arrow cannot read a nested column of over 2 GiB at once.
            return pa.concat_tables(parquet.read_row_group(group, columns) for group in range(parquet.num_row_groups))
    except PermissionError as error:
        raise RunError(f"cannot read {store}/{name}: {first_line(error)}; check its permissions") from None
    except (OSError, pa.ArrowException) as error:
        raise damaged(store, name, error, "delete it and run the job again") from None

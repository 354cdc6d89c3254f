"""Turns a list or a Ray data set into a frame or a table, which a run can read again and again in one order."""

import mmap
import sys
from collections.abc import Mapping, Sequence
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError, RunError, first_line
from pipeline.output.manifest import Manifest
from pipeline.process import overriding
from pipeline.resume.keys import identities, number_copies, row_starts
from pipeline.resume.row_reader import RowReader
from pipeline.resume.stored import Stored
from pipeline.run.session import make_room_for_tasks
from pipeline.sources.tables import open_frame
from pipeline.storage.store import Store


def as_table_or_frame(data: Any) -> Any:
    """Anything else is left as it is."""
    if isinstance(data, list | tuple):
        return _frame_of(data)
    ray_data = sys.modules.get("ray.data")  # whoever made such a data set has imported it
    if ray_data and isinstance(data, ray_data.Dataset):
        if not isinstance(data, ray_data.dataset.MaterializedDataset):
            make_room_for_tasks()
        return _table_of(data)
    return data


def positions_in_frame(frame: Any, reader: RowReader, store: Store) -> list[int | None]:
    """Of each output row, found by its identity: a row that an earlier run left in the folder has no stored index."""
    (rows,) = open_frame(frame).read()
    keys = reader.keys(reader.values(rows), {})
    if not reader.id_column:
        number_copies(keys)
    positions = {identity: row for row, identity in enumerate(identities(keys)[row_starts(keys)].tolist())}
    manifest = Manifest.read(store)
    stored = {file.name: file.keys for file in Stored.read(store, manifest, manifest.results_id).answer_files}
    found: list[int | None] = []
    for part in manifest.parts:
        keys = stored[part.name]
        if part.rows < len(keys):  # all questions share one output row
            keys = keys[row_starts(keys)]
        found += map(positions.get, identities(keys).tolist())
    return found


def _frame_of(items: Sequence[Any]) -> Any:
    import pandas as pd

    given = [item for item in items if item is not None]
    if not any(isinstance(item, Mapping) for item in given):
        name = "messages" if given and all(map(_is_conversation, given)) else "prompt"
        return pd.DataFrame({name: pd.Series(items, dtype=object)})
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise JobError(f"data[{index}] is a {type(item).__name__} among dicts; give only rows, or only prompts")
    # As objects, so that a gap does not turn a column of integers into floats.
    return pd.DataFrame(list(map(dict, items)), dtype=object)


def _is_conversation(item: Any) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(message, Mapping) for message in item)


def _table_of(dataset: Any) -> pa.Table:
    """Runs the data set's plan once, before actors take the CPUs. The rows lie in a temporary file, not in memory."""
    with TemporaryFile() as file:
        num_blocks = 0
        try:
            with overriding(dataset.context.execution_options, "preserve_order", True):
                for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                    with pa.ipc.new_stream(file, block.schema) as stream:
                        stream.write_table(block)
                    num_blocks += 1
        except OSError as error:
            raise RunError(f"cannot copy the Ray data set to a temporary file: {first_line(error)}") from error
        if not num_blocks:
            return pa.table({})
        file.flush()
        content = pa.BufferReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    blocks = [pa.ipc.open_stream(content).read_all() for _ in range(num_blocks)]
    try:
        return pa.concat_tables(blocks, promote_options="permissive").replace_schema_metadata()
    except pa.ArrowException as error:
        raise JobError(f"the Ray data set's blocks differ in their types: {first_line(error)}; cast them") from None

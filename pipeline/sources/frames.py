"""A pandas frame as a source, with its index, and with columns of objects that Arrow would change or refuse."""

import json
import sys
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError
from pipeline.sources.json_values import json_array
from pipeline.sources.source import Rows, Source

METADATA_KEY = b"pandas"
UNNAMED_INDEX = "__index_level_"


def is_frame(data: Any) -> bool:
    pandas = sys.modules.get("pandas")  # whoever made a frame has imported it; others need not wait for that
    return pandas is not None and isinstance(data, pandas.DataFrame)


def open_frame(frame: Any, keeps_index: bool = False) -> Source:
    """The default index is left out, unless the job picks rows and so `keeps_index`."""
    import pandas as pd

    has_index = keeps_index or any(frame.index.names) or not frame.index.equals(pd.RangeIndex(len(frame)))
    mixed: dict[int, pa.Array] = {}
    exact: dict[int, pa.Array] = {}
    frame = frame.copy(deep=False)
    for position in [position for position, kind in enumerate(frame.dtypes) if kind == "object"]:
        column = frame.iloc[:, position]
        values = column.where(column.notna(), None).tolist()
        try:
            kind = pa.array(values).type
        except (pa.ArrowException, OverflowError):
            mixed[position] = json_array(values)
            frame.isetitem(position, pd.Series(None, frame.index, object))
        else:
            if (kind.num_fields or pa.types.is_floating(kind)) and _is_json(values):
                exact[position] = json_array(values)
    try:
        table = _with_arrays(pa.Table.from_pandas(frame, preserve_index=has_index), mixed)
    except (pa.ArrowException, ValueError) as error:
        raise JobError(f"the frame cannot be turned into Arrow: {'; '.join(map(str, error.args))}") from None
    # A template that takes the whole row must not see where the row stood.
    unnamed = [name for name in table.column_names[frame.shape[1] :] if name.startswith(UNNAMED_INDEX)]
    rows = Rows(table, {}, _with_arrays(table, exact).drop_columns(unnamed))
    return Source("the frame", table.schema, table.num_rows, lambda: iter([rows]))


def index_metadata(schema: pa.Schema) -> dict[bytes, bytes]:
    """What lets `to_pandas` turn a frame's index columns back into its index."""
    index_columns = (schema.pandas_metadata or {}).get("index_columns")
    is_in_columns = index_columns and all(name in schema.names for name in index_columns)
    return {METADATA_KEY: schema.metadata[METADATA_KEY]} if is_in_columns else {}


def _with_arrays(table: pa.Table, arrays: dict[int, pa.Array]) -> pa.Table:
    for position, array in arrays.items():
        table = table.set_column(position, table.column_names[position], array)
    return table


def _is_json(values: list[Any]) -> bool:
    try:
        return bool(json.loads(json.dumps(values)) == values)
    except (TypeError, ValueError):
        return False

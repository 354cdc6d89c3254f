"""Tables in memory, pandas frames with their index, and data sets on the Hub."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError, RunError, first_line
from pipeline.sources.source import BATCH_ROWS, Rows, Source
from pipeline.sources.values import json_array

METADATA_KEY = b"pandas"
UNNAMED_INDEX = "__index_level_"


def open_in_memory(data: Any, keeps_index: bool) -> Source:
    datasets = sys.modules.get("datasets")  # whoever made a data set has imported it; others need not wait for that
    if datasets and isinstance(data, datasets.Dataset):
        return _open_dataset("the data set", data.with_format("arrow"), len(data))
    if is_frame(data):
        return open_frame(data, keeps_index)
    if not isinstance(data, pa.Table):
        raise JobError(
            "data should be a list, a pandas frame, a pyarrow.Table, a datasets.Dataset or a ray.data.Dataset, "
            f"not {type(data).__name__}"
        )
    return Source("the table", data.schema, data.num_rows, lambda: iter([Rows(data)]))


def is_frame(data: Any) -> bool:
    pandas = sys.modules.get("pandas")  # whoever made a frame has imported it; others need not wait for that
    return pandas is not None and isinstance(data, pandas.DataFrame)


def has_default_index(frame: Any) -> bool:
    import pandas as pd

    return not any(frame.index.names) and frame.index.equals(pd.RangeIndex(len(frame)))


def open_frame(frame: Any, keeps_index: bool = False) -> Source:
    """The default index is left out without `keeps_index`, which a job sets if it picks rows."""
    import pandas as pd

    has_index = keeps_index or not has_default_index(frame)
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


def open_hub(name: str, subset: str | None, split: str | None) -> Source:
    import datasets

    repository, _, revision = name.partition("@")
    try:
        splits = datasets.load_dataset(repository, subset, revision=revision or None, streaming=True)
    except Exception as error:  # `datasets` has no common base for its errors
        _raise_if_outage(name, error)
        raise JobError(
            f"input.path: '{name}' is not a file or folder here, and it does not open as a Hub data set: "
            f"{' '.join(str(error).split())}\nCheck the name; a data set with several configs needs input.subset."
        ) from None
    split = choose_split(name, list(splits), split)
    stream = splits[split]
    stated = (stream.info.splits or {}).get(split)
    return _open_dataset(name, stream.with_format("arrow"), (stated and stated.num_examples) or None)


def choose_split(name: str, splits: list[str], split: str | None) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if split not in splits:
        raise JobError(f"set input.split to one of the splits of {name}: {', '.join(splits)}")
    return split


def _open_dataset(name: str, dataset: Any, num_rows: int | None) -> Source:
    def read() -> Iterator[Rows]:
        try:
            yield from map(Rows, dataset.iter(BATCH_ROWS))
        except (ValueError, pa.ArrowException) as error:
            _raise_if_outage(name, error)
            raise JobError(f"cannot read {name}: {first_line(error)}") from None
        except Exception as error:
            _raise_if_outage(name, error)
            raise

    if dataset.features:
        return Source(name, dataset.features.arrow_schema, num_rows, read)
    first = next(read(), None)
    return Source(name, first.table.schema if first else pa.schema([]), num_rows, read)


def _raise_if_outage(name: str, error: Exception) -> None:
    import datasets

    from workers.checkpoints import hub  # imports transformers

    # Offline, `datasets` raises a bare ConnectionError for a name that it has not cached.
    if hub.is_outage(error) and not datasets.config.HF_HUB_OFFLINE:
        raise RunError(f"input.path: {hub.unavailable(name, error)}") from None

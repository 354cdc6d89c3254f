"""Tables in memory, and data sets on the Hub."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError, RunError, first_line
from pipeline.sources.frames import is_frame, open_frame
from pipeline.sources.source import BATCH_ROWS, Rows, Source


def open_in_memory(data: Any, keeps_index: bool = False) -> Source:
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

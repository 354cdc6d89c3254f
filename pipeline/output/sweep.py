"""A sweep's folder: an output folder for each combination, and `_sweep.json`, which says what each one's values are."""

import io
import uuid
from typing import Annotated

from pydantic import Field, TypeAdapter

from pipeline.errors import JobError
from pipeline.output import names
from pipeline.storage.store import Store, json_bytes

Values = dict[str, str]  # as a reader sees them, by swept key
_RECORD = TypeAdapter(dict[str, dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Values]])


def is_sweep(store: Store) -> bool:
    return names.SWEEP in store.sizes()


def check_can_hold_sweep(store: Store) -> None:
    if _is_output(store):
        raise JobError(f"output.path ({store}) holds the output of a job without a sweep; name another folder")


def runs_in(store: Store) -> dict[str, Values]:
    """Each run's values, by the name of its folder. A run that `_sweep.json` lacks still counts, without values."""
    recorded, listing = _recorded(store), store.sizes()
    others = (name for name in listing if name not in recorded and not name.startswith(("_", ".")))
    return recorded | {name: {} for name in others if _is_output(store.within(name))}


def record_runs(store: Store, runs: dict[str, Values]) -> None:
    """Earlier runs stay in the record for as long as their folders do."""
    earlier, listing = _recorded(store), store.sizes()
    recorded = {name: values for name, values in earlier.items() if name in listing or name in runs} | runs
    if recorded == earlier:
        return
    content, staged = json_bytes({"runs": recorded}), f".shardgen-{uuid.uuid4().hex}"
    with store.creating():
        store.make_folder("")
        store.put(staged, io.BytesIO(content))
    store.promote(staged, names.SWEEP, len(content))


def _recorded(store: Store) -> dict[str, Values]:
    try:
        return _RECORD.validate_json(store.read(names.SWEEP))["runs"]
    except (FileNotFoundError, KeyError, ValueError):  # the next run writes it again
        return {}


def _is_output(store: Store) -> bool:
    return bool(store.sizes().keys() & {names.JOB, names.SHARDS, "_state"})

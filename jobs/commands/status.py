"""`shardgen status`: what the newest run on an output last said of itself."""

import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any

from jobs.commands.console import printable
from pipeline.errors import JobError
from pipeline.output import names
from pipeline.output.causes import Causes
from pipeline.output.integrity import PARALLEL_READS
from pipeline.output.lease import read_lease_record
from pipeline.output.shards import unmerged_shards
from pipeline.output.sweep import is_sweep, runs_in
from pipeline.storage.store import Store

NOT_STARTED, UNFINISHED, READY = "not started", "unfinished", "ready to merge"
STOPPED = ("died", "silent", "failed", "interrupted")
# A sweep has the first of its runs' states, and a job the first of its shards'.
STATES = ("running", *STOPPED, NOT_STARTED, UNFINISHED, READY, "too many errors", "succeeded")
COUNTS = ("rows", "rows_done", "rows_reused", "rows_failed")


def read_status(output: str) -> dict[str, Any]:
    store = Store(output)
    if is_sweep(store):
        return _of_sweep(store)
    if (status := _of_job(store)) is None:
        raise JobError(f"no run has written to {store}; give the output.path of a job")
    return status


def _of_sweep(store: Store) -> dict[str, Any]:
    runs = {}
    for name, values in runs_in(store).items():
        status = _of_job(store.within(name)) or _not_started(store.within(name))
        runs[name] = status | {"values": values}
    return {"output": str(store), "state": _first_state(runs), "runs": runs}


def _of_job(store: Store) -> dict[str, Any] | None:
    """Of its shards, until a merge or a run without shards has begun after them."""
    status, folders = _of_run(store), unmerged_shards(store)
    if not folders:
        return status
    last_run, is_trial = read_lease_record(store), bool(status and status.get("trial"))
    if last_run and not is_trial and last_run.updated_at > max(folder.updated_at for folder in folders):
        return status
    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        found = threads.map(lambda folder: _of_run(folder.store) or _not_started(folder.store), folders)
        shards = {str(folder.shard): shard for folder, shard in zip(folders, found, strict=True)}
    state, errors = _first_state(shards), Causes()
    for shard in shards.values():
        errors.merge(shard.get("errors", {}))
    running = [shard for shard in shards.values() if shard["state"] == "running"]
    return {
        "output": str(store),
        "state": READY if state in ("succeeded", "too many errors") else state,
        **{key: sum(shard.get(key, 0) for shard in shards.values()) for key in COUNTS},
        "errors": errors.commonest_first(),
        **{key: sum(shard.get(key, 0) for shard in running) for key in ("rows_per_second", "tokens_per_second")},
        "seconds_left": max(filter(None, (shard.get("seconds_left") for shard in running)), default=None),
        "shards": shards,
    }


def _not_started(store: Store) -> dict[str, Any]:
    return {"output": str(store), "state": NOT_STARTED}


def _first_state(runs: dict[str, dict[str, Any]]) -> str:
    states = {run["state"] for run in runs.values()}
    state = next((state for state in STATES if state in states), NOT_STARTED)
    return UNFINISHED if state == NOT_STARTED else state


def _of_run(store: Store) -> dict[str, Any] | None:
    if (lease_record := read_lease_record(store)) is None:
        return None
    record, state = lease_record.fields, lease_record.state
    return {
        "output": str(store),
        "state": state,
        "error": record.get("error"),
        "run": lease_record.run,
        "host": record.get("host"),
        "pid": record.get("pid"),
        "updated_at": datetime.fromtimestamp(lease_record.updated_at, UTC).isoformat(timespec="seconds"),
        **record.get("progress", {}),
        "summary": store.read_json(names.SUMMARY) if lease_record.has_finished else None,
    }


def describe_status(status: dict[str, Any]) -> str:
    lines = _describe_sweep(status) if "runs" in status else _describe_job(status)
    return printable("\n".join([*lines, *_next_step(status)]))


def _describe_job(status: dict[str, Any]) -> Iterator[str]:
    if shards := status.get("shards"):
        num_finished = sum(shard["state"] in ("succeeded", "too many errors") for shard in shards.values())
        yield f"{status['output']}: {status['state']} ({num_finished:,} of {len(shards):,} shards have finished)"
        yield from _describe_each(shards)
    else:
        run = f"run {status['run']}" + (", a trial," if status.get("trial") else "")
        yield f"{status['output']}: {status['state']} ({run} on {status['host']}, {status['updated_at']})"
        if status["error"]:
            yield f"  {status['error']}"
    if "rows" in status:
        left = status["seconds_left"] if status["state"] == "running" else None
        yield (
            f"{status['rows_done']:,} of {status['rows']:,} rows done ({status['rows_reused']:,} by earlier runs), "
            f"{status['rows_failed']:,} failed"
        )
        if not shards or status["state"] == "running":
            yield (
                f"{status['rows_per_second']:,.1f} rows/s"
                + (f", {status['tokens_per_second']:,.0f} tokens/s" if status["tokens_per_second"] else "")
                + ("" if left is None else f", {timedelta(seconds=left)} left")
            )
        yield from (f"{count:>9,}  {cause}" for cause, count in status["errors"].items())


def _describe_sweep(status: dict[str, Any]) -> Iterator[str]:
    runs = status["runs"]
    num_succeeded = sum(run["state"] == "succeeded" for run in runs.values())
    yield f"{status['output']}: {status['state']} (a sweep; {num_succeeded:,} of {len(runs):,} runs succeeded)"
    yield from _describe_each(runs)


def _describe_each(runs: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, run in runs.items():
        rows = ", {rows_done:,} of {rows:,} rows done, {rows_failed:,} failed".format(**run) if "rows" in run else ""
        yield f"  {name}: {run['state']}{', a trial' if run.get('trial') else ''}{rows}"
        if run.get("error"):
            yield f"    {run['error']}"


def _next_step(status: dict[str, Any]) -> Iterator[str]:
    if status["state"] == READY:
        yield f"To join them: shardgen merge {shlex.quote(status['output'])}"
    elif status["state"] in (*STOPPED, UNFINISHED):
        yield "Each shard's own command resumes it." if "shards" in status else "The same command resumes it."

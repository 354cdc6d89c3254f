"""`shardgen status`: what the newest run on an output last said of itself."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from pipeline.errors import JobError
from pipeline.output import names
from pipeline.output.lease import LEASE_SECONDS, read_lease_record
from pipeline.output.sweep import is_sweep, runs_in
from pipeline.storage.store import Store

NOT_STARTED = "not started"
STOPPED = ("died", "silent", "failed", "interrupted")
STATES = ("running", *STOPPED, NOT_STARTED, "too many errors", "succeeded")  # a sweep has the first of its runs'


def read_status(output: str) -> dict[str, Any]:
    store = Store(output)
    if is_sweep(store):
        return _of_sweep(store)
    if (status := _of_run(store)) is None:
        raise JobError(f"no run has written to {store}; give the output.path of a job")
    return status


def _of_sweep(store: Store) -> dict[str, Any]:
    runs = {}
    for name, values in runs_in(store).items():
        status = _of_run(store.within(name)) or {"output": str(store.within(name)), "state": NOT_STARTED}
        runs[name] = status | {"values": values}
    states = {run["state"] for run in runs.values()}
    state = next((state for state in STATES if state in states), NOT_STARTED)
    return {"output": str(store), "state": "unfinished" if state == NOT_STARTED else state, "runs": runs}


def _of_run(store: Store) -> dict[str, Any] | None:
    if (lease_record := read_lease_record(store)) is None:
        return None
    record, state = lease_record.fields, lease_record.fields.get("state", "failed")
    if state == "running" and (lease_record.is_gone or lease_record.silent_seconds > LEASE_SECONDS):
        state = "died" if lease_record.is_gone else "silent"
    has_ended = state in ("succeeded", "too many errors")
    return {
        "output": str(store),
        "state": state,
        "error": record.get("error"),
        "run": lease_record.run,
        "host": record.get("host"),
        "pid": record.get("pid"),
        "updated_at": datetime.fromtimestamp(record.get("heartbeat", 0), UTC).isoformat(timespec="seconds"),
        **record.get("progress", {}),
        "summary": store.read_json(names.SUMMARY) if has_ended else None,
    }


def describe_status(status: dict[str, Any]) -> str:
    if "runs" in status:
        return "\n".join(_describe_sweep(status))
    run = f"run {status['run']}" + (", a trial," if status.get("trial") else "")
    lines = [f"{status['output']}: {status['state']} ({run} on {status['host']}, {status['updated_at']})"]
    if status["error"]:
        lines.append(f"  {status['error']}")
    if "rows" in status:
        left = status["seconds_left"] if status["state"] == "running" else None
        lines += [
            f"{status['rows_done']:,} of {status['rows']:,} rows done ({status['rows_reused']:,} by earlier runs), "
            f"{status['rows_failed']:,} failed",
            f"{status['rows_per_second']:,.1f} rows/s"
            + (f", {status['tokens_per_second']:,.0f} tokens/s" if status["tokens_per_second"] else "")
            + ("" if left is None else f", {timedelta(seconds=left)} left"),
            *(f"{count:>9,}  {cause}" for cause, count in status["errors"].items()),
        ]
    if status["state"] in STOPPED:
        lines.append("The same command resumes it.")
    return "\n".join(lines)


def _describe_sweep(status: dict[str, Any]) -> Iterator[str]:
    runs = status["runs"]
    num_succeeded = sum(run["state"] == "succeeded" for run in runs.values())
    yield f"{status['output']}: {status['state']} (a sweep; {num_succeeded:,} of {len(runs):,} runs succeeded)"
    for name, run in runs.items():
        rows = ", {rows_done:,} of {rows:,} rows done, {rows_failed:,} failed".format(**run) if "rows" in run else ""
        yield f"  {name}: {run['state']}{', a trial' if run.get('trial') else ''}{rows}"
        if run.get("error"):
            yield f"    {run['error']}"
    if status["state"] in (*STOPPED, "unfinished"):
        yield "The same command resumes it."

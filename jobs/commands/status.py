"""`shardgen status`: what the newest run on an output last said of itself."""

from datetime import UTC, datetime, timedelta
from typing import Any

from pipeline.errors import JobError
from pipeline.output import names
from pipeline.output.lease import LEASE_SECONDS, read_lease_record
from pipeline.storage.store import Store


def read_status(output: str) -> dict[str, Any]:
    store = Store(output)
    if (lease_record := read_lease_record(store)) is None:
        raise JobError(f"no run has written to {store}; give the output.path of a job")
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
    if status["state"] in ("died", "silent", "failed", "interrupted"):
        lines.append("The same command resumes it.")
    return "\n".join(lines)

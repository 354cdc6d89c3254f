"""The time and the GPU hours that `shardgen plan` expects, at the rate of an earlier run of the same job."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipeline.errors import JobError
from pipeline.output import names
from pipeline.output.job_record import JobRecord
from pipeline.output.lease import read_lease_record
from pipeline.output.shards import latest_shards
from pipeline.resume.version_1 import upgraded
from pipeline.run.plan import RunPlan
from pipeline.storage.store import Store

SAMPLE_ROWS = 2000
MIN_BATCHES = 4  # a shorter run spends much of its time with its batches part empty
NOTABLE_RATIO = 1.25


@dataclass(frozen=True)
class _Measured:
    what: str
    rows: int
    seconds: float  # without loading
    num_requests: int | None = None  # a row counts once for each question
    prompt_tokens: int = 0
    actors: tuple[dict[str, Any], ...] = ()  # a run that has not ended does not tell

    @property
    def num_gpus(self) -> int:
        return len({(actor.get("node_id"), gpu) for actor in self.actors for gpu in actor.get("gpu_ids", ())})


def describe_estimate(plan: RunPlan, prompt_tokens: float | None) -> Iterator[str]:
    """`prompt_tokens` are those of the rows to do, if all their prompts can be known."""
    if (measured := next(_measurements(plan), None)) is None:
        trial = f"input.sample={SAMPLE_ROWS}" + (" input.shard=null" if plan.shard else "")
        yield (
            f"time: no estimate, since no run of this job has used the model yet. For one, run it with {trial} on the "
            "same hardware, then plan again. The whole run reuses those answers"
        )
        return
    work = plan.resume.num_requests / measured.num_requests if measured.num_requests else 0
    factors = [work or plan.resume.rows_to_request / measured.rows]
    if prompt_tokens and measured.prompt_tokens:
        # Reading prompts takes time by the token. Generating may take it by the row, or by the token too.
        by_tokens = prompt_tokens / measured.prompt_tokens
        factors = [by_tokens] if plan.prepared.job.generates_nothing else [*factors, by_tokens]
    if max(factors) < NOTABLE_RATIO * min(factors):
        factors = factors[:1]
    seconds = sorted(measured.seconds * factor for factor in factors)

    had, asked = len(measured.actors), plan.job.cluster.actors
    will_have = asked if had and isinstance(asked, int) else had
    duration = " to ".join(_duration(each * (had / will_have if had else 1)) for each in seconds)
    line = (
        f"time: about {duration} on {f'{will_have:,} actor(s)' if had else 'the same actors'}, plus loading the model"
    )
    if measured.num_gpus:
        line += f"; {' to '.join(_rounded(each * measured.num_gpus / 3600) for each in seconds)} GPU hours"
    yield line
    devices = f"{measured.num_gpus:,} GPU(s)" if measured.num_gpus else "CPUs"
    yield (
        f"  this rests on {measured.what}, which computed {measured.rows:,} rows in {_duration(measured.seconds)}"
        + (f" on {had:,} actor(s) with {devices}" if had else "")
    )
    if len(seconds) > 1:
        yield "  that run's prompts had another length, so one figure goes by rows and one by prompt tokens"
    enough = MIN_BATCHES * sum(actor.get("max_sequences") or 0 for actor in measured.actors)
    if (measured.num_requests or measured.rows) < min(enough, plan.resume.num_requests):
        yield f"  that run was too short to keep its batches full, so expect less; {enough:,} rows would be enough"


def _measurements(plan: RunPlan) -> Iterator[_Measured]:
    """The most telling first. A trial's folder lasts only until the next run, so it is the newest."""
    output = plan.shard.output if plan.shard else plan.store
    own = [(plan.store, "this shard's last run")] if plan.shard else []
    for store, what in [*own, (output.within(names.LAST_TRIAL), "a trial"), (output, "the last run")]:
        yield from _measured_in(store, what, plan)
    for folder in latest_shards(output):
        yield from _measured_in(folder.store, f"the last run of shard {folder.shard}", plan)


def _measured_in(store: Store, what: str, plan: RunPlan) -> Iterator[_Measured]:
    with suppress(JobError):  # a damaged record is no ground for an estimate
        record = JobRecord.read(store)
        if record is None or upgraded(record, plan.job).differences(plan.record):
            return
        summary, last_run = store.read_json(names.SUMMARY) or {}, read_lease_record(store)
        summary = summary if summary.get("actors") else summary.get("last_computation") or {}
        if summary.get("rows_computed") and summary["generation_seconds"]:
            num_requests = sum(each["rows_computed"] for each in summary.get("questions", {}).values())
            skips = any(each.get("rows_skipped") for each in summary.get("questions", {}).values())
            yield _Measured(
                "a trial" if summary.get("trial") else what,
                summary["rows_computed"],
                summary["generation_seconds"],
                None if skips else num_requests,
                summary["prompt_tokens"],
                tuple(summary["actors"]),
            )
        progress = last_run.fields.get("progress", {}) if last_run and not last_run.has_finished else {}
        if progress.get("rows_per_second"):
            rows = progress["rows_done"] - progress["rows_reused"]
            yield _Measured(f"{what} (not finished)", rows, progress["generation_seconds"])


def _duration(seconds: float) -> str:
    size, unit = (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")
    return f"{_rounded(seconds / size)} {unit}"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"

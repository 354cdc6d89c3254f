"""Ends a run whose parts are all written: the manifest, the task's figures, the report, the summary, the marker."""

import logging
import tempfile
import time
from dataclasses import asdict
from typing import Any

from pipeline.cluster.actor import Actor
from pipeline.cluster.pool import ActorPool
from pipeline.output.causes import Causes
from pipeline.output.names import REPORT
from pipeline.output.reader import FinishedOutput
from pipeline.output.summary import Summary, summary_record
from pipeline.resume.writer import OutputWriter
from pipeline.run.plan import RunPlan
from pipeline.run.progress import RunStats
from pipeline.run.report import render_report
from pipeline.storage.store import json_bytes

log = logging.getLogger("shardgen")

ACTOR_COUNTERS = ("prompt_tokens_computed", "draft_tokens", "draft_tokens_accepted", "preemptions")


def conclude(plan: RunPlan, writer: OutputWriter, stats: RunStats, pool: ActorPool | None, started: float) -> Summary:
    writer.complete()
    slices = plan.resume.scan.slices
    parts, causes = [writer.parts[input_slice] for input_slice in slices], Causes()
    finished = FinishedOutput(plan.store, parts, [plan.resume.is_new[input_slice.positions] for input_slice in slices])
    figures = plan.prepared.task.conclude(finished)
    for name, blocks in finished.files.items():
        with tempfile.TemporaryFile() as file:
            file.writelines(blocks)
            writer.lease.write(name, file)

    for part in parts:
        causes.merge(part.errors)
    actors = pool.served if pool else []
    first_ready = min((actor.ready_at for actor in actors if actor.ready_at), default=stats.last_result_at)
    figures |= {name: sum(getattr(actor.report.counters, name) for actor in actors) for name in ACTOR_COUNTERS}
    summary = Summary(
        output=str(plan.store),
        succeeded=causes.total / max(stats.rows, 1) <= plan.prepared.job.output.max_error_rate,
        rows=stats.rows,
        rows_computed=plan.resume.rows_to_compute,
        rows_reused=stats.rows - plan.resume.rows_to_compute,
        rows_failed=causes.total,
        rows_dropped=plan.removed.num_dropped,
        rows_kept=plan.removed.num_kept,
        errors=causes.commonest_first(),
        first_error=next((part.first_error for part in parts if part.first_error), None),
        prompt_tokens=stats.prompt_tokens,
        generated_tokens=stats.generated_tokens,
        seconds=round(time.monotonic() - started, 3),
        generation_seconds=round(max(stats.last_result_at - first_ready, 0), 3),
        actors=list(map(_describe, actors)),
        actors_lost=pool.num_lost if pool else 0,
        **figures,
        _store=plan.store,
    )
    record = summary_record(summary)
    read = [*plan.prepared.reader.columns, *plan.prepared.job.scored_columns]
    page = render_report(record, writer.record.job, plan.columns, read, finished, stats.timeline)
    writer.lease.write(REPORT, page)
    writer.finish(json_bytes(record), summary.succeeded)
    if summary.rows_failed:
        log.warning("%d of %d rows failed. The first: %s", summary.rows_failed, summary.rows, summary.first_error)
    return summary


def _describe(actor: Actor) -> dict[str, Any]:
    return {
        **actor.location,
        **{name: value for name, value in asdict(actor.engine).items() if name != "auto_dtype"},
        "chunk_tokens": actor.report.chunk_tokens or actor.engine.chunk_tokens,
        "rows": actor.rows_done,
        "peak_memory_bytes": actor.report.peak_memory_bytes,
    }

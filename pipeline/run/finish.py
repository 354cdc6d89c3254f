"""Ends a run whose parts are all written: the manifest, the task's figures, the report, the summary, the marker."""

import logging
import tempfile
import time
from dataclasses import asdict, replace
from typing import Any

import pyarrow.compute as pc

from pipeline.cluster.actor import Actor
from pipeline.cluster.pool import ActorPool
from pipeline.output.causes import Causes
from pipeline.output.names import REPORT
from pipeline.output.reader import FinishedOutput
from pipeline.output.summary import Summary, summary_record
from pipeline.resume.columns import answers_to
from pipeline.resume.keys import places_of
from pipeline.resume.writer import OutputWriter
from pipeline.run.plan import RunPlan
from pipeline.run.progress import RunStats
from pipeline.run.report import render_report
from pipeline.spec.questions import naming_question
from pipeline.storage.store import json_bytes
from pipeline.task import Ask

log = logging.getLogger("shardgen")

ACTOR_COUNTERS = ("prompt_tokens_computed", "draft_tokens", "draft_tokens_accepted", "preemptions")


def conclude(plan: RunPlan, writer: OutputWriter, stats: RunStats, pool: ActorPool | None, started: float) -> Summary:
    writer.complete()
    slices = plan.resume.scan.slices
    parts, causes = [writer.parts[input_slice] for input_slice in slices], Causes()
    finished = FinishedOutput(plan.store, parts, [])
    by_ask = {ask.name: _figures(ask, plan, finished) for ask in plan.prepared.asks}
    figures = by_ask.get("", {"questions": by_ask})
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


def _figures(ask: Ask, plan: RunPlan, finished: FinishedOutput) -> dict[str, Any]:
    resume = plan.resume
    positions = (input_slice.positions for input_slice in resume.scan.slices)
    new_rows = [resume.is_new[rows][places_of(ask, resume.scan.keys[rows])] for rows in positions]
    alone = answers_to(ask.name, replace(finished, new_rows=new_rows))
    with naming_question(ask.name):
        figures = ask.task.conclude(alone)
    return _counts(ask, alone) | {"labels": {}, "metrics": {}} | figures if ask.name else figures


def _counts(ask: Ask, alone: FinishedOutput) -> dict[str, int]:
    counts = dict.fromkeys(("rows_computed", "rows_failed", "rows_cut_off"), 0)
    for part, is_new in zip(alone.read([f"{ask.job.output.prefix}finish_reason"]), alone.new_rows, strict=True):
        has_failed, is_cut_off = (pc.equal(part.column(0), reason).to_numpy() for reason in ("error", "length"))
        for name, is_counted in zip(counts, (is_new, has_failed, is_cut_off), strict=True):
            counts[name] += int(is_counted.reshape(-1, ask.num_samples).any(1).sum())
    return counts


def _describe(actor: Actor) -> dict[str, Any]:
    return {
        **actor.location,
        **{name: value for name, value in asdict(actor.engine).items() if name != "auto_dtype"},
        "chunk_tokens": actor.report.chunk_tokens or actor.engine.chunk_tokens,
        "rows": actor.rows_done,
        "peak_memory_bytes": actor.report.peak_memory_bytes,
    }

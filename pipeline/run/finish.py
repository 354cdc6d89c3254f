"""Ends a run whose parts are all written: the manifest, the task's figures, the report, the summary, the marker."""

import logging
import tempfile
import time
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc

from pipeline.cluster.actor import Actor
from pipeline.cluster.pool import ActorPool
from pipeline.errors import DamagedOutputError
from pipeline.output.causes import Causes
from pipeline.output.names import REPORT, SUMMARY
from pipeline.output.reader import FinishedOutput
from pipeline.output.summary import Summary, summary_record
from pipeline.resume.keys import input_row_of, places_of
from pipeline.resume.question_output import answers_by_question
from pipeline.resume.writer import OutputWriter
from pipeline.run.plan import RunPlan
from pipeline.run.progress import RunStats
from pipeline.run.report import length_histograms, render_report
from pipeline.spec.questions import naming_question
from pipeline.storage.store import json_bytes
from pipeline.task import SKIPPED, Ask

log = logging.getLogger("shardgen")

ACTOR_COUNTERS = ("prompt_tokens_computed", "draft_tokens", "draft_tokens_accepted", "preemptions")


def read_last_computation(plan: RunPlan) -> dict[str, Any] | None:
    """The summary of the last run that used a model, if this run keeps its answers."""
    try:
        summary = plan.store.read_json(SUMMARY) if plan.resume.stored.answer_files else None
    except DamagedOutputError:
        return None
    if not isinstance(summary, dict):
        return None
    if not summary.get("actors"):
        return summary.get("last_computation")
    # Errors may quote rows that have since been removed.
    return {key: value for key, value in summary.items() if key not in ("errors", "first_error", "last_computation")}


def conclude(
    plan: RunPlan,
    writer: OutputWriter,
    stats: RunStats,
    pool: ActorPool | None,
    started: float,
    last_computation: dict[str, Any] | None,
    before: Summary | None,
    is_last: bool,
) -> Summary:
    """For `before` and `is_last`, see `_Stages` in driver.py."""
    manifest = writer.complete()
    if plan.fit_to(FinishedOutput(writer.folder.store, manifest.parts, [])):
        writer.derive_again(plan.columns, manifest)
    slices = plan.resume.scan.slices
    parts, causes = [writer.parts[input_slice] for input_slice in slices], Causes()
    finished = FinishedOutput(writer.folder.store, parts, [])
    asks, by_ask, cut_off, histograms = plan.prepared.asks, {}, [], {}
    for ask, answers in zip(asks, answers_by_question(asks, finished, plan.prepared.job.scored_columns), strict=True):
        by_ask[ask.name], rows = _figures(ask, plan, answers)
        cut_off.append(rows)
        histograms[ask.name] = length_histograms(answers, ask.job.output.prefix)
    figures = by_ask.get("", {"questions": by_ask})
    for name, blocks in finished.files.items():
        with tempfile.TemporaryFile() as file:
            file.writelines(blocks)
            writer.folder.write(name, file)

    for part in parts:
        causes.merge(part.errors)
    actors = pool.served if pool else []
    first_ready = min((actor.ready_at for actor in actors if actor.ready_at), default=stats.last_result_at)
    figures |= {name: sum(getattr(actor.report.counters, name) for actor in actors) for name in ACTOR_COUNTERS}
    summary = Summary(
        output=str(finished.store),
        succeeded=causes.total / max(stats.rows, 1) <= plan.prepared.job.output.max_error_rate,
        trial=plan.record.is_trial,
        rows=stats.rows,
        rows_computed=plan.resume.rows_to_compute,
        rows_reused=stats.rows - plan.resume.rows_to_compute,
        rows_failed=causes.total,
        rows_cut_off=len(np.unique(np.concatenate(cut_off))),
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
        last_computation=None if actors else last_computation,
        **figures,
        _store=plan.store if plan.is_in_outer_output else finished.store,
    )
    summary = _with_earlier_stages(summary, before) if before else summary
    record = summary_record(summary)
    read = [
        *plan.prepared.reader.columns,
        *(name for ask in asks for name in ask.columns),
        *plan.prepared.job.scored_columns,
    ]
    references = [ask.job.label.reference_column for ask in asks if ask.job.label.reference_column]
    page = render_report(
        record, writer.record.job, plan.columns, read, references, finished, histograms, stats.timeline
    )
    writer.folder.write(REPORT, page)
    writer.finish(json_bytes(record), summary.succeeded and is_last)
    if summary.rows_failed and is_last:
        log.warning("%d of %d rows failed. The first: %s", summary.rows_failed, summary.rows, summary.first_error)
    return summary


def _with_earlier_stages(summary: Summary, before: Summary) -> Summary:
    added = (*ACTOR_COUNTERS, "prompt_tokens", "generated_tokens", "generation_seconds", "actors_lost")
    totals = {name: getattr(summary, name) + getattr(before, name) for name in added}
    for name, figures in before.questions.items():
        summary.questions[name]["rows_computed"] += figures["rows_computed"]
    computed, actors = max(summary.rows_computed, before.rows_computed), summary.actors or before.actors
    return replace(summary, **totals, rows_computed=computed, rows_reused=summary.rows - computed, actors=actors)


def _figures(ask: Ask, plan: RunPlan, answers: FinishedOutput) -> tuple[dict[str, Any], npt.NDArray[np.intp]]:
    """Also the numbers of the rows that `max_new_tokens` cut off. A row counts if any of its samples does."""
    resume, new_rows, first_row = plan.resume, [], 0
    computed, failed, skipped, cut_off = 0, 0, 0, [np.empty(0, np.intp)]
    parts = answers.read([f"{ask.job.output.prefix}finish_reason"])
    for input_slice, part in zip(resume.scan.slices, parts, strict=True):
        keys = resume.scan.keys[input_slice.positions]
        places = places_of(ask, keys)
        rows = first_row + input_row_of(keys)[places]
        reasons = ("error", "length", SKIPPED)
        has_failed, is_cut_off, is_skipped = (pc.equal(part.column(0), reason).to_numpy() for reason in reasons)
        new_rows.append(resume.is_new[input_slice.positions][places])
        computed += len(np.unique(rows[new_rows[-1] & ~is_skipped]))
        skipped += len(np.unique(rows[is_skipped]))
        failed += len(np.unique(rows[has_failed]))
        cut_off.append(np.unique(rows[is_cut_off]))
        first_row += input_slice.num_rows
    with naming_question(ask.name):
        figures = ask.task.conclude(replace(answers, new_rows=new_rows))
        if ask.task.calibration:
            figures["labels"] |= ask.task.calibration.figures(answers)
    if ask.name:
        counts = {"rows_computed": computed, "rows_failed": failed, "rows_cut_off": sum(map(len, cut_off))}
        figures = counts | {"rows_skipped": skipped, "labels": {}, "metrics": {}} | figures
    return figures, np.concatenate(cut_off)


def _describe(actor: Actor) -> dict[str, Any]:
    return {
        **actor.location,
        **{name: value for name, value in asdict(actor.engine).items() if name != "auto_dtype"},
        "chunk_tokens": actor.report.chunk_tokens or actor.engine.chunk_tokens,
        "rows": actor.rows_done,
        "peak_memory_bytes": actor.report.peak_memory_bytes,
    }

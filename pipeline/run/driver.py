"""Runs one job: checks all that can be checked without a model, takes the folder, computes, concludes."""

import logging
import os
import time
import uuid
from dataclasses import replace
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.cluster.pool import ActorPool
from pipeline.cluster.prompt_workers import PromptWorkers
from pipeline.errors import DamagedOutputError, RunError, first_line
from pipeline.output.folder import open_folder
from pipeline.output.lease import Lease, wait_for_turn
from pipeline.output.manifest import Manifest
from pipeline.output.names import MANIFEST, MARKERS, PART
from pipeline.output.summary import Summary
from pipeline.process import stopping_on_sigterm
from pipeline.resume.writer import OutputWriter, TrialWriter
from pipeline.run.finish import conclude, read_last_computation
from pipeline.run.loop import RunLoop
from pipeline.run.passed_data import as_table_or_frame, positions_in_frame
from pipeline.run.plan import RunPlan
from pipeline.run.progress import Progress, RunStats
from pipeline.run.reasoning import always_reasons, as_always_reasoning
from pipeline.run.session import Session
from pipeline.run.without_model import copy_answers
from pipeline.sources.tables import has_default_index, is_frame
from pipeline.spec.job import Job
from pipeline.storage.store import Store
from pipeline.task import TaskFactory

log = logging.getLogger("shardgen")


def run_job(job: Job, make_task: TaskFactory, data: Any = None, session: Session | None = None) -> Summary:
    """Without a `session`, it starts actors of its own, and releases them."""
    session = session or Session()
    with session.turn():
        started, store = time.monotonic(), open_output(job)
        data = as_table_or_frame(data)
        try:
            summary = _run_in_folder(store, job, make_task, data, session, started)
        except DamagedOutputError:
            _withdraw_success(store)
            raise
    if is_frame(data) and job.input.query:
        return replace(summary, _is_query_of_frame=True)
    if is_frame(data) and not job.questions:  # questions give one output row for each input row
        return replace(summary, _samples_per_frame_row=job.decoding.n)
    return summary


def open_output(job: Job) -> Store:
    return open_folder(job.output.path or os.path.join(_temporary_root().name, uuid.uuid4().hex))


@cache
def _temporary_root() -> TemporaryDirectory[str]:
    """Lasts until Python exits, so that a summary's `output` outlives the summary and its session."""
    return TemporaryDirectory(prefix="shardgen-outputs-")


def _withdraw_success(store: Store) -> None:
    """Needs no lease: without the marker, a folder only promises less."""
    names = store.sizes()
    if "_state" in names or any(map(PART.fullmatch, names)):  # never another tool's
        for marker in names.keys() & MARKERS:
            store.remove(marker)


def _run_in_folder(
    store: Store, job: Job, make_task: TaskFactory, data: Any, session: Session, started: float
) -> Summary:
    last_run, manifest = wait_for_turn(store), _manifest_bytes(store)
    plan = RunPlan(job, make_task, data, store, lambda: _withdraw_success(store), session.models.resolve)
    with stopping_on_sigterm():
        lease = Lease(store, max(last_run, _run_in(manifest)) + 1)
        try:
            if _manifest_bytes(store) != manifest:
                raise RunError(f"another run changed {store} as this one began; run the same command again")
            if plan.prepared.must_ask_about_reasoning and plan.resume.scan.num_rows:
                if always_reasons(plan.prepared, session, max(plan.resume.num_requests, 1)):
                    plan = RunPlan(as_always_reasoning(job), make_task, data, store, resolve=session.models.resolve)
                else:
                    plan.record.job["prompt"]["always_reasons"] = False
            summary = _Run(plan, lease, session, started).run()
        except KeyboardInterrupt:
            lease.release("interrupted")
            raise
        except BaseException as error:
            lease.release("failed", first_line(error))
            raise
        lease.release("succeeded" if summary.succeeded else "too many errors")
    if (
        summary.rows_kept
        and job.input.is_partial
        and not (job.input.query or job.input.chunk)
        and is_frame(data)
        and has_default_index(data)
    ):
        return replace(summary, _positions=positions_in_frame(data, plan.prepared.reader, summary._store))
    return summary


class _Run:
    def __init__(self, plan: RunPlan, lease: Lease, session: Session, started: float) -> None:
        self._plan, self._lease, self._session, self._started = plan, lease, session, started
        self._writer = (
            TrialWriter(lease, plan.record, plan.columns, plan.resume, plan.outer_record)
            if plan.outer_record
            else OutputWriter(lease, plan.record, plan.columns, plan.resume, plan.removed)
        )
        self._stats = RunStats(plan.resume.scan.num_rows, plan.resume.num_requests)
        self._progress = Progress(plan.resume, self._stats, lease, plan.record.is_trial)
        self._pool: ActorPool | None = None

    def run(self) -> Summary:
        resume, removed = self._plan.resume, self._plan.removed
        if reused := resume.scan.num_rows - resume.rows_to_compute:
            log.info("%s rows are done already; %s to do", f"{reused:,}", f"{resume.rows_to_compute:,}")
        for line in self._plan.recomputed_rows():
            log.info("%s", line)
        if removed.num_dropped:
            log.info("%s", removed.describe())
        for export in self._plan.exports:
            export.begin(self._lease, resume.scan.num_rows)
        last_computation = read_last_computation(self._plan)  # before the writer removes the summary
        with self._session.computing() as prompt_workers:
            with self._progress:
                self._answer_rows(prompt_workers)
            summary = conclude(self._plan, self._writer, self._stats, self._pool, self._started, last_computation)
        self._progress.conclude(summary, has_generated=not self._plan.prepared.job.generates_nothing)
        for export in self._plan.exports:
            export.conclude(self._lease, summary)
        return summary

    def _answer_rows(self, prompt_workers: PromptWorkers) -> None:
        if not self._plan.prepared.job.has_model:
            copy_answers(self._plan.prepared, self._plan.resume, self._writer)
            return
        loop = RunLoop(self._plan, self._writer, self._stats, lambda: self._start_pool(prompt_workers))
        loop.run(prompt_workers, lambda: self._progress.update(self._pool.served if self._pool else []))

    def _start_pool(self, prompt_workers: PromptWorkers) -> ActorPool:
        self._pool = self._session.start_pool(self._plan.prepared, self._plan.resume.num_requests, prompt_workers)
        # Only now is an earlier output replaced: the model has proved that it runs.
        self._writer.record.job["model"]["dtype"] = self._pool.served[0].engine.dtype
        self._writer.begin()
        self._writer.save_record()
        self._progress.restart_clock()
        return self._pool


def _manifest_bytes(store: Store) -> bytes | None:
    return store.read(MANIFEST) if MANIFEST in store.sizes() else None


def _run_in(manifest: bytes | None) -> int:
    try:
        return Manifest.model_validate_json(manifest or "{}").run
    except ValueError:  # damaged, and about to be overwritten
        return 0

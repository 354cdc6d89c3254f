"""Runs one job: checks all that can be checked without a model, takes the folder, computes, concludes."""

import logging
import os
import time
import uuid
from dataclasses import replace
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.cluster.pool import ActorPool
from pipeline.cluster.prompt_workers import PromptWorkers
from pipeline.errors import DamagedOutputError, JobError, RunError, first_line
from pipeline.output.fits import Fit
from pipeline.output.folder import open_folder
from pipeline.output.lease import Lease, wait_for_turn
from pipeline.output.manifest import Manifest
from pipeline.output.names import MANIFEST, MARKERS, PART
from pipeline.output.shards import folder_of
from pipeline.output.summary import Summary
from pipeline.process import stopping_on_sigterm
from pipeline.resume.writer import OutputWriter, TrialWriter
from pipeline.run.finish import conclude, read_last_computation
from pipeline.run.lenders import wait_for_lenders
from pipeline.run.loop import RunLoop
from pipeline.run.merge import Merge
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


def run_job(
    job: Job, make_task: TaskFactory, data: Any = None, session: Session | None = None, merge: Merge | None = None
) -> Summary:
    """Without a `session`, it starts actors of its own, and releases them. A `merge` starts none."""
    session = session or Session()
    with session.turn():
        started, store = time.monotonic(), open_output(job)
        data = as_table_or_frame(data)
        try:
            summary = _Stages(store, make_task, data, session, started, merge).run(job)
        except DamagedOutputError:
            _withdraw_success(store)
            raise
    if job.input.shard:
        log.info("once every shard has finished, `shardgen merge` joins them in %s", open_whole_output(job))
    if is_frame(data) and job.input.query:
        return replace(summary, _is_query_of_frame=True)
    if is_frame(data) and not job.questions:  # questions give one output row for each input row
        return replace(summary, _samples_per_frame_row=job.decoding.n)
    return summary


def open_output(job: Job) -> Store:
    """The folder that the job writes, which for a shard lies inside `output.path`."""
    store = open_whole_output(job)
    return folder_of(store, shard) if (shard := job.input.own_shard) else store


def open_whole_output(job: Job) -> Store:
    if job.input.shard and job.output.path is None:
        raise JobError("input.shard needs an output.path, which all the shards share")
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


class _Stages:
    """Most jobs have one stage.

    A question that follows a calibrated label needs the fit, which needs that label for all rows. So until there is
    one, a stage runs the job without such questions, and leaves no marker.
    """

    def __init__(
        self, store: Store, make_task: TaskFactory, data: Any, session: Session, started: float, merge: Merge | None
    ) -> None:
        self._store, self._make_task, self._data, self._session = store, make_task, data, session
        self._started, self._merge = started, merge
        self._fits: dict[int, Fit] = {}  # of the stages so far

    def run(self, job: Job) -> Summary:
        before, asked = None, set[str]()
        wait_for_lenders(job, self._store)
        while True:
            last_run, manifest = wait_for_turn(self._store), _manifest_bytes(self._store)
            plan = self._plan(job)
            if awaited := plan.prepared.awaited_fits - asked:
                log.info("calibrating %s first, since other questions follow it", ", ".join(sorted(awaited)))
                plan = self._plan(_without_followers(job, awaited))
            plan, summary = self._run_stage(plan, last_run, manifest, before, is_last=not awaited)
            if not awaited:
                return self._with_positions(summary, plan)
            before, asked, self._fits = summary, set(plan.prepared.questions), plan.prepared.fits

    def _plan(self, job: Job) -> RunPlan:
        store, resolve = self._store, self._session.models.resolve
        on_damage = partial(_withdraw_success, store)
        return RunPlan(
            job, self._make_task, self._data, store, on_damage, resolve, self._fits, self._merge, will_run=True
        )

    def _run_stage(
        self, plan: RunPlan, last_run: int, manifest: bytes | None, before: Summary | None, *, is_last: bool
    ) -> tuple[RunPlan, Summary]:
        """`last_run` and `manifest` are as they were before the plan was made."""
        store, session = self._store, self._session
        with stopping_on_sigterm():
            lease = Lease(store, max(last_run, _run_in(manifest)) + 1)
            try:
                if _manifest_bytes(store) != manifest:
                    raise RunError(f"another run changed {store} as this one began; run the same command again")
                if plan.prepared.must_ask_about_reasoning and plan.resume.scan.num_rows:
                    if always_reasons(plan.prepared, session, max(plan.resume.num_requests, 1)):
                        plan = self._plan(as_always_reasoning(plan.job))
                    else:
                        plan.record.job["prompt"]["always_reasons"] = False
                plan.fit_in_advance()
                summary = _Run(plan, lease, session, self._started).run(before, is_last)
            except KeyboardInterrupt:
                lease.release("interrupted")
                raise
            except BaseException as error:
                lease.release("failed", first_line(error))
                raise
            lease.release("interrupted" if not is_last else "succeeded" if summary.succeeded else "too many errors")
        return plan, summary

    def _with_positions(self, summary: Summary, plan: RunPlan) -> Summary:
        """A trial on a frame may keep other rows of it."""
        spec, data = plan.job.input, self._data
        has_its_rows = spec.is_partial and not spec.query and not spec.chunk
        if summary.rows_kept and has_its_rows and is_frame(data) and has_default_index(data):
            return replace(summary, _positions=positions_in_frame(data, plan.prepared.reader, summary._store))
        return summary


def _without_followers(job: Job, names: set[str]) -> Job:
    questions = {name: each for name, each in job.questions.items() if names.isdisjoint(job.followed_by(name))}
    redo = [name for name in job.output.redo if name in questions]
    kept = {"questions": questions, "export": Job.model_fields["export"].default}
    # Keys that only the followers use would now be refused.
    defaults = {key: value for each in questions.values() for key, value in each.defaults_from(job.decoding).items()}
    kept["decoding"] = type(job.decoding)(**defaults)
    if not any(each.reference_column for each in questions.values()):
        kept["eval"] = Job.model_fields["eval"].default
    return job.model_copy(update=kept | {"output": job.output.model_copy(update={"columns": None, "redo": redo})})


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

    def run(self, before: Summary | None, is_last: bool) -> Summary:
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
        with self._session.computing(is_last=is_last) as prompt_workers:
            with self._progress:
                self._answer_rows(prompt_workers)
            summary = conclude(
                self._plan, self._writer, self._stats, self._pool, self._started, last_computation, before, is_last
            )
        if not summary.trial:
            self._plan.lenders.settle(self._lease)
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
        self._writer.record.job["model"]["dtype"] = dtype = self._pool.served[0].engine.dtype
        is_cpu = not self._pool.plan.size.gpus
        if self._plan.prepared.job.model.dtype == "auto":
            self._writer.record.is_dtype_chosen_by_cpu = is_cpu
        if self._plan.shard:
            self._plan.shard.agree_on_dtype(self._plan.prepared.job, dtype, is_cpu=is_cpu)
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

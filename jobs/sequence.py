"""Several jobs in one session: a sweep's, or those of `shardgen run a.yaml b.yaml`. All are checked before any runs."""

import logging
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, product
from typing import Any

from jobs.tasks.registry import make_task
from pipeline.errors import JobError, naming_job_file, without_credentials
from pipeline.models import Resolver
from pipeline.output.names import part_name
from pipeline.output.summary import Summary, SweepSummary
from pipeline.output.sweep import check_can_hold_sweep, record_runs
from pipeline.process import overriding
from pipeline.run.driver import open_output, open_whole_output, run_job
from pipeline.run.export import Export
from pipeline.run.export.target import reads
from pipeline.run.passed_data import as_table_or_frame
from pipeline.run.plan import RunPlan
from pipeline.run.session import Session, actor_settings
from pipeline.sources.sql.query import Query, paths_named_by
from pipeline.spec.inlining import with_files_inlined
from pipeline.spec.job import Job
from pipeline.spec.section import as_list
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")

Result = Summary | SweepSummary


class Sweep:
    """A job's runs, in an order that loads each model once."""

    def __init__(self, job: Job) -> None:
        self._values, self._store = {name: run.values for name, run in job.runs.items()}, open_whole_output(job)
        check_can_hold_sweep(self._store)
        groups: dict[Hashable, list[tuple[str, Job]]] = {}
        for name, (each, _) in job.runs.items():
            if each.output.path is None:  # the sweep's folder is a temporary one
                output = each.output.model_copy(update={"path": str(self._store.within(name))})
                each = each.model_copy(update={"output": output})
            groups.setdefault(actor_settings(each), []).append((name, each))
        self.jobs = dict(chain.from_iterable(groups.values()))
        self._check_is_not_read()

    def plans(self, data: Any, resolve: Resolver) -> Iterator[tuple[str, RunPlan]]:
        for name, job in self.jobs.items():
            with naming_job_file(f"sweep run {name}"):
                plan = RunPlan(job, make_task, data, open_output(job), resolve=resolve)
            yield name, plan

    def run(self, data: Any, session: Session, on_run: Callable[[Summary], None]) -> SweepSummary:
        """A run with too many failed rows is a result like any other. An error ends the sweep."""
        summaries, data = {}, as_table_or_frame(data)
        with session.turn():
            log.info("checking the sweep's %s run(s)", f"{len(self.jobs):,}")
            # Each run plans again, and gives its notices then. A plan holds a key for every row, so none is kept.
            with overriding(log, "disabled", True):
                for _ in self.plans(data, session.models.resolve):
                    pass
            record_runs(self._store, self._values)
            for number, (name, job) in enumerate(self.jobs.items(), 1):
                log.info("run %d of %d: %s", number, len(self.jobs), name)
                with naming_job_file(f"sweep run {name}"):
                    summaries[name] = run_job(job, make_task, data, session)
                on_run(summaries[name])
        return SweepSummary(str(self._store), {name: summaries[name] for name in self._values}, self._values)

    def _check_is_not_read(self) -> None:
        """A later run would take an earlier one's parts for rows of the input."""
        part = str(self._store.file(f"{next(iter(self.jobs))}/{part_name(0, 0, 1)}"))
        spellings = {part, os.path.realpath(part)} if self._store.is_local else {part}
        for location in {path for job in self.jobs.values() for path in as_list(job.input.path or [])}:
            if any(reads(location, path, with_folders=True) for path in spellings):
                raise JobError(f"output.path ({self._store}) is inside input.path ({location}); put it elsewhere")


def run_job_or_sweep(
    job: Job, data: Any, session: Session, on_run: Callable[[Summary], None] = lambda summary: None
) -> Result:
    """`on_run` is called as each run of a sweep ends."""
    return Sweep(job).run(data, session, on_run) if job.sweep else run_job(job, make_task, data, session)


def run_in_turn(
    jobs: list[tuple[str, Job]], on_job: Callable[[Result], None], on_run: Callable[[Summary], None]
) -> None:
    """Each job comes with the name of its file. What `on_job` raises ends the sequence."""
    with Session(keeps_actors=len(jobs) > 1 or bool(jobs[0][1].sweep)) as session:
        if len(jobs) > 1:
            _check_later_jobs(jobs, session)
        for number, (name, job) in enumerate(jobs, 1):
            if len(jobs) > 1:
                log.info("job %d of %d: %s", number, len(jobs), without_credentials(name))
            try:
                with naming_job_file(name):
                    on_job(run_job_or_sweep(job, None, session, on_run))
            except BaseException:
                if rest := [without_credentials(name) for name, _ in jobs[number:]]:
                    log.warning("not run: %s", ", ".join(rest))
                raise


def _check_later_jobs(jobs: list[tuple[str, Job]], session: Session) -> None:
    """The first checks itself as it runs."""
    earlier: list[tuple[str, Job]] = []
    for name, job in jobs:
        with naming_job_file(name), overriding(log, "disabled", True):  # each job gives its notices when it runs
            runs = list(Sweep(job).jobs.values()) if job.sweep else [job]
            for run in runs if earlier else ():
                _check(run, earlier, session)
        earlier += ((name, run) for run in runs)


def _check(job: Job, earlier: list[tuple[str, Job]], session: Session) -> None:
    """As far as is possible before the earlier jobs have written their output."""
    output = open_output(job)
    written = [path for _, other in earlier for path in _written_by(other)]
    for (name, other), spec in product(earlier, job.exports):
        if _any_overlap([str(spec.path)], _written_by(other)):  # which may not exist yet
            raise JobError(f"export.path ({spec.path}) is where {name} writes; name another")
    for name, other in earlier:
        if other.input.shard and _any_overlap(as_list(job.input.path or []), _written_by(other)):
            raise JobError(f"input.path is the output of {name}, whose shards must be merged first; run it afterwards")
    plan = None
    if not _may_depend_on(job, written):
        without_exports = job.model_copy(update={"export": []})
        plan = RunPlan(without_exports, make_task, None, output, resolve=session.models.resolve)
    elif job.has_model:
        with_files_inlined(job)
        session.models.resolve(job.model, job.head)
    for spec in [] if job.input.shard else job.exports:
        if plan and not _any_overlap(paths_named_by(Query.of_export(spec)), written):
            Export(job, spec, output, plan.columns.schema, plan.prepared.input.files)
        else:
            Export(job, spec, output, None, [])


def _written_by(job: Job) -> list[str]:
    return list(filter(None, [job.output.path, *(spec.path for spec in job.exports)]))


def _may_depend_on(job: Job, outputs: list[str]) -> bool:
    if job.input.query:  # it may read any file, and can take long
        return True
    examples = job.prompt.few_shot.path if job.prompt.few_shot else None
    return _any_overlap(filter(None, [*as_list(job.input.path or []), examples, job.output.path]), outputs)


def _any_overlap(locations: Iterable[str], others: Iterable[str]) -> bool:
    pairs = product(map(_folder_of, locations), map(_folder_of, others))
    return any(first.startswith(second) or second.startswith(first) for first, second in pairs)


def _folder_of(location: str) -> str:
    """In one spelling, up to its first wildcard, and with a slash at the end."""
    store = Store(location)
    path = os.path.realpath(store.path) if store.is_local else str(store)
    return re.sub(r"[^/]*[*?\[].*", "", f"{path}/")

"""`shardgen run a.yaml b.yaml`: checks every job, and then runs them in turn in one session."""

import logging
import os
import re
from collections.abc import Iterable
from itertools import product

from jobs.commands.console import report
from jobs.tasks.registry import make_task
from pipeline.errors import JobError, naming_job_file, without_credentials
from pipeline.process import overriding
from pipeline.run.driver import open_output, run_job
from pipeline.run.export import Export
from pipeline.run.plan import RunPlan
from pipeline.run.session import Session
from pipeline.sources.sql.query import Query, paths_named_by
from pipeline.spec.inlining import with_files_inlined
from pipeline.spec.job import Job
from pipeline.spec.output import ExportSpec
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")


def run_in_turn(jobs: list[tuple[str, Job]]) -> None:
    """Each job comes with the name of its file. The first that does not succeed ends the command."""
    with Session(keeps_actors=True) as session:
        _check(jobs, session)
        for number, (name, job) in enumerate(jobs, 1):
            log.info("job %d of %d: %s", number, len(jobs), without_credentials(name))
            try:
                with naming_job_file(name):
                    report(run_job(job, make_task, session=session))
            except BaseException:
                if rest := [without_credentials(name) for name, _ in jobs[number:]]:
                    log.warning("not run: %s", ", ".join(rest))
                raise


def _check(jobs: list[tuple[str, Job]], session: Session) -> None:
    """As far as is possible before the earlier jobs have written their output. The first checks itself as it runs."""
    with overriding(log, "disabled", True):  # each job gives its notices when it runs
        for index, (name, job) in enumerate(jobs[1:], 1):
            with naming_job_file(name):
                output = open_output(job)
                written = [path for _, other in jobs[:index] for path in (other.output.path, other.export.path) if path]
                _check_export_is_apart(job, jobs[:index])
                schema, inputs = None, []
                if _may_depend_on(job, written):
                    with_files_inlined(job)
                    session.models.resolve(job.model, job.head)
                else:
                    without_export = job.model_copy(update={"export": ExportSpec()})
                    plan = RunPlan(without_export, make_task, None, output, resolve=session.models.resolve)
                    query = Query(job.export.query, "export.query", "output", job.export.query_memory)
                    if job.export.path and not _any_overlap(paths_named_by(query), written):
                        schema, inputs = plan.columns.schema, plan.prepared.input.files
                if job.export.path:
                    Export(job, output, schema, inputs)


def _check_export_is_apart(job: Job, earlier: list[tuple[str, Job]]) -> None:
    """From what the earlier jobs write, which may not exist yet."""
    if not (path := job.export.path):
        return
    for name, other in earlier:
        if _any_overlap([path], filter(None, [other.output.path, other.export.path])):
            raise JobError(f"export.path ({path}) is where {name} writes; name another")


def _may_depend_on(job: Job, outputs: list[str]) -> bool:
    if job.input.query:  # it may read any file, and can take long
        return True
    inputs = [job.input.path] if isinstance(job.input.path, str) else job.input.path or []
    examples = job.prompt.few_shot.path if job.prompt.few_shot else None
    return _any_overlap(filter(None, [*inputs, examples, job.output.path]), outputs)


def _any_overlap(locations: Iterable[str], others: Iterable[str]) -> bool:
    pairs = product(map(_folder_of, locations), map(_folder_of, others))
    return any(first.startswith(second) or second.startswith(first) for first, second in pairs)


def _folder_of(location: str) -> str:
    """In one spelling, up to its first wildcard, and with a slash at the end."""
    store = Store(location)
    path = os.path.realpath(store.path) if store.is_local else str(store)
    return re.sub(r"[^/]*[*?\[].*", "", f"{path}/")

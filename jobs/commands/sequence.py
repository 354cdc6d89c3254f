"""`shardgen run a.yaml b.yaml`: checks every job, and then runs them in turn in one session."""

import logging
import os
import re

from jobs.commands.console import report
from jobs.tasks.registry import make_task
from pipeline.errors import naming_job_file, without_credentials
from pipeline.process import overriding
from pipeline.run.driver import open_output, run_job
from pipeline.run.plan import RunPlan
from pipeline.run.session import Session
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
                if _may_depend_on(job, written):
                    with_files_inlined(job)
                    session.models.resolve(job.model)
                else:
                    without_export = job.model_copy(update={"export": ExportSpec()})  # its SQL may read any file
                    RunPlan(without_export, make_task, None, output, resolve=session.models.resolve)


def _may_depend_on(job: Job, outputs: list[str]) -> bool:
    if job.input.query:  # it may read any file, and can take long
        return True
    inputs = [job.input.path] if isinstance(job.input.path, str) else job.input.path or []
    examples = job.prompt.few_shot and job.prompt.few_shot.path
    used = [_folder_of(location) for location in [*inputs, examples, job.output.path] if location]
    return any(_overlap(folder, _folder_of(output)) for folder in used for output in outputs)


def _folder_of(location: str) -> str:
    """In one spelling, up to its first wildcard, and with a slash at the end."""
    store = Store(location)
    path = os.path.realpath(store.path) if store.is_local else str(store)
    return re.sub(r"[^/]*[*?\[].*", "", f"{path}/")


def _overlap(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)

"""`shardgen merge`: joins finished shards into the output that one run would have written. Loads no model."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from jobs.tasks.registry import make_task
from pipeline.errors import JobError, naming_job_file
from pipeline.output.summary import Summary, SweepSummary
from pipeline.output.sweep import is_sweep, runs_in
from pipeline.process import collecting_rarely, overriding
from pipeline.run.driver import open_output, run_job
from pipeline.run.merge import Merge, check_has_no_hidden_values
from pipeline.run.passed_data import as_table_or_frame
from pipeline.run.plan import RunPlan
from pipeline.spec.job import Job
from pipeline.spec.loading import AnyJob, apply_overrides, as_job
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")


def merge(output: str | os.PathLike[str], job: AnyJob | None = None, data: Any = None) -> Summary | SweepSummary:
    """Joins the finished shards of `output`, and returns the whole job's summary, as `run` does.

    It reads the input again, so it needs the `data` that the shards were given, if any. `job` takes the place of the
    one that they recorded. Raises `JobError`, and changes nothing, if a shard is missing, unfinished or of another job.
    """
    return merge_output(os.fspath(output), None if job is None else as_job(job), data)


def merge_output(output: str, job: Job | None, data: Any, overrides: Iterable[str] = ()) -> Summary | SweepSummary:
    """`overrides` apply to the recorded job."""
    store, data = Store(output), as_table_or_frame(data)
    if job and bool(job.sweep) != is_sweep(store):
        raise JobError(f"the job has {'a' if job.sweep else 'no'} sweep, so it is not the one that wrote {store}")
    with collecting_rarely():
        if not is_sweep(store):
            merging = Merge(store)
            return run_job(_whole_job(merging, output, job, data, overrides), make_task, data, merge=merging)
        values = {name: run.values for name, run in job.runs.items()} if job else runs_in(store)
        checked, summaries = {}, {}
        for name in values:  # all are checked before any is written
            with naming_job_file(f"sweep run {name}"), overriding(log, "disabled", True):
                merging = Merge(store.within(name))
                given = job.runs[name].job if job else None
                whole = _whole_job(merging, f"{output.rstrip('/')}/{name}", given, data, overrides)
                RunPlan(whole, make_task, data, open_output(whole), merge=merging)
                checked[name] = whole, merging
        for name, (whole, merging) in checked.items():
            with naming_job_file(f"sweep run {name}"):
                summaries[name] = run_job(whole, make_task, data, merge=merging)
        return SweepSummary(str(store), summaries, values)


def _whole_job(merging: Merge, output: str, given: Job | None, data: Any, overrides: Iterable[str]) -> Job:
    settings = given.model_dump() if given else merging.recorded_settings()
    apply_overrides(settings, overrides)
    settings["output"]["path"], settings["input"]["shard"] = output, None
    job = Job(**settings)
    if job.input.is_partial or not job.has_model:
        raise JobError("a merge writes the whole output of the shards' job; give that job, with no limit or sample")
    if job.input.path is None and data is None:
        raise JobError("the shards were given their rows in Python; give the same to shardgen.merge(output, data=...)")
    if not given:
        check_has_no_hidden_values(job)
    return job

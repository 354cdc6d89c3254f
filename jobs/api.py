"""Runs a job with the task that it names."""

from typing import Any

from pipeline.errors import JobError
from pipeline.output.summary import Summary
from pipeline.spec.job import Job


def run(job: Job, data: Any = None) -> Summary:
    """Runs, resumes or tops up the job, and returns its summary.

    `data` takes the place of `input.path`: a `pyarrow.Table`, `datasets.Dataset` or pandas frame.
    Raises `JobError` if the job or its input is wrong, and `RunError` if it could not be finished.
    Failed rows raise nothing: `succeeded` says whether they stayed within `output.max_error_rate`.
    """
    if not isinstance(job, Job):
        raise JobError(f"run takes a Job, such as Job(**settings), not {type(job).__name__}")
    # These bring in torch and Ray, which takes seconds.
    from jobs.tasks import make_task
    from pipeline.driver import run_job

    return run_job(job, make_task, data)

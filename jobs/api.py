"""Runs a job with the task that it names."""

from collections.abc import Mapping
from typing import Any

from pipeline.cluster.head import starting_head_early
from pipeline.errors import JobError, require_extra
from pipeline.output.summary import Summary
from pipeline.process import collecting_rarely
from pipeline.spec.job import Job


def run(job: Job, data: Any = None) -> Summary:
    """Runs, resumes or tops up the job, and returns its summary.

    `data` takes the place of `input.path`: a `pyarrow.Table`, `datasets.Dataset` or pandas frame.
    Raises `JobError` if the job or its input is wrong, and `RunError` if it could not be finished.
    Failed rows raise nothing: `succeeded` says whether they stayed within `output.max_error_rate`.
    """
    if not isinstance(job, Job):
        raise JobError(f"run takes a Job, such as Job(**settings), not {type(job).__name__}")
    if job.output.path is None:
        raise JobError("output.path is required")
    with starting_head_early(), collecting_rarely():
        # These bring in torch and Ray, which takes seconds.
        from jobs.tasks.registry import make_task
        from pipeline.run.driver import run_job

        return run_job(job, make_task, data)


def harness_model(name: str, keys: Mapping[str, Any] | None = None) -> Any:
    """A model for lm-evaluation-harness that runs on shardgen's actors.

    `keys` are dotted job keys of `model`, `engine`, `cluster` and `decoding`: `{"model.dtype": "float32"}`.
    """
    require_extra("harness", "harness tasks", "lm_eval")
    from jobs.harness import HarnessModel

    return HarnessModel(name, **keys or {})

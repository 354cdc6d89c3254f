"""Runs a job with the task that it names."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pipeline.cluster.head import starting_head_early
from pipeline.errors import JobError, require_extra
from pipeline.output.summary import Summary, SweepSummary
from pipeline.process import collecting_rarely
from pipeline.spec.loading import AnyJob, as_job

if TYPE_CHECKING:
    from pipeline.run import session


def run(job: AnyJob, data: Any = None) -> Summary | SweepSummary:
    """Runs, resumes or tops up the job, and returns its summary. A sweep gives a dict of them, by run.

    `job` is a `Job`, a dict of its sections or the path of a job file. Without `output.path`, the output lies in
    a temporary folder until Python exits. `data` takes the place of `input.path`: a list of prompts, conversations
    or rows, a pandas frame, a `pyarrow.Table`, a `datasets.Dataset` or a `ray.data.Dataset`.

    Raises `JobError` if the job or its input is wrong, and `RunError` if it could not be finished.
    Failed rows raise nothing: `succeeded` says whether they stayed within `output.max_error_rate`.
    """
    job = as_job(job)
    with starting_head_early(job.has_model), collecting_rarely():
        # These bring in torch and Ray, which takes seconds.
        from jobs.sequence import run_job_or_sweep
        from pipeline.run import session

        with session.Session(keeps_actors=bool(job.sweep)) as own:
            return run_job_or_sweep(job, data, own)


class Session:
    """Keeps Ray and the actors between runs, for as long as the model and the engine's settings are the same.

    It releases them when it is closed, when nothing refers to it any more, and when Python exits.
    """

    def __init__(self) -> None:
        self._session: session.Session | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, job: AnyJob, data: Any = None) -> Summary | SweepSummary:
        """As `shardgen.run`. After an error or an interrupt, the session can run another job."""
        if self._is_closed:
            raise JobError("this session is closed; make a new one with shardgen.Session()")
        job = as_job(job)
        with starting_head_early(job.has_model), collecting_rarely():
            from jobs.sequence import run_job_or_sweep
            from pipeline.run import session

            if self._session is None:
                self._session = session.Session(keeps_actors=True)
                weakref.finalize(self, self._session.close)
            return run_job_or_sweep(job, data, self._session)

    def close(self) -> None:
        self._is_closed = True
        if self._session:
            self._session.close()


def harness_model(name: str, keys: Mapping[str, Any] | None = None) -> Any:
    """A model for lm-evaluation-harness that runs on shardgen's actors.

    `keys` are dotted job keys of `model`, `engine`, `cluster` and `decoding`: `{"model.dtype": "float32"}`.
    """
    require_extra("harness", "harness tasks", "lm_eval")
    from jobs.harness import HarnessModel

    return HarnessModel(name, **keys or {})

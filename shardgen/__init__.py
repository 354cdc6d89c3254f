"""Run a Hugging Face model over a dataset, on a laptop or a Ray cluster, and write parquet."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from shardgen_layers import claim_layers as _claim_layers

if TYPE_CHECKING:
    from jobs.api import Session, harness_model, run
    from jobs.commands.compare import compare
    from jobs.commands.merge import merge
    from jobs.commands.peek import peek
    from jobs.commands.plan import plan
    from pipeline.errors import JobError, RunError
    from pipeline.output.summary import Summary, SweepSummary
    from pipeline.spec.job import Job

__all__ = [
    "Job",
    "JobError",
    "RunError",
    "Session",
    "Summary",
    "SweepSummary",
    "compare",
    "harness_model",
    "merge",
    "peek",
    "plan",
    "run",
]

# Imported on first use, so that `shardgen --help` stays quick.
_HOMES = {
    "Job": "pipeline.spec.job",
    "JobError": "pipeline.errors",
    "RunError": "pipeline.errors",
    "Session": "jobs.api",
    "Summary": "pipeline.output.summary",
    "SweepSummary": "pipeline.output.summary",
    "compare": "jobs.commands.compare",
    "harness_model": "jobs.api",
    "merge": "jobs.commands.merge",
    "peek": "jobs.commands.peek",
    "plan": "jobs.commands.plan",
    "run": "jobs.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardgen' has no attribute '{name}'")
    _claim_layers()
    return getattr(_import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__

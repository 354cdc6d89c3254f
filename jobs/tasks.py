"""Chooses the task that a job names."""

from jobs.generate import GenerateTask
from jobs.openai_batch import OpenAiBatchTask
from pipeline.checkpoints import Models
from pipeline.sources.combined import Input
from pipeline.spec.job import Job, refuse_keys
from pipeline.task import Task


def make_task(job: Job, models: Models, data: Input) -> Task:
    if data.is_openai_batch:
        return OpenAiBatchTask(job, models)
    if data.schema.names:
        refuse_keys("output", job.output, "an input that is not an OpenAI batch file", "openai_jsonl")
    return GenerateTask(job, models)

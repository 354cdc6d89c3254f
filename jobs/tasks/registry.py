"""Chooses the task that a job names."""

from jobs.tasks.evaluate import GenerativeEval, MultipleChoiceEval, PerplexityEval
from jobs.tasks.generate import GenerateTask
from jobs.tasks.label import LabelTask
from jobs.tasks.openai_batch import OpenAiBatchTask
from jobs.tasks.questions import QuestionsTask
from pipeline.errors import JobError
from pipeline.models import Models
from pipeline.sources.combined import Input
from pipeline.spec.job import Job
from pipeline.spec.section import refuse_keys
from pipeline.task import Task


def make_task(job: Job, models: Models, data: Input) -> Task:
    if job.questions:
        return QuestionsTask(job, models, data, make_task)
    if data.is_openai_batch:
        if job.task != "generate":
            raise JobError(f"an OpenAI batch file is for task 'generate', not '{job.task}'")
        return OpenAiBatchTask(job, models)
    if data.schema.names:
        refuse_keys("output", job.output, "an input that is not an OpenAI batch file", "openai_jsonl")
    if job.task == "generate":
        return GenerateTask(job, models, data.schema)
    if job.task == "label":
        return LabelTask(job, models, data.schema)
    if job.eval.is_perplexity:
        return PerplexityEval(job, models, data.schema)
    if job.eval.choices_column:
        return MultipleChoiceEval(job, models, data.schema)
    return GenerativeEval(job, models, data.schema)

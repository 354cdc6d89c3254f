"""Chooses the task that a job names."""

from jobs.scoring.answers import AnswerScorer
from jobs.scoring.fields import FieldScorer
from jobs.structured.constraint import field_kinds
from jobs.tasks.evaluate import ColumnEval, GenerativeEval, MultipleChoiceEval, PerplexityEval
from jobs.tasks.generate import GenerateTask
from jobs.tasks.label import LabelTask, TagTask
from jobs.tasks.openai_batch import OpenAiBatchTask
from jobs.tasks.openai_embeddings import OpenAiEmbedTask
from jobs.tasks.pooled import ClassifyTask, EmbedTask
from pipeline.errors import JobError
from pipeline.models import Models
from pipeline.prompts.chat.format import ChatFormat
from pipeline.sources.combined import Input
from pipeline.spec.job import Job
from pipeline.spec.questions import QuestionSpec
from pipeline.spec.section import refuse_keys
from pipeline.task import Task


def make_task(
    job: Job, models: Models | None, chat: ChatFormat | None, data: Input, question: QuestionSpec | None
) -> Task:
    """With a `question`, `job` is the one that asks it alone."""
    if models is None or chat is None:
        return ColumnEval(job, data.schema)
    if question and job.decoding.json_schema is not None:
        fields = FieldScorer(job, data.schema, field_kinds(job.decoding), question.reference_column)
        return GenerativeEval(job, models, chat, data.schema, fields)
    if data.is_openai_batch:
        if job.task == "embed":
            return OpenAiEmbedTask(job, models)
        if job.task != "generate":
            raise JobError(f"an OpenAI batch file is for task 'generate' or 'embed', not '{job.task}'")
        return OpenAiBatchTask(job, models, chat)
    if data.schema.names:
        refuse_keys("output", job.output, "an input that is not an OpenAI batch file", "openai_jsonl")
    if job.task == "generate":
        return GenerateTask(job, models, chat, data.schema)
    if job.task == "embed":
        return EmbedTask(job, models)
    if job.task == "classify":
        return ClassifyTask(job, models, data)
    if job.task == "label":
        return (TagTask if job.label.multi else LabelTask)(job, models, chat, data)
    if job.eval.is_perplexity:
        return PerplexityEval(job, models, chat, data.schema)
    if job.eval.choices_column:
        return MultipleChoiceEval(job, models, chat, data)
    return GenerativeEval(job, models, chat, data.schema, AnswerScorer(job, data.schema))

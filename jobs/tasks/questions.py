"""Several questions about each row. Each is answered by the task of a job that asks it alone."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.fields import FieldScorer
from jobs.structured.constraint import field_kinds
from jobs.tasks.evaluate import GenerativeEval
from pipeline.errors import JobError
from pipeline.models import Models
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.prompt import Prompt, PromptNeeds
from pipeline.resume.question_answers import QuestionOutput
from pipeline.sources.combined import Input
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from pipeline.spec.questions import ALONE_PREFIX, naming_question
from pipeline.task import ANSWER_COLUMNS, Question, Record, Task, TaskFactory
from workers.protocol.requests import Answer, Request


class QuestionsTask(Task):
    """A row takes a position for each sample of each question, so a request's `row` says which question it asks."""

    answer_kind = "answers to questions"

    def __init__(self, job: Job, models: Models, data: Input, make_task: TaskFactory) -> None:
        if data.is_openai_batch:
            raise JobError("an OpenAI batch file brings its own requests; remove questions")
        if models.kind == "speech":
            raise JobError("a speech model cannot answer questions; transcribe first, and run this job on that output")
        questions, needs = [], {}
        for name, spec in job.questions.items():
            alone = job.asking(name)
            with naming_question(name):
                if alone.decoding.json_schema is None:
                    task = make_task(alone, models, data)
                else:
                    fields = FieldScorer(alone, data.schema, field_kinds(alone.decoding), spec.reference_column)
                    task = GenerativeEval(alone, models, data.schema, fields)
            questions.append(Question(name, alone, task))
            needs[name] = replace(task.needs, ask=spec.ask, example_answer=spec.few_shot_answer)
        self.questions, self.needs = tuple(questions), PromptNeeds(questions=needs)
        mixed_fields = [column for question in questions for column in question.mixed_fields]
        self.answer_schema = pa.schema([*pa.schema(ANSWER_COLUMNS), *mixed_fields])
        self.derivation = repr([question.task.derivation for question in questions])
        self._question_at = [question for question in questions for _ in range(question.num_samples)]

    def shape(self, values: Values) -> tuple[int, bool]:
        return len(self._question_at), any(question.task.shape(values)[1] for question in self.questions)

    def _question_of(self, position: int) -> Question:
        return self._question_at[position % len(self._question_at)]

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        return self._question_of(row).task.request(row, prompt, values, identity, first_sample)

    def records(self, request: Request, answer: Answer) -> list[Record]:
        question = self._question_of(request.row)
        return list(map(question.mixed_record, question.task.records(request, answer)))

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for question in self.questions:
            is_asked = np.array([asked is question for asked in self._question_at])
            new_rows = [is_new.reshape(-1, len(is_asked))[:, is_asked].reshape(-1) for is_new in finished.new_rows]
            alone = QuestionOutput(finished.store, finished.parts, new_rows, question=question.name)
            with naming_question(question.name):
                scores = question.task.conclude(alone)
            figures[question.name] = _counts(alone, question.num_samples) | {"labels": {}, "metrics": {}} | scores
        return {"questions": figures}


def _counts(alone: QuestionOutput, num_samples: int) -> dict[str, int]:
    counts = dict.fromkeys(("rows_computed", "rows_failed", "rows_cut_off"), 0)
    parts = alone.read([f"{ALONE_PREFIX}finish_reason"])
    for part, is_new in zip(parts, alone.new_rows, strict=True):
        has_failed, is_cut_off = (pc.equal(part.column(0), reason).to_numpy() for reason in ("error", "length"))
        for name, is_counted in zip(counts, (is_new, has_failed, is_cut_off), strict=True):
            counts[name] += int(is_counted.reshape(-1, num_samples).any(1).sum())
    return counts

"""The `eval` task, in its kinds: by generation, by the likelihood of choices, perplexity, and of a given column."""

from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.answers import AnswerScorer
from jobs.scoring.choices import as_text, choices_in
from jobs.scoring.fields import FieldScorer
from jobs.scoring.perplexity import PerplexityScorer
from jobs.tasks.generate import GenerateTask
from jobs.tasks.scored import ChoiceTask, ScoredTask, with_choices
from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.prompt import Prompt, PromptNeeds, is_null
from pipeline.sources.combined import Input
from pipeline.sources.features import label_names, labelled
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from pipeline.spec.section import refuse_keys
from pipeline.task import ANSWER_COLUMNS, Columns, Record, finished_answers
from workers.protocol.requests import Choices, Request
from workers.protocol.wire import Shard

MAX_WINDOW_TOKENS = 8192


class GenerativeEval(GenerateTask):
    def __init__(
        self, job: Job, models: Models, chat: ChatFormat, schema: pa.Schema, scorer: AnswerScorer | FieldScorer
    ) -> None:
        super().__init__(job, models, chat, schema)
        self._scorer, self.reads_whole_row = scorer, scorer.reads_whole_row
        self.derived_schema, self.derivation = scorer.derived_schema, scorer.derivation
        self.needs = replace(self.needs, known_answer=scorer.known_answer)

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        return self._scorer.derive(inputs, answers)

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        return self._scorer.conclude(finished)


class MultipleChoiceEval(ChoiceTask):
    def __init__(self, job: Job, models: Models, chat: ChatFormat, data: Input) -> None:
        assert job.eval.choices_column
        scorer = AnswerScorer(job, data.schema, data)
        super().__init__(job, models, chat, data.schema, scorer, "the likelihood of choices")
        self.columns = (job.eval.choices_column,)
        scores = {"choice_logprobs": pa.list_(pa.float32())}
        self.answer_schema = pa.schema(ANSWER_COLUMNS | self._reasoning.columns | scores)
        texts = partial(_choices_of_row, job.eval.choices_column)
        needs = PromptNeeds(
            models.context_length // 8, job.eval.choice_delimiter, scorer.known_answer, continuations=texts
        )
        self.needs = self._reasoning.added_to(needs)

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        if not all(prompt.options):
            raise BadRowError("a choice has no tokens, so it would always be the likeliest")
        return self._chooser.request(row, prompt, Choices(prompt.options), identity)

    def _columns(self, requests: Shard, logprobs: pa.ListArray) -> Columns:
        return {"choice_logprobs": logprobs}


class PerplexityEval(ScoredTask):
    """A long text is cut into windows, each of which follows the start token alone."""

    def __init__(self, job: Job, models: Models, chat: ChatFormat, schema: pa.Schema) -> None:
        if models.kind != "decoder":
            raise JobError("perplexity needs a decoder-only model")
        keys = ["system", "chat_template", "template_args", "answer_prefix", "few_shot", "truncate"]
        if job.prompt.chat is True:
            keys.append("chat")
        keys += (key for key in ("reasoning", "always_reasons") if getattr(job.prompt, key) is True)
        refuse_keys("prompt", job.prompt, "perplexity, which scores the plain text", *keys)
        super().__init__(PerplexityScorer(job, schema), models, "perplexity")
        tokenizer: Any = models.tokenizer
        self._context, self._start = models.context_length, tokenizer.bos_token_id
        if self._start is None and (start := tokenizer.eos_token_id) is not None:
            self._start = start
        if self._start is None:
            raise JobError("perplexity needs a tokenizer with a start or an end token")
        self._window = job.eval.window_tokens or min(self._context, MAX_WINDOW_TOKENS)
        if self._window > self._context:
            raise JobError(
                f"eval.window_tokens is {self._window}, but the model's context is {self._context}; lower it"
            )
        self.answer_schema = pa.schema(
            ANSWER_COLUMNS | {"log_likelihood": pa.float64(), "num_scored_tokens": pa.int64()}
        )
        self.needs = PromptNeeds(is_whole_text=True)

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        first = 1 if prompt.tokens[0] == self._start else 0
        if not (tokens := tuple(prompt.tokens[first:])):
            raise BadRowError("the text has no tokens")
        windows = tuple(tokens[start : start + self._window] for start in range(0, len(tokens), self._window))
        return with_choices(row, Prompt([self._start]), Choices(windows), self._context)

    def answers(self, requests: Shard, results: pa.Table) -> pa.Table:
        logprobs = pc.struct_field(results["scores"], "logprobs").to_pylist()
        windows = [request.choices.options for request in requests.requests() if request.choices]
        columns = {
            "log_likelihood": [sum(of_text) for of_text in logprobs],
            "num_scored_tokens": [sum(map(len, of_text)) for of_text in windows],
        }
        return finished_answers(columns, self.answer_schema)


class ColumnEval(ScoredTask):
    """Scores predictions that the input has, as if a model had generated them."""

    unwritten = tuple(name for name in ANSWER_COLUMNS if not name.startswith("error"))
    answer_schema = pa.schema(ANSWER_COLUMNS)

    def __init__(self, job: Job, schema: pa.Schema) -> None:
        scorer = AnswerScorer(job, schema)
        super().__init__(scorer, None, "a column of predictions")
        self._column = str(job.eval.prediction_column)
        scorer.input_column("eval.prediction_column", self._column)
        self.columns, self._label_names = (self._column,), label_names(schema, self._column)

    def given_record(self, values: Values) -> Record:
        value = labelled(values[self._column], self._label_names)
        if is_null(value) or isinstance(value, list | dict | bytes):
            what = "null" if is_null(value) else "not a text, a number or a bool"
            raise BadRowError(f"its prediction, '{self._column}', is {what}")
        return {"generated_text": as_text(value), "finish_reason": "stop", "num_generated_tokens": 0}

    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        raise NotImplementedError

    def answers(self, requests: Shard, results: pa.Table) -> pa.Table:
        raise NotImplementedError


def _choices_of_row(column: str, values: Values) -> tuple[str, ...]:
    return tuple(choices_in(values[column], column))

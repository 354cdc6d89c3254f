"""What tasks with scores have in common."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.scorer import Scorer
from jobs.tasks.generate import decoding_of
from jobs.tasks.reasoning import Reasoning
from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.chat.format import ChatFormat
from pipeline.prompts.prompt import Prompt
from pipeline.sources.source import Values
from pipeline.spec.decoding import DecodingSpec
from pipeline.spec.job import Job
from pipeline.task import ANSWER_COLUMNS, Columns, Task, finished_answers
from workers.protocol.requests import Choices, Decoding, Request
from workers.protocol.wire import Shard

NO_DECODING = Decoding()


class ScoredTask(Task):
    def __init__(self, scorer: Scorer, models: Models | None, answer_kind: str | None) -> None:
        if answer_kind and models and models.kind == "speech":
            raise JobError(
                f"a speech model cannot give {answer_kind}; transcribe first, and run this job on that output"
            )
        self._scorer, self.answer_kind = scorer, answer_kind
        self.derived_schema, self.derivation = scorer.derived_schema, scorer.derivation
        self.reads_whole_row = scorer.reads_whole_row

    def shape(self, values: Values) -> tuple[int, bool]:
        return 1, False

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        return self._scorer.derive(inputs, answers)

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        return self._scorer.conclude(finished)


class ChoiceTask(ScoredTask):
    """Scores choices as the answer, after the model's reasoning if the job allows any."""

    def __init__(
        self, job: Job, models: Models, chat: ChatFormat, schema: pa.Schema, scorer: Scorer, answer_kind: str
    ) -> None:
        super().__init__(scorer, models, answer_kind)
        self._chooser = Chooser(job, models, chat, schema)
        self._reasoning = self._chooser.reasoning

    def shape(self, values: Values) -> tuple[int, bool]:
        return 1, self._chooser.decoding.temperature > 0

    def depends_on_own_reasoning(self, values: Values) -> bool:
        return self._reasoning.is_left_to_model and self._reasoning.is_skipped

    def answers(self, requests: Shard, results: pa.Table) -> pa.Table:
        scores = results["scores"].combine_chunks()
        columns, samples = self._columns(requests, scores.field("logprobs")), scores.field("reasoning_sample")
        tokens = columns.get("generated_tokens", pa.nulls(len(scores), ANSWER_COLUMNS["generated_tokens"]))
        if samples.null_count < len(samples):
            columns[self._reasoning.column] = pc.struct_field(samples, "reasoning")
            pairs = zip(pc.struct_field(samples, "tokens").to_pylist(), tokens.to_pylist(), strict=True)
            tokens = pa.array([own if before is None else before + (own or []) for before, own in pairs], tokens.type)
        columns |= {"generated_tokens": tokens, "num_generated_tokens": pc.list_value_length(tokens).fill_null(0)}
        return finished_answers(columns, self.answer_schema)

    @abstractmethod
    def _columns(self, requests: Shard, logprobs: pa.ListArray) -> Columns:
        """The task's own, from the log-probabilities of each request's options."""


class Chooser:
    """Makes the requests of a job that scores choices."""

    def __init__(self, job: Job, models: Models, chat: ChatFormat, schema: pa.Schema | None) -> None:
        self.reasoning, self._context = Reasoning(job, models, chat, schema, has_choices=True), models.context_length
        self.decoding = NO_DECODING
        if limit := job.decoding.max_thinking_tokens:
            keys = job.decoding.model_dump(include=set(job.decoding.keys_for_choices))
            decoding = decoding_of(DecodingSpec(**keys), job, models)
            self.decoding = replace(decoding, max_new_tokens=limit + self.reasoning.max_added_tokens)

    def request(self, row: int, prompt: Prompt, choices: Choices, identity: bytes) -> Request:
        request = with_choices(row, prompt, choices, self._context)
        request.decoding, request.identity = self.decoding, identity
        return self.reasoning.applied(request)


def with_choices(row: int, prompt: Prompt, choices: Choices, context_length: int) -> Request:
    # An option's last token is scored, but not run.
    if (longest := len(prompt.tokens) + max(map(len, choices.options)) - 1) > context_length:
        raise BadRowError(
            f"the prompt and its longest choice have {longest} tokens, more than the model's context of "
            f"{context_length}; shorten it, or set prompt.truncate",
            "too_long",
        )
    return Request(
        row, prompt.tokens, NO_DECODING, encoder_inputs=prompt.encoder_inputs, choices=choices, images=prompt.images
    )

"""What tasks with scores have in common."""

from typing import Any

import pyarrow as pa

from jobs.scoring.scorer import Scorer
from pipeline.errors import BadRowError, JobError
from pipeline.models import Models
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.prompt import Prompt
from pipeline.sources.source import Values
from pipeline.task import Task
from workers.messages import Choices, Decoding, Request

NO_DECODING = Decoding()


class ScoredTask(Task):
    def __init__(self, scorer: Scorer, models: Models, answer_kind: str | None) -> None:
        if answer_kind and models.kind == "speech":
            raise JobError(
                f"a speech model cannot give {answer_kind}; transcribe first, and run this job on that output"
            )
        self._scorer, self.answer_kind = scorer, answer_kind
        self.derived_schema, self.derivation = scorer.derived_schema, scorer.derivation

    def shape(self, values: Values) -> tuple[int, bool]:
        return 1, False

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        return self._scorer.derive(inputs, answers)

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        return self._scorer.conclude(finished)


def with_choices(row: int, prompt: Prompt, choices: Choices, context_length: int) -> Request:
    # An option's last token is scored, but not run.
    if (longest := len(prompt.tokens) + max(map(len, choices.options)) - 1) > context_length:
        raise BadRowError(
            f"the prompt and its longest choice have {longest} tokens, more than the model's context of "
            f"{context_length}; shorten it, or set prompt.truncate",
            "too_long",
        )
    return Request(row, prompt.tokens, NO_DECODING, sources=prompt.sources, choices=choices, images=prompt.images)

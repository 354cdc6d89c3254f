"""What the driver needs from a kind of job."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from pipeline.models import Models
from pipeline.output.reader import FinishedOutput
from pipeline.prompts.prompt import Prompt, PromptNeeds
from pipeline.sources.combined import Input
from pipeline.sources.source import Values
from pipeline.spec.job import Job
from workers.messages import Answer, Request

Record = dict[str, Any]
ANSWER_COLUMNS = {
    "sample_index": pa.int32(),
    "generated_text": pa.string(),
    "generated_tokens": pa.list_(pa.int32()),
    "finish_reason": pa.string(),
    "num_input_tokens": pa.int32(),
    "num_generated_tokens": pa.int32(),
    "truncated": pa.bool_(),
    "error": pa.string(),
    "error_kind": pa.string(),
}


class Task(ABC):
    """Answers cost a model's time, and are stored. Derived columns are made again whenever a part is."""

    answer_schema: pa.Schema  # begins with `ANSWER_COLUMNS`
    answer_kind: str | None = None  # of answers that are not generated text
    needs: PromptNeeds
    columns: tuple[str, ...] = ()  # that an answer depends on, besides the prompt's
    derived_schema: pa.Schema = pa.schema([])
    derivation = ""  # changes when derived columns would

    @abstractmethod
    def shape(self, values: Values) -> tuple[int, bool]:
        """A row's number of samples, and whether they are random. Given no values, the job's own."""

    @abstractmethod
    def request(self, row: int, prompt: Prompt, values: Values, identity: bytes, first_sample: int) -> Request:
        """What to ask of the engine. May raise `BadRowError`."""

    @abstractmethod
    def records(self, request: Request, answer: Answer) -> list[Record]:
        """For each sample, the answer columns that do not describe the prompt."""

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        return []

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        """Figures for the summary."""
        return {}


TaskFactory = Callable[[Job, Models, Input], Task]

"""What the driver needs from a kind of job."""

from typing import Any, Protocol

import pyarrow as pa

from pipeline.prompts.prompt import Prompt
from workers.messages import Request, RowError, Sample

Outcome = list[Sample] | RowError


class Task(Protocol):
    @property
    def schema(self) -> pa.Schema:
        """The columns that the task adds."""

    @property
    def samples_per_row(self) -> int: ...

    @property
    def sequences_per_row(self) -> int:
        """How many places in an actor's batch one row takes."""

    def request(self, row: int, prompt: Prompt, identity: bytes) -> Request:
        """What to ask of the engine for one row."""

    def records(self, num_prompt_tokens: int, outcome: Outcome) -> list[dict[str, Any]]:
        """The added columns' values for one row: `samples_per_row` records."""

"""A row's prompt, and what every way of building one offers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from workers.messages import DetectedPrefix, EncoderInput, Options, RowError


@dataclass(slots=True)
class Prompt:
    tokens: Sequence[int]  # for the decoder
    sources: tuple[EncoderInput, ...] = ()
    detected_prefix: DetectedPrefix | None = None
    is_truncated: bool = False
    # Given texts to follow the prompt: its tokens that stand, and those of each text. May raise `BadRowError`.
    continued: Callable[[tuple[str, ...]], tuple[Sequence[int], Options]] | None = None


@dataclass(frozen=True)
class PromptNeeds:
    """What a task asks of its prompts."""

    answer_room: int = 1  # tokens that a truncated prompt must leave
    delimiter: str | None = None  # between a plain prompt and its answer; by default a space, unless there is one
    known_answer: Callable[[dict[str, Any]], str] | None = None  # of a worked example
    constants: dict[str, Any] = field(default_factory=dict)  # for templates
    is_whole_text: bool = False  # plain, and of any length


class Prompts(Protocol):
    @property
    def columns(self) -> list[str]:
        """The ones that prompts are made from."""

    @property
    def chat_template(self) -> str | None: ...

    @property
    def examples(self) -> list[tuple[Any, str]]: ...

    def build(self, rows: list[dict[str, Any]]) -> Iterator[tuple[Prompt | RowError, int]]:
        """For each row, its prompt or why it has none, and its number of input tokens."""

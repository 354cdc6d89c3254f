"""A row's prompt, and what every way of building one offers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from workers.messages import DetectedPrefix, EncoderInput, ImageInput, Options, RowError


@dataclass(slots=True)
class Prompt:
    tokens: Sequence[int]  # for the decoder
    sources: tuple[EncoderInput, ...] = ()
    detected_prefix: DetectedPrefix | None = None
    is_truncated: bool = False
    options: Options = ()  # the tokens of each of `PromptNeeds.continuations`, as they follow `tokens`
    images: tuple[ImageInput, ...] = ()


BuiltPrompt = tuple[Prompt | RowError, int]  # a row's prompt or why it has none, and its number of input tokens


@dataclass(frozen=True)
class PromptNeeds:
    """What a task asks of its prompts. All but `known_answer` is pickled for prompt workers."""

    answer_room: int = 1  # tokens that a truncated prompt must leave
    delimiter: str | None = None  # between a plain prompt and its answer; by default a space, unless there is one
    known_answer: Callable[[dict[str, Any]], str] | None = None  # of a worked example
    constants: dict[str, Any] = field(default_factory=dict)  # for templates
    is_whole_text: bool = False  # plain, and of any length
    # Texts to score after the prompt, or a function of the row that gives them and may raise `BadRowError`.
    continuations: tuple[str, ...] | Callable[[dict[str, Any]], tuple[str, ...]] = ()


class Prompts(Protocol):
    @property
    def columns(self) -> list[str]:
        """The ones that prompts are made from."""

    @property
    def media_columns(self) -> tuple[str, ...]:
        """Those whose values go through `fetch_media` before `build` gets them."""

    @property
    def chat_template(self) -> str | None: ...

    @property
    def examples(self) -> list[tuple[Any, str]]: ...

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]: ...

"""A row's prompt, and what every way of building one offers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from workers.protocol.requests import DetectedPrefix, EncoderInput, ImageInput, Options, RowError

# What a row may hold besides its columns, under keys that no column has.
ROW_FILES = "\0files"  # by path or URL: the file, or why it could not be read
ROW_TOOLS = "\0tools"  # in place of the job's
ROW_TEMPLATE_ARGS = "\0template_args"  # over the job's
ROW_ANSWERS = "\0answers"  # an `EarlierAnswer` for each of `PromptNeeds.earlier`

Tool = dict[str, Any]


def is_null(value: Any) -> bool:
    """pandas writes a missing value as NaN, also in a column of text."""
    return value is None or (isinstance(value, float) and math.isnan(value))


@dataclass(slots=True)
class Prompt:
    tokens: Sequence[int]  # for the decoder
    encoder_inputs: tuple[EncoderInput, ...] = ()
    detected_prefix: DetectedPrefix | None = None
    is_truncated: bool = False
    options: Options = ()  # the tokens of each of `PromptNeeds.continuations`, as they follow `tokens`
    images: tuple[ImageInput, ...] = ()
    tools: tuple[Tool, ...] = ()  # that the chat template was given
    second_text_start: int = 0  # of a pair, if the model gives its tokens another type
    text_starts: tuple[int, ...] = (0,)  # see `Pooling`


BuiltPrompt = tuple[Prompt | RowError, int]  # a row's prompt or why it has none, and its number of input tokens


class EarlierQuestion(NamedTuple):
    ask: str
    constants: dict[str, Any]
    variables: tuple[str, ...]  # that its answer gives to later templates


class EarlierAnswer(NamedTuple):
    text: str
    variables: dict[str, Any]
    is_choice: bool  # generated text begins with its own white space, and a choice does not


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
    # From the end of a rendered prompt, what to write between it and `prompt.answer_prefix`. May hold control tokens.
    answer_opening: Callable[[str], str] | None = None
    ask: str | None = None  # a template, whose text ends the last user turn
    earlier: tuple[EarlierQuestion, ...] = ()  # whose conversation `ask` continues, from the first
    instruction: str = ""  # that an embedding model wants before each text


class Prompts(Protocol):
    @property
    def columns(self) -> list[str]:
        """The ones that prompts are made from."""

    @property
    def names_files(self) -> bool:
        """Whether a row may have a recording or an image. `build` then needs rows that `with_media` has completed."""

    @property
    def chat_template(self) -> str | None: ...

    @property
    def examples(self) -> list[tuple[Any, str]]: ...

    def media_references(self, row: dict[str, Any]) -> list[str | bytes]:
        """The paths and URLs that a row names, and the files that it holds. Never raises."""

    def build(self, rows: list[dict[str, Any]]) -> Iterator[BuiltPrompt]: ...

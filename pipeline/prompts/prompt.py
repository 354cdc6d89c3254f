"""A row's prompt, and what every way of building one offers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from workers.messages import Blank, EncoderInput, RowError


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]  # for the decoder
    sources: tuple[EncoderInput, ...] = ()
    blank: Blank | None = None
    is_truncated: bool = False


class Prompts(Protocol):
    @property
    def columns(self) -> list[str]:
        """The ones that prompts are made from."""

    @property
    def chat_template(self) -> str | None: ...

    def build(self, rows: list[dict[str, Any]]) -> Iterator[tuple[Prompt | RowError, int]]:
        """For each row, its prompt or why it has none, and its number of input tokens."""

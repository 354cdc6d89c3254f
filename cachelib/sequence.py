"""What the manager keeps for a sequence, and what it hands to a model for one step."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from cachelib.pool import Extent

DROPPED = -1  # in a table: this block has left the window


class Source(Protocol):
    """An encoder's input. Equal keys mean equal data."""

    @property
    def key(self) -> Hashable: ...

    @property
    def length(self) -> int:
        """Positions in the encoder's output."""

    @property
    def data(self) -> Any: ...


@dataclass(eq=False)
class CachedSequence:
    """A handle to one sequence's cache. Only the manager changes it."""

    tokens: list[int] = field(default_factory=list)  # committed, then reserved
    length: int = 0  # committed tokens
    blocks: list[Extent] = field(default_factory=list)  # for the layers that see every token
    recent: dict[int, Extent] = field(default_factory=dict)  # for window layers, by block number
    states: dict[int, Extent] = field(default_factory=dict)  # recurrent, by tokens seen
    snapshot_at: list[int] = field(default_factory=list)  # lengths where others may want the state
    source: Source | None = None
    encoded: Extent | None = None  # the source's keys and values
    is_encoding: bool = False  # `encoded` is reserved, but not committed

    @property
    def num_reserved(self) -> int:
        return len(self.tokens) - self.length

    @property
    def extents(self) -> list[Extent]:
        """In the order to release them: a block before the one that it follows."""
        root = [self.encoded] if self.encoded else []
        return [*self.states.values(), *self.recent.values(), *reversed(self.blocks), *root]

    def copy(self) -> "CachedSequence":
        return replace(
            self, tokens=list(self.tokens), blocks=list(self.blocks), recent=dict(self.recent), states=dict(self.states)
        )


@dataclass(frozen=True)
class Segment:
    """Tokens to run for one sequence, at positions `start` onwards."""

    tokens: Sequence[int]
    start: int
    tables: tuple[tuple[int, ...], ...]  # for each group of layers, a page for each block
    source: Source | None = None
    must_encode: bool = False  # the source's pages are still to be filled
    state_before: tuple[int, ...] | None = None  # pages; None at the start of a sequence
    states_after: tuple[tuple[int, ...], ...] = ()  # pages for the state after each of the last tokens

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def num_encoded(self) -> int:
        return self.source.length if self.source and self.must_encode else 0

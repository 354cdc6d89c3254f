"""What the cache manager hands to a model for one forward pass."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from cachelib.arrays import Ints, offsets_of, ranges

NO_PAGE = -1  # a block that has left the window, or the state before a sequence's first token


class EncoderInput(Protocol):
    """Equal keys mean equal data."""

    @property
    def key(self) -> Hashable: ...

    @property
    def length(self) -> int:
        """Positions in the encoder's output."""

    @property
    def data(self) -> Any: ...


class ImageInput(Protocol):
    """It lies in a prompt at [start, end). Each token there that equals the first stands for one of its features."""

    @property
    def key(self) -> Hashable:
        """Equal keys mean equal content."""

    @property
    def content(self) -> bytes: ...

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    @property
    def grid(self) -> tuple[int, int, int] | None:
        """The number of its tokens along each axis, for models whose positions have several axes."""


class ImageRun(NamedTuple):
    """Consecutive features of an image."""

    image: ImageInput
    first_feature: int
    rows: Ints  # the tokens of the batch that they replace


@dataclass(frozen=True)
class StatePages:
    """Where recurrent state is read and written. A sequence's first new state may take the pages of its old one."""

    before: Ints  # [sequences, pages of a state]
    num_after: Ints  # [sequences]: a state is kept after each of this many last tokens, so that they can be undone
    after: Ints  # [sum(num_after), pages of a state]


@dataclass(frozen=True)
class Batch:
    """The new tokens of some sequences, concatenated. Later calls to the cache manager do not change it."""

    starts: Ints  # [sequences]: the position of the first new token
    counts: Ints  # [sequences]
    tokens: Ints  # [tokens]
    block_tables: Ints  # [sequences, groups of layers, blocks]: pages, and stale numbers past a sequence's last block
    states: StatePages | None = None
    encoder_lengths: Ints | None = None  # [sequences], if the model has an encoder
    # The inputs that the encoder must still run, by their sequence's place in the batch.
    new_encoder_inputs: dict[int, EncoderInput] = field(default_factory=dict)
    image_runs: list[ImageRun] = field(default_factory=list)
    # Images can make these two differ from `positions`. They are None where they do not.
    axis_positions: Ints | None = None  # [axes, tokens], for rotary embeddings
    last_keys: Ints | None = None  # [tokens]: the last position that each token sees

    @cached_property
    def offsets(self) -> Ints:
        """[sequences + 1], into `tokens`."""
        return offsets_of(self.counts)

    @cached_property
    def positions(self) -> Ints:
        """[tokens]"""
        return ranges(self.starts, self.counts)

    @cached_property
    def owners(self) -> Ints:
        """[tokens]: the place in the batch of each token's sequence."""
        return np.arange(len(self.counts)).repeat(self.counts)

    @property
    def num_encoded(self) -> int:
        return sum(each.length for each in self.new_encoder_inputs.values())

    def last_tokens(self, counts: Ints | Sequence[int]) -> Ints:
        """The indices into `tokens` of each sequence's last `counts` tokens."""
        counts = np.asarray(counts)
        return ranges(self.offsets[1:] - counts, counts)

"""The pages that one sequence holds, and how they change as it grows and is cut back."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from cachelib.batch import EncoderInput
from cachelib.layout import BLOCK_SIZE, CacheLayout, blocks_for
from cachelib.pool import Extent, PagePool


def first_in_window(length: int, window: int) -> int:
    """The first block that a token at position `length` can see."""
    return max(0, length - window + 1) // BLOCK_SIZE


@dataclass(eq=False, slots=True)
class CachedSequence:
    """Lengths are not kept here: the manager passes them in."""

    layout: CacheLayout
    pool: PagePool
    blocks: list[Extent] = field(default_factory=list)  # for the layers that see every token
    window_blocks: dict[int, Extent] = field(default_factory=dict)  # by block number
    state: Extent | None = None  # the recurrent state after all computed and reserved tokens
    earlier_states: dict[int, Extent] = field(default_factory=dict)  # for rollback, by length
    snapshot_at: list[int] = field(default_factory=list)  # lengths where others may want the state, rising
    fork_length: int = 0  # where others branch off; that prefix is cached exactly, even inside a block
    encoder_input: EncoderInput | None = None
    encoded: Extent | None = None  # the cross-attention KV cache
    is_encoding: bool = False  # `encoded` is reserved, but not committed
    arrival: Hashable | None = None  # names what it will next make findable
    fork_arrival: Hashable | None = None  # names its tokens up to the fork, while others wait for them

    @property
    def held(self) -> list[Extent]:
        """In the order of release. The cross-attention KV cache is last, since the blocks are keyed by it."""
        extents = [self.state, *self.earlier_states.values(), *self.window_blocks.values(), *self.blocks[-1:]]
        return [extent for extent in (*extents, self.encoded) if extent]

    def copy(self) -> "CachedSequence":
        return replace(
            self,
            blocks=list(self.blocks),
            window_blocks=dict(self.window_blocks),
            earlier_states={},
            arrival=None,
            fork_arrival=None,
        )

    def pages_needed(self, start: int, count: int, num_guesses: int) -> int:
        """How many free pages `grow` would use up."""
        layout = self.layout
        needed = (blocks_for(start + count) - len(self.blocks)) * layout.growth_pages
        if start % BLOCK_SIZE:
            for tail in (self.blocks[-1], self.window_blocks.get(len(self.blocks) - 1)):
                if tail and tail.ref_count > 1:  # copying a block that nobody else holds frees the original
                    needed += len(tail.pages)
        if layout.state_units:
            num_new_states = min(num_guesses + 1, count)
            if self._can_overwrite_state(count, num_guesses):
                num_new_states -= 1
            needed += num_new_states * layout.state_pages
        if self.encoder_input and not self.encoded:
            needed += self._num_cross_pages(self.encoder_input)
        return needed

    def grow(self, start: int, count: int) -> None:
        """Makes writable the blocks for `count` tokens from `start` on, and allocates any cross-attention pages."""
        layout, pool, blocks = self.layout, self.pool, self.blocks
        if start % BLOCK_SIZE:
            blocks[-1] = pool.writable(blocks[-1])
            if (tail := len(blocks) - 1) in self.window_blocks:
                self.window_blocks[tail] = pool.writable(self.window_blocks[tail])
        for index in range(len(blocks), blocks_for(start + count)):
            blocks.append(pool.allocate(layout.pages_per_block["full"], blocks[-1] if blocks else None))
            if layout.window:
                self.window_blocks[index] = pool.allocate(layout.pages_per_block["window"])
        if self.encoder_input and not self.encoded:
            self.encoded, self.is_encoding = pool.allocate(self._num_cross_pages(self.encoder_input)), True

    def grow_states(self, start: int, count: int, num_guesses: int) -> list[Extent]:
        """Returns a state for each length that a commit may choose."""
        states = []
        if self.state and self._can_overwrite_state(count, num_guesses):
            states.append(self.state)
        elif self.state:
            self.earlier_states[start] = self.state
        while len(states) < min(num_guesses + 1, count):
            states.append(self.pool.allocate(self.layout.state_pages))
        self.earlier_states.update(enumerate(states[:-1], start + count - len(states) + 1))
        self.state = states[-1]
        return states

    def truncate(self, length: int, end: int) -> None:
        """Keeps `length` of the `end` computed and reserved tokens."""
        pool = self.pool
        if self.state and length < end:
            if length and length not in self.earlier_states:
                raise ValueError("recurrent state rolls back only over tokens that were reserved as guesses")
            pool.release(self.state)
            self.state = self.earlier_states.pop(length, None)
        while self.earlier_states:
            pool.release(self.earlier_states.popitem()[1])
        while len(self.blocks) > blocks_for(length):
            dropped = self.blocks.pop()
            pool.hold(dropped.parent)
            pool.release(dropped)
            pool.release(self.window_blocks.pop(len(self.blocks), None))
        if self.is_encoding and length == 0:  # nothing says that the encoder ran
            pool.release(self.encoded)
            self.encoded = None
        self.is_encoding = False

    def slide_window(self, length: int) -> list[int]:
        """Lets go of the blocks that no later token sees, and returns their numbers."""
        first = first_in_window(length, self.layout.window)
        passed = [index for index in self.window_blocks if index < first]
        for index in passed:
            self.pool.release(self.window_blocks.pop(index))
        return passed

    def _can_overwrite_state(self, count: int, num_guesses: int) -> bool:
        return num_guesses < count and self.state is not None and self.state.is_exclusive

    def _num_cross_pages(self, encoder_input: EncoderInput) -> int:
        return blocks_for(encoder_input.length) * self.layout.pages_per_block["cross"]

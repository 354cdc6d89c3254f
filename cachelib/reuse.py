"""Finds computed state for a new sequence, and makes a sequence's state findable."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import TypeVar

from cachelib.layout import BLOCK_SIZE, CacheLayout
from cachelib.pool import Extent, PagePool
from cachelib.prefix import PrefixTree, block_key
from cachelib.sequence import CachedSequence, Source

Key = TypeVar("Key")


def first_in_window(length: int, window: int) -> int:
    """The first block that a token at position `length` can see."""
    return max(0, length - window + 1) // BLOCK_SIZE


class ReuseIndex:
    """A prefix is reusable where every kind of state is there: its blocks, the window's blocks
    before its end, a snapshot of the recurrent state at exactly its end, and the same source."""

    def __init__(self, layout: CacheLayout, pool: PagePool) -> None:
        self._layout, self._pool = layout, pool
        self._tree = PrefixTree()
        self._recent: dict[Extent, Extent] = {}  # by block: its window layers' pages
        self._snapshots: dict[Extent, Extent] = {}  # by block: the state after its last token
        self._encoded: dict[Hashable, Extent] = {}

    def find(self, tokens: Sequence[int], source: Source | None, shared: int) -> CachedSequence:
        """The longest reusable prefix, with nothing held yet."""
        found = CachedSequence(source=source, encoded=self._encoded.get(source.key) if source else None)
        known = self._tree.whole_blocks(found.encoded, tokens)
        found.blocks = known[: self._reusable(known)]
        found.length = len(found.blocks) * BLOCK_SIZE
        first_recent = first_in_window(found.length, self._layout.window)
        if self._layout.state_units:
            found.states = {found.length: self._snapshots[found.blocks[-1]]} if found.blocks else {}
            # Where this sequence parts from an earlier one, or from the next, others are likely to.
            partings = {len(known) * BLOCK_SIZE, min(shared, len(tokens)) // BLOCK_SIZE * BLOCK_SIZE}
            found.snapshot_at = sorted(length for length in partings if length > found.length)
        else:
            block, count = self._tree.closest(block_key(found.encoded, found.blocks, tokens, len(found.blocks)))
            if block and (block in self._recent or not self._layout.window):
                found.blocks.append(block)
                found.length += count
        if self._layout.window:
            found.recent = {i: self._recent[found.blocks[i]] for i in range(first_recent, len(found.blocks))}
        found.tokens = list(tokens[: found.length])
        return found

    def next_key(self, tokens: Sequence[int], source: Source | None) -> Hashable:
        """Names the first thing that a sequence of these tokens would have to compute."""
        root = self._encoded.get(source.key) if source else None
        if source and root is None:
            return source.key
        known = self._tree.whole_blocks(root, tokens)
        return block_key(root, known, tokens, self._reusable(known))

    @staticmethod
    def arriving_key(sequence: CachedSequence) -> Hashable | None:
        """Names the first thing that committing the sequence's reserved tokens would make findable."""
        if sequence.source and sequence.is_encoding:
            return sequence.source.key
        index = sequence.length // BLOCK_SIZE
        if len(sequence.tokens) // BLOCK_SIZE > index:
            return block_key(sequence.encoded, sequence.blocks, sequence.tokens, index)
        return None

    def publish(self, sequence: CachedSequence, length_before: int) -> None:
        if sequence.source and sequence.encoded and length_before == 0:
            sequence.encoded = self._share(self._encoded, sequence.source.key, sequence.encoded)
        for index in range(length_before // BLOCK_SIZE, sequence.length // BLOCK_SIZE):
            own, key = sequence.blocks[index], block_key(sequence.encoded, sequence.blocks, sequence.tokens, index)
            block = sequence.blocks[index] = self._switch(own, self._tree.add(key, own))
            if index in sequence.recent:
                sequence.recent[index] = self._share(self._recent, block, sequence.recent[index])
        if (length := sequence.length) in sequence.snapshot_at:
            sequence.states[length] = self._share(self._snapshots, sequence.blocks[-1], sequence.states[length])

    def _reusable(self, known: list[Extent]) -> int:
        window, best, recent_from = self._layout.window, 0, 0
        if not window and not self._layout.state_units:
            return len(known)
        for count, block in enumerate(known, 1):
            if block not in self._recent:
                recent_from = count
            has_window = not window or recent_from <= first_in_window(count * BLOCK_SIZE, window)
            if has_window and (block in self._snapshots or not self._layout.state_units):
                best = count
        return best

    def _share(self, index: dict[Key, Extent], key: Key, own: Extent) -> Extent:
        if key not in index:
            index[key], own.forget = own, partial(index.pop, key)
        return self._switch(own, index[key])

    def _switch(self, own: Extent, kept: Extent) -> Extent:
        if kept is not own:  # another sequence computed the same: one copy serves both
            self._pool.hold(kept)
            self._pool.release(own)
        return kept

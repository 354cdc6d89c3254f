"""Prefix caching: finds computed state for a new sequence, and makes a sequence's state findable."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from cachelib.arrays import Ints
from cachelib.batch import EncoderInput
from cachelib.layout import BLOCK_SIZE, CacheLayout, blocks_for
from cachelib.pool import Extent, PagePool
from cachelib.prefix import PrefixTree, block_key
from cachelib.sequence import CachedSequence, first_in_window

Key = TypeVar("Key")


class Prefix(NamedTuple):
    sequence: CachedSequence  # with nothing held yet
    length: int
    pages: Ints  # [whole blocks, groups of full attention]


class ReuseIndex:
    """A prefix is reusable where every kind of state is there: its blocks, the window's blocks
    before its end, a snapshot of the recurrent state at exactly its end, and the same encoder input."""

    def __init__(self, layout: CacheLayout, pool: PagePool) -> None:
        self._layout, self._pool = layout, pool
        self._tree = PrefixTree()
        self._window_blocks: dict[Extent, Extent] = {}  # by block: its window layers' pages
        self._snapshots: dict[Extent, Extent] = {}  # by block: the state after its last token
        self._encoded: dict[Hashable, Extent] = {}
        self._arriving: set[Hashable] = set()

    def find(self, tokens: Ints, encoder_input: EncoderInput | None, shared: int, fork_length: int) -> Prefix:
        """The longest reusable prefix."""
        layout, root = self._layout, self._encoded.get(encoder_input.key) if encoder_input else None
        known, pages = self._tree.match(root, tokens)
        num_blocks = self._num_reusable(known)
        found = CachedSequence(layout, self._pool, known[:num_blocks], encoder_input=encoder_input, encoded=root)
        length = num_blocks * BLOCK_SIZE
        if layout.state_units:
            if fork_length > length and (block := self._block_at_fork(root, known, tokens[:fork_length])):
                num_blocks, length = fork_length // BLOCK_SIZE, fork_length
                found.blocks = [*known[:num_blocks], block]
            found.state = self._snapshots[found.blocks[-1]] if length else None
            # Where this sequence parts from an earlier one, or from the next, others are likely to.
            partings = {len(known) * BLOCK_SIZE, min(shared, len(tokens)) // BLOCK_SIZE * BLOCK_SIZE}
            found.snapshot_at = sorted(parting for parting in partings if parting > length)
        else:
            block, count = self._tree.closest(block_key(root, known, tokens, num_blocks))
            if block and (block in self._window_blocks or not layout.window):
                found.blocks.append(block)
                length += count
        if fork_length > length:
            found.fork_length = fork_length
            if layout.state_units or fork_length % BLOCK_SIZE:
                found.snapshot_at = sorted({*found.snapshot_at, fork_length})
        if layout.window:
            in_window = range(first_in_window(num_blocks * BLOCK_SIZE, layout.window), len(found.blocks))
            found.window_blocks = {index: self._window_blocks[found.blocks[index]] for index in in_window}
        by_block = np.frombuffer(pages, np.int32).reshape(len(known), layout.pages_per_block["full"])
        return Prefix(found, length, by_block[:num_blocks])

    def is_arriving(self, tokens: Ints, encoder_input: EncoderInput | None, fork_length: int) -> bool:
        """Whether another sequence is computing these tokens' fork, next block or encoder input."""
        if not self._arriving:
            return False
        if fork_length and _fork_key(encoder_input, tokens, fork_length) in self._arriving:
            return True
        root = self._encoded.get(encoder_input.key) if encoder_input else None
        if encoder_input and root is None:
            return encoder_input.key in self._arriving
        known = self._tree.match(root, tokens).blocks
        return block_key(root, known, tokens, self._num_reusable(known)) in self._arriving

    def announce(self, sequence: CachedSequence, tokens: Ints, length: int) -> None:
        """Says what a sequence with `length` of its tokens computed will make findable next."""
        self.withdraw(sequence)
        if length < sequence.fork_length:
            sequence.fork_arrival = self._claim(_fork_key(sequence.encoder_input, tokens, sequence.fork_length))
        index = length // BLOCK_SIZE
        if sequence.encoder_input and not sequence.encoded:
            sequence.arrival = self._claim(sequence.encoder_input.key)
        elif len(tokens) // BLOCK_SIZE > index:
            sequence.arrival = self._claim(block_key(sequence.encoded, sequence.blocks, tokens, index))

    def withdraw(self, sequence: CachedSequence) -> None:
        self._arriving.discard(sequence.arrival)
        self._arriving.discard(sequence.fork_arrival)
        sequence.arrival = sequence.fork_arrival = None

    def publish(self, sequence: CachedSequence, tokens: Ints, length_before: int, length: int) -> bool:
        """Makes newly computed state findable. Returns whether some was there already, and took its place."""
        replaced = False
        if sequence.encoder_input and sequence.encoded and length_before == 0:
            encoded = sequence.encoded
            sequence.encoded = self._share(self._encoded, sequence.encoder_input.key, encoded)
            replaced = sequence.encoded is not encoded
        is_at_fork = length_before < length == sequence.fork_length
        for index in range(length_before // BLOCK_SIZE, blocks_for(length) if is_at_fork else length // BLOCK_SIZE):
            replaced |= self.publish_block(sequence, tokens[:length], index)
        if sequence.state and length > length_before and length in sequence.snapshot_at:
            sequence.state = self._share(self._snapshots, sequence.blocks[-1], sequence.state)
        return replaced

    def publish_block(self, sequence: CachedSequence, tokens: Ints, index: int) -> bool:
        """`tokens` are those that are computed. Returns whether an equal block was there, and took its place."""
        blocks, window_blocks, own = sequence.blocks, sequence.window_blocks, sequence.blocks[index]
        kept = self._tree.add(block_key(sequence.encoded, blocks, tokens, index), own)
        blocks[index] = self._switch(own, kept)
        if kept is not own and index + 1 < len(blocks):
            blocks[index + 1].parent = kept
        if index in window_blocks:
            window_blocks[index] = self._share(self._window_blocks, kept, window_blocks[index])
        return kept is not own

    def _claim(self, arrival: Hashable) -> Hashable | None:
        """Returns None if another sequence has announced it already."""
        if arrival in self._arriving:
            return None
        self._arriving.add(arrival)
        return arrival

    def _block_at_fork(self, root: Extent | None, known: list[Extent], tokens: Ints) -> Extent | None:
        """The partly full block that ends with these tokens, if every kind of state is there at its end."""
        index = len(tokens) // BLOCK_SIZE
        if index > len(known) or self._first_missing_from_window(known, index) is not None:
            return None
        block = self._tree.get(block_key(root, known, tokens, index))
        has_window = block in self._window_blocks or not self._layout.window
        return block if block in self._snapshots and has_window else None

    def _num_reusable(self, known: list[Extent]) -> int:
        count = len(known)
        while count:
            if self._layout.state_units and known[count - 1] not in self._snapshots:
                count -= 1
            elif (missing := self._first_missing_from_window(known, count)) is not None:
                count = missing
            else:
                break
        return count

    def _first_missing_from_window(self, known: list[Extent], count: int) -> int | None:
        """The first block of the window that is not cached. No shorter prefix that includes it is reusable."""
        if not self._layout.window:
            return None
        in_window = range(first_in_window(count * BLOCK_SIZE, self._layout.window), count)
        return next((index for index in in_window if known[index] not in self._window_blocks), None)

    def _share(self, index: dict[Key, Extent], key: Key, extent: Extent) -> Extent:
        if key not in index:
            index[key], extent.forget = extent, partial(index.pop, key)
        return self._switch(extent, index[key])

    def _switch(self, extent: Extent, kept: Extent) -> Extent:
        if kept is not extent:  # another sequence computed the same: one copy serves both
            self._pool.hold(kept)
            self._pool.release(extent)
        return kept


def _fork_key(encoder_input: EncoderInput | None, tokens: Ints, fork_length: int) -> Hashable:
    return "fork", encoder_input.key if encoder_input else None, tokens[:fork_length].tobytes()

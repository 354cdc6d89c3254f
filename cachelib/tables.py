"""Every sequence's lengths and pages as arrays that persist between steps, and the batches read from them."""

import numpy as np

from cachelib.arrays import Ints, grown, offsets_of
from cachelib.batch import NO_PAGE, Batch, EncoderInput, StatePages
from cachelib.layout import CacheLayout, blocks_for
from cachelib.pool import Extent
from cachelib.sequence import CachedSequence
from cachelib.tokens import TokenTable

NEVER = 1 << 40


class SequenceTables:
    """All arrays are by sequence id."""

    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        self.num_computed = np.zeros(0, np.int64)
        self.run_starts = np.zeros(0, np.int64)  # of the latest reservation
        self.ends = np.zeros(0, np.int64)  # computed and reserved tokens
        # The sequence can grow to this length within pages that are its alone. 0 while that is in doubt.
        self.writable_ends = np.zeros(0, np.int64)
        self.next_snapshots = np.zeros(0, np.int64)
        self._encoder_lengths = np.zeros(0, np.int64)
        self._pages = np.zeros((0, len(layout.groups), 0), np.int32)  # [ids, groups, blocks]
        self._states = np.zeros((0, layout.state_pages), np.int32)
        # For reservations that no batch has taken yet: states that are not overwritten, and new encoder inputs.
        self._state_moves: dict[int, tuple[Extent | None, list[Extent]]] = {}
        self._new_encoder_inputs: dict[int, EncoderInput] = {}
        num_full, num_window = layout.pages_per_block["full"], layout.pages_per_block["window"]
        self._full_groups = slice(num_full)
        self._window_groups = slice(num_full, num_full + num_window)
        self._cross_groups = slice(num_full + num_window, None)

    def make_room(self, sequence: int, num_blocks: int = 0) -> None:
        size = sequence + 1
        if size > len(self.ends):
            self.num_computed = grown(self.num_computed, size)
            self.run_starts = grown(self.run_starts, size)
            self.ends = grown(self.ends, size)
            self.writable_ends = grown(self.writable_ends, size)
            self.next_snapshots = grown(self.next_snapshots, size)
            self._encoder_lengths = grown(self._encoder_lengths, size)
            self._states = grown(self._states, size)
        if size > len(self._pages) or num_blocks > self._pages.shape[2]:
            self._pages = grown(self._pages, size, 0, num_blocks)

    def start(self, sequence: int, length: int, pages: Ints) -> None:
        """`pages` is [blocks, groups of full attention]."""
        self.make_room(sequence, blocks_for(length))
        self.num_computed[sequence] = self.ends[sequence] = length
        self.writable_ends[sequence] = 0
        self._pages[sequence, self._full_groups, : len(pages)] = pages.T
        if self._layout.window:
            self._pages[sequence, self._window_groups, : len(pages)] = NO_PAGE

    def copy(self, parent: int, child: int) -> None:
        self.make_room(child)
        self.writable_ends[parent] = 0
        for column in (self.num_computed, self.ends, self.writable_ends, self.next_snapshots, self._encoder_lengths):
            column[child] = column[parent]
        self._pages[child] = self._pages[parent]

    def clear(self, sequence: int) -> None:
        self.num_computed[sequence] = self.ends[sequence] = self.writable_ends[sequence] = 0
        self.forget_reservation(sequence)

    def forget_reservation(self, sequence: int) -> None:
        self._state_moves.pop(sequence, None)
        self._new_encoder_inputs.pop(sequence, None)

    def write_blocks(self, sequence: int, cached: CachedSequence, first: int) -> None:
        """Writes the sequence's pages from block number `first` on."""
        if len(cached.blocks) > self._pages.shape[2]:
            self.make_room(sequence, len(cached.blocks))
        for index in range(first, len(cached.blocks)):
            self._pages[sequence, self._full_groups, index] = cached.blocks[index].pages
            if window_block := cached.window_blocks.get(index):
                self._pages[sequence, self._window_groups, index] = window_block.pages

    def drop_window_blocks(self, sequence: int, indices: list[int]) -> None:
        self._pages[sequence, self._window_groups, indices] = NO_PAGE

    def write_cross_pages(self, sequence: int, cached: CachedSequence) -> None:
        if cached.encoder_input and cached.encoded:
            num_blocks = blocks_for(cached.encoder_input.length)
            self.make_room(sequence, num_blocks)
            by_block = np.reshape(cached.encoded.pages, (num_blocks, -1))
            self._pages[sequence, self._cross_groups, :num_blocks] = by_block.T
            self._encoder_lengths[sequence] = cached.encoder_input.length
            if cached.is_encoding:
                self._new_encoder_inputs[sequence] = cached.encoder_input

    def write_state(self, sequence: int, cached: CachedSequence) -> None:
        if cached.state:
            self._states[sequence] = cached.state.pages

    def write_next_snapshot(self, sequence: int, cached: CachedSequence) -> None:
        end = self.ends.item(sequence)
        self.next_snapshots[sequence] = next((length for length in cached.snapshot_at if length > end), NEVER)

    def move_state(self, sequence: int, before: Extent | None, after: list[Extent]) -> None:
        self._state_moves[sequence] = before, after

    def take_batch(self, sequences: Ints, tokens: TokenTable) -> Batch:
        starts, ends = self.run_starts[sequences], self.ends[sequences]
        encoder_lengths, longest = None, ends.max()
        if self._layout.pages_per_block["cross"]:
            encoder_lengths = self._encoder_lengths[sequences]
            longest = max(longest, encoder_lengths.max())
        new_encoder_inputs = {
            place: self._new_encoder_inputs.pop(sequence)
            for place, sequence in _among(sequences, list(self._new_encoder_inputs))
        }
        return Batch(
            starts=starts,
            counts=ends - starts,
            tokens=tokens.read(sequences, starts, ends - starts),
            block_tables=self._pages[sequences, :, : blocks_for(longest)],
            states=self._take_states(sequences) if self._layout.state_units else None,
            encoder_lengths=encoder_lengths,
            new_encoder_inputs=new_encoder_inputs,
        )

    def _take_states(self, sequences: Ints) -> StatePages:
        before, num_after = self._states[sequences], np.ones(len(sequences), np.int64)
        moves = {
            place: self._state_moves.pop(sequence) for place, sequence in _among(sequences, list(self._state_moves))
        }
        for place, (_, new_states) in moves.items():
            num_after[place] = len(new_states)
        after, offsets = before.repeat(num_after, axis=0), offsets_of(num_after)
        for place, (old_state, new_states) in moves.items():
            before[place] = old_state.pages if old_state else NO_PAGE
            after[offsets[place] : offsets[place + 1]] = [state.pages for state in new_states]
        return StatePages(before, num_after, after)


def _among(sequences: Ints, wanted: list[int]) -> list[tuple[int, int]]:
    """The place and id of each wanted sequence."""
    if not wanted:
        return []
    places = np.flatnonzero(np.isin(sequences, wanted))
    return list(zip(places.tolist(), sequences[places].tolist(), strict=True))

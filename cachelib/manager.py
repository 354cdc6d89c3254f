"""The one owner of every sequence's computed length, KV cache and recurrent state."""

from collections.abc import Sequence

import numpy as np

from cachelib.arrays import Bools, Ints, num_equal_leading
from cachelib.batch import Batch, EncoderInput, ImageInput
from cachelib.images import ImageTable
from cachelib.layout import BLOCK_SIZE
from cachelib.pool import PagePool
from cachelib.reuse import ReuseIndex
from cachelib.sequence import CachedSequence
from cachelib.storage import PagedStorage
from cachelib.tables import SequenceTables
from cachelib.tokens import TokenTable

IntsLike = Ints | Sequence[int]


class CacheFullError(Exception):
    """A reservation needs more pages than are free."""


class CacheManager:
    """Keeps every kind of state behind `open`, `reserve`, `commit`, `fork` and `free`.

    A sequence is an id of the token table. A step within a block changes only arrays, for all sequences at once;
    pages change hands, one sequence at a time, only at a block's borders.

    Invariants:
    - An extent that is findable for reuse is computed, and is never written again.
    - An extent that a reservation will write has one holder, and is not findable.
    """

    def __init__(self, storage: PagedStorage, tokens: TokenTable, *, prefix_sharing: bool = True) -> None:
        self.storage, self.layout, self.tokens = storage, storage.layout, tokens
        self._prefix_sharing = prefix_sharing
        self.reset()

    def __contains__(self, sequence: int) -> bool:
        return sequence in self._open

    @property
    def num_pages(self) -> int:
        return self.storage.num_pages

    @property
    def num_free_pages(self) -> int:
        return self._pool.num_free

    @property
    def num_computed(self) -> Ints:
        """The number of computed tokens, by id. It is 0 for a sequence that is not open."""
        self._tables.make_room(len(self.tokens.lengths) - 1)
        return self._tables.num_computed

    @property
    def ends(self) -> Ints:
        """The number of computed and reserved tokens, by id. It is valid only for open sequences."""
        return self._tables.ends

    @property
    def next_snapshots(self) -> Ints:
        """By id, the length that a reservation should not pass, since snapshots are taken between steps."""
        return self._tables.next_snapshots

    def reset(self) -> None:
        """Forgets every sequence and every prefix."""
        self._open: dict[int, CachedSequence] = {}
        self._pool = PagePool(self.num_pages)
        self._index = ReuseIndex(self.layout, self._pool)
        self._tables = SequenceTables(self.layout)
        self._images = ImageTable(self.tokens, is_bidirectional=self.layout.has_bidirectional_images)

    def open(
        self,
        sequence: int,
        max_reused: int = 0,
        encoder_input: EncoderInput | None = None,
        shared: int = 0,
        images: Sequence[ImageInput] = (),
        fork_length: int = 0,
    ) -> None:
        """Starts a sequence at the longest computed prefix of its first `max_reused` tokens.

        `shared` is the length of its common prefix with the next sequence. Recurrent state gets a snapshot at the
        last block boundary in that prefix. Other sequences branch off at `fork_length`, and can start exactly there.
        """
        tokens = self._images.prefix_key(sequence, images)
        if not self._prefix_sharing:
            shared = fork_length = 0
        fork_length = min(fork_length, max_reused)
        cached, length, pages = self._index.find(tokens[:max_reused], encoder_input, shared, fork_length)
        self._hold(sequence, cached)
        self._images.add(sequence, images)
        self._tables.start(sequence, length, pages)
        self._tables.write_blocks(sequence, cached, min(cached.window_blocks, default=len(pages)))
        self._tables.write_cross_pages(sequence, cached)
        self._tables.write_next_snapshot(sequence, cached)
        if self._prefix_sharing:
            self._index.announce(cached, tokens, length)

    def is_arriving(
        self,
        sequence: int,
        max_reused: int,
        encoder_input: EncoderInput | None = None,
        images: Sequence[ImageInput] = (),
        fork_length: int = 0,
    ) -> bool:
        """Whether `open` would reuse more once another sequence has gone on."""
        tokens = self._images.prefix_key(sequence, images)[:max_reused]
        return self._index.is_arriving(tokens, encoder_input, min(fork_length, max_reused))

    def num_shared(
        self, first: int, first_images: Sequence[ImageInput], second: int, second_images: Sequence[ImageInput]
    ) -> int:
        """The length of two sequences' common prefix. They need not be open."""
        images = self._images
        return num_equal_leading(images.prefix_key(first, first_images), images.prefix_key(second, second_images))

    def image_cut_by(self, sequence: int, end: int) -> ImageInput | None:
        """A reservation may not end inside an image with bidirectional attention."""
        return self._images.cut_by(sequence, end)

    def num_reserved(self, sequences: Ints) -> Ints:
        num_computed = self.num_computed[sequences]
        return self.ends[sequences] - num_computed

    def num_to_encode(self, sequence: int) -> int:
        """The number of positions that the encoder must compute for this sequence's reservation."""
        cached = self._cached(sequence)
        return cached.encoder_input.length if cached.encoder_input and cached.is_encoding else 0

    def pages_needed(self, sequence: int, count: int, num_guesses: int = 0) -> int:
        """How many free pages reserving `count` more tokens would use up."""
        return self._cached(sequence).pages_needed(self.ends.item(sequence), count, num_guesses)

    def reserve(self, sequences: IntsLike, counts: IntsLike, num_guesses: IntsLike | None = None) -> Batch:
        """Makes room for the tokens after those that each sequence has, committed or reserved.

        The last `num_guesses` of them may be rolled back. Recurrent state can go back no further.
        """
        guesses = [0] * len(counts) if num_guesses is None else num_guesses
        for sequence, count, guessed in zip(sequences, counts, guesses, strict=True):
            if not self.try_reserve(int(sequence), int(count), int(guessed)):
                raise CacheFullError(f"{self.num_free_pages} free pages cannot take {count} tokens")
        return self.take_batch(np.asarray(sequences))

    def reserve_in_place(self, sequences: Ints, counts: Ints, num_guesses: Ints) -> Bools:
        """Reserves for all the sequences that need no page for it, and says which those are."""
        tables = self._tables
        starts = tables.ends[sequences]
        has_room: Bools = starts + counts <= tables.writable_ends[sequences]
        if self.layout.state_units:
            has_room &= num_guesses == 0
        tables.run_starts[sequences] = starts
        tables.ends[sequences] = np.where(has_room, starts + counts, starts)
        return has_room

    def try_reserve(self, sequence: int, count: int, num_guesses: int = 0) -> bool:
        """False, with nothing changed, if too few pages are free."""
        cached, tables = self._cached(sequence), self._tables
        start = tables.ends.item(sequence)
        if count < 1:
            raise ValueError("reserve at least one token")
        if cached.pages_needed(start, count, num_guesses) > self._pool.num_free:
            return False
        needs_encoding = cached.encoder_input and not cached.encoded
        cached.grow(start, count)
        tables.run_starts[sequence], tables.ends[sequence] = start, start + count
        tables.write_blocks(sequence, cached, start // BLOCK_SIZE)
        if needs_encoding:
            tables.write_cross_pages(sequence, cached)
        if self.layout.state_units:
            tables.move_state(sequence, cached.state, cached.grow_states(start, count, num_guesses))
            tables.write_state(sequence, cached)
        if cached.snapshot_at:
            tables.write_next_snapshot(sequence, cached)
        needs_settling = cached.earlier_states or cached.is_encoding or start < cached.fork_length
        tables.writable_ends[sequence] = 0 if needs_settling else len(cached.blocks) * BLOCK_SIZE
        return True

    def take_batch(self, sequences: Ints) -> Batch:
        """Returns the batch of each sequence's latest reservation. Run it before reserving more."""
        if copies := self._pool.copies:
            self.storage.copy_pages(list(copies.values()), list(copies))
            copies.clear()
        return self._images.describe(sequences, self._tables.take_batch(sequences, self.tokens))

    def commit(self, sequences: IntsLike, counts: IntsLike) -> None:
        """Keeps the first `counts` reserved tokens of each sequence, which have been run, and drops the rest."""
        tables, sequences = self._tables, np.asarray(sequences)
        before, ends = tables.num_computed[sequences], tables.ends[sequences]
        lengths = before + counts
        if ((lengths < before) | (lengths > ends)).any():
            raise ValueError(f"cannot commit {counts} of {ends - before} reserved tokens")
        needs_settling = (lengths < ends) | (ends > tables.writable_ends[sequences])
        needs_settling |= lengths // BLOCK_SIZE > before // BLOCK_SIZE
        for place in np.flatnonzero(needs_settling).tolist():
            self._settle(sequences.item(place), before.item(place), lengths.item(place), ends.item(place))
        tables.num_computed[sequences] = lengths

    def fork(self, parent: int, child: int) -> None:
        """`child` shares the parent's KV cache and recurrent state. No page is taken until one of them grows."""
        cached = self._cached(parent)
        if self.ends[parent] > self.num_computed[parent]:
            raise ValueError("commit a sequence before forking it")
        self._hold(child, cached.copy())
        self._tables.copy(parent, child)
        self._images.add(child, self._images[parent])

    def free(self, sequence: int, will_continue: bool = False) -> None:
        """Ends a sequence. What it made findable stays reusable until its room is needed.

        If another sequence `will_continue` it, so does its last block, though that is not full.
        """
        cached, length = self._cached(sequence), self.num_computed.item(sequence)
        has_tail = will_continue and self._prefix_sharing and length % BLOCK_SIZE and self.ends[sequence] == length
        if has_tail and cached.blocks[-1].forget is None:
            tokens = self._images.prefix_key(sequence, self._images[sequence])
            self._index.publish_block(cached, tokens[:length], length // BLOCK_SIZE)
        del self._open[sequence]
        self._index.withdraw(cached)
        self._tables.clear(sequence)
        self._images.remove(sequence)
        for extent in cached.held:
            self._pool.release(extent)

    def _cached(self, sequence: int) -> CachedSequence:
        if sequence not in self._open:
            raise ValueError("this sequence was freed, or the cache was reset")
        return self._open[sequence]

    def _hold(self, sequence: int, cached: CachedSequence) -> None:
        if sequence in self._open:
            raise ValueError("this sequence is open already")
        for extent in cached.held:
            self._pool.hold(extent)
        self._open[sequence] = cached

    def _settle(self, sequence: int, length_before: int, length: int, end: int) -> None:
        """The part of a commit in which pages change hands."""
        cached, tables = self._cached(sequence), self._tables
        cached.truncate(length, end)
        tables.ends[sequence] = length
        tables.forget_reservation(sequence)
        if self._prefix_sharing:
            tokens = self._images.prefix_key(sequence, self._images[sequence])
            if self._index.publish(cached, tokens, length_before, length) or self.layout.window:
                tables.write_blocks(sequence, cached, length_before // BLOCK_SIZE)
                tables.write_cross_pages(sequence, cached)
            self._index.announce(cached, tokens, length)
        if self.layout.window:
            tables.drop_window_blocks(sequence, cached.slide_window(length))
        if self.layout.state_units:
            tables.write_state(sequence, cached)
        if cached.snapshot_at:
            tables.write_next_snapshot(sequence, cached)
        # What was just written is this sequence's alone. After a whole rollback, its last block or state may not be.
        # Up to the fork every commit must come here, and at the fork the last block is shared.
        is_writable = length > max(length_before, cached.fork_length)
        tables.writable_ends[sequence] = len(cached.blocks) * BLOCK_SIZE if is_writable else 0

"""The one owner of every sequence's length and state."""

from collections.abc import Hashable, Sequence

from cachelib.layout import BLOCK_SIZE, blocks_for
from cachelib.pool import Extent, PagePool
from cachelib.reuse import ReuseIndex, first_in_window
from cachelib.sequence import DROPPED, CachedSequence, Segment, Source
from cachelib.storage import PagedStorage


class CacheFullError(Exception):
    """A reservation needs more pages than are free. Nothing was changed."""


class CacheManager:
    """Keeps every kind of state behind `open`, `reserve`, `commit`, `fork` and `free`.

    Invariants:
    - An extent that is findable for reuse is computed, and is never written again.
    - An extent that a reservation will write has one holder, and is not findable.
    """

    def __init__(self, storage: PagedStorage, *, prefix_sharing: bool = True) -> None:
        self.storage, self.layout = storage, storage.layout
        self._prefix_sharing = prefix_sharing
        self._open: set[CachedSequence] = set()
        self.reset()

    @property
    def num_pages(self) -> int:
        return self.storage.num_pages

    @property
    def num_free_pages(self) -> int:
        return self._pool.num_free

    def reset(self) -> None:
        """Forgets every sequence and every prefix. Earlier handles can no longer be used."""
        self._open.clear()
        self._pool = PagePool(self.num_pages)
        self._index = ReuseIndex(self.layout, self._pool)
        self._arriving: dict[Hashable, CachedSequence] = {}

    def open(self, tokens: Sequence[int] = (), source: Source | None = None, shared: int = 0) -> CachedSequence:
        """Starts a sequence at the longest prefix of `tokens` that is already computed.

        `shared` says how many of the tokens the next sequence has too: a place for a snapshot.
        """
        return self._hold(self._index.find(tokens, source, shared if self._prefix_sharing else 0))

    def is_arriving(self, tokens: Sequence[int], source: Source | None = None) -> bool:
        """Whether `open` would reuse more once the current reservations are committed."""
        return bool(self._arriving) and self._index.next_key(tokens, source) in self._arriving

    def longest_run(self, sequence: CachedSequence, wanted: int) -> int:
        """How many of `wanted` tokens to reserve at once: a snapshot is taken between steps."""
        start = len(sequence.tokens)
        return min([wanted, *(length - start for length in sequence.snapshot_at if length > start)])

    def pages_needed(self, sequence: CachedSequence, num_tokens: int, guesses: int = 0) -> int:
        """How many free pages reserving `num_tokens` more would use up."""
        layout = self.layout
        count = (blocks_for(len(sequence.tokens) + num_tokens) - len(sequence.blocks)) * layout.growth_pages
        if len(sequence.tokens) % BLOCK_SIZE:
            # Copying a block that nobody else holds frees the original.
            tails = (sequence.blocks[-1], sequence.recent.get(len(sequence.blocks) - 1))
            count += sum(len(tail.pages) for tail in tails if tail and tail.holders > 1)
        if layout.state_units:
            overwritten = self._can_overwrite_state(sequence, num_tokens, guesses)
            count += (min(guesses + 1, num_tokens) - overwritten) * layout.state_pages
        if sequence.source and not sequence.encoded:
            count += blocks_for(sequence.source.length) * layout.pages_per_block["source"]
        return count

    def can_reserve(self, sequence: CachedSequence, num_tokens: int, guesses: int = 0) -> bool:
        return self.pages_needed(sequence, num_tokens, guesses) <= self.num_free_pages

    def reserve(self, sequence: CachedSequence, tokens: Sequence[int], guesses: int = 0) -> Segment:
        """Makes room for `tokens` after those the sequence has, committed or reserved.

        The last `guesses` of them may be rolled back. Recurrent state can go back no further.
        """
        self._require_open(sequence)
        if not tokens:
            raise ValueError("reserve at least one token")
        if not self.can_reserve(sequence, len(tokens), guesses):
            raise CacheFullError(f"{self.num_free_pages} free pages cannot take {len(tokens)} tokens")
        self._withdraw_arrival(sequence)
        start = len(sequence.tokens)
        self._reserve_blocks(sequence, start + len(tokens))
        state_before = sequence.states.get(start)
        states_after = self._reserve_states(sequence, len(tokens), guesses)
        must_encode = self._reserve_source(sequence)
        sequence.tokens.extend(tokens)
        if self._prefix_sharing and (key := self._index.arriving_key(sequence)) is not None:
            self._arriving.setdefault(key, sequence)
        return Segment(
            tokens=tokens,
            start=start,
            tables=self._tables(sequence),
            source=sequence.source,
            must_encode=must_encode,
            state_before=state_before.pages if state_before else None,
            states_after=tuple(state.pages for state in states_after),
        )

    def commit(self, sequence: CachedSequence, num_tokens: int) -> None:
        """Keeps the first `num_tokens` reserved tokens, which have been run, and drops the rest."""
        self._require_open(sequence)
        length_before, length = sequence.length, sequence.length + num_tokens
        if not 0 <= num_tokens <= sequence.num_reserved:
            raise ValueError(f"cannot commit {num_tokens} of {sequence.num_reserved} reserved tokens")
        if self.layout.state_units and length and length not in sequence.states:
            raise ValueError("recurrent state rolls back only over tokens that were reserved as guesses")
        self._withdraw_arrival(sequence)
        self._truncate(sequence, length)
        if self._prefix_sharing:
            self._index.publish(sequence, length_before)
        if self.layout.window:
            first = first_in_window(length, self.layout.window)
            self._release(sequence.recent, [index for index in sequence.recent if index < first])

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        """A second sequence with the same past. Takes no page until one of them is extended."""
        self._require_open(sequence)
        if sequence.num_reserved:
            raise ValueError("commit a sequence before forking it")
        return self._hold(sequence.copy())

    def free(self, sequence: CachedSequence) -> None:
        """Ends a sequence. What it made findable stays reusable until its room is needed."""
        self._require_open(sequence)
        self._withdraw_arrival(sequence)
        self._open.remove(sequence)
        for extent in sequence.extents:
            self._pool.release(extent)

    def _hold(self, sequence: CachedSequence) -> CachedSequence:
        for extent in sequence.extents:
            self._pool.hold(extent)
        self._open.add(sequence)
        return sequence

    def _require_open(self, sequence: CachedSequence) -> None:
        if sequence not in self._open:
            raise ValueError("this sequence was freed, or the cache was reset")

    def _withdraw_arrival(self, sequence: CachedSequence) -> None:
        if sequence.num_reserved and self._arriving.get(key := self._index.arriving_key(sequence)) is sequence:
            del self._arriving[key]

    def _reserve_blocks(self, sequence: CachedSequence, end: int) -> None:
        if len(sequence.tokens) % BLOCK_SIZE:
            sequence.blocks[-1] = self._writable(sequence.blocks[-1])
            if (tail := len(sequence.blocks) - 1) in sequence.recent:
                sequence.recent[tail] = self._writable(sequence.recent[tail])
        for index in range(len(sequence.blocks), blocks_for(end)):
            sequence.blocks.append(self._pool.allocate(self.layout.pages_per_block["full"]))
            if self.layout.window:
                sequence.recent[index] = self._pool.allocate(self.layout.pages_per_block["window"])

    def _writable(self, extent: Extent) -> Extent:
        if extent.is_exclusive:
            return extent
        self._pool.release(extent)  # first, so that a full cache can evict it and write in place
        copy = self._pool.allocate(len(extent.pages))
        self.storage.copy_pages(extent.pages, copy.pages)
        return copy

    def _can_overwrite_state(self, sequence: CachedSequence, num_tokens: int, guesses: int) -> bool:
        state = sequence.states.get(len(sequence.tokens))
        return guesses < num_tokens and state is not None and state.is_exclusive

    def _reserve_states(self, sequence: CachedSequence, num_tokens: int, guesses: int) -> list[Extent]:
        """One for each length that a commit may choose."""
        if not self.layout.state_units:
            return []
        start, count = len(sequence.tokens), min(guesses + 1, num_tokens)
        states = [sequence.states.pop(start)] if self._can_overwrite_state(sequence, num_tokens, guesses) else []
        states += [self._pool.allocate(self.layout.state_pages) for _ in range(count - len(states))]
        sequence.states.update(enumerate(states, start + num_tokens - count + 1))
        return states

    def _reserve_source(self, sequence: CachedSequence) -> bool:
        if sequence.source is None or sequence.encoded:
            return False
        count = blocks_for(sequence.source.length) * self.layout.pages_per_block["source"]
        sequence.encoded, sequence.is_encoding = self._pool.allocate(count), True
        return True

    def _truncate(self, sequence: CachedSequence, length: int) -> None:
        sequence.length = length
        del sequence.tokens[length:]
        self._release(sequence.states, [seen for seen in sequence.states if seen != length])
        while len(sequence.blocks) > blocks_for(length):
            self._pool.release(sequence.blocks.pop())
            self._release(sequence.recent, [len(sequence.blocks)] if self.layout.window else [])
        if sequence.encoded and sequence.is_encoding and length == 0:  # nothing says that the encoder ran
            self._pool.release(sequence.encoded)
            sequence.encoded = None
        sequence.is_encoding = False

    def _release(self, extents: dict[int, Extent], keys: list[int]) -> None:
        for key in keys:
            self._pool.release(extents.pop(key))

    def _tables(self, sequence: CachedSequence) -> tuple[tuple[int, ...], ...]:
        tables = list(zip(*[block.pages for block in sequence.blocks], strict=True))
        dropped = (DROPPED,) * (len(sequence.blocks) - len(sequence.recent))
        tables += (dropped + table for table in zip(*[block.pages for block in sequence.recent.values()], strict=True))
        if sequence.encoded:
            count = self.layout.pages_per_block["source"]
            tables += (sequence.encoded.pages[group::count] for group in range(count))
        return tuple(tables)

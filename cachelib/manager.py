"""The one owner of every sequence's length and blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cachelib.blocks import BlockPool
from cachelib.layout import BLOCK_SIZE, blocks_for
from cachelib.prefix import BlockKey, PrefixTree, block_key
from cachelib.storage import PagedStorage


class CacheFullError(Exception):
    """A reservation needs more blocks than are free. Nothing was changed."""


@dataclass(eq=False)
class CachedSequence:
    """A handle to one sequence's cache. Only the manager changes it."""

    tokens: list[int] = field(default_factory=list)  # committed, then reserved
    blocks: list[int] = field(default_factory=list)
    length: int = 0  # committed tokens

    @property
    def num_reserved(self) -> int:
        return len(self.tokens) - self.length


@dataclass(frozen=True)
class Segment:
    """Tokens to run for one sequence, at positions `start` onwards."""

    tokens: Sequence[int]
    start: int
    blocks: tuple[int, ...]  # the sequence's whole table, with room for these tokens

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class CacheManager:
    """Pages, shares and reuses the cache behind `open`, `reserve`, `commit`, `fork` and `free`.

    Invariants:
    - A block in the prefix tree is full, computed, and never written again.
    - A block that holds reserved tokens has one holder and is not in the tree.
    """

    def __init__(self, storage: PagedStorage, *, prefix_sharing: bool = True) -> None:
        self.storage = storage
        self._prefix_sharing = prefix_sharing
        self._open: set[CachedSequence] = set()
        self.reset()

    @property
    def num_blocks(self) -> int:
        return self.storage.num_blocks

    @property
    def num_free_blocks(self) -> int:
        return self._pool.num_free

    def reset(self) -> None:
        """Forgets every sequence and every prefix. Earlier handles can no longer be used."""
        self._open.clear()
        self._tree = PrefixTree()
        self._pool = BlockPool(self.num_blocks, self._tree)
        # The first block that each open reservation will complete.
        self._arriving: dict[BlockKey, CachedSequence] = {}

    def open(self, tokens: Sequence[int] = ()) -> CachedSequence:
        """Starts a sequence at the longest prefix of `tokens` that is already computed."""
        blocks, length = self._tree.match(tokens)
        return self._hold(list(tokens[:length]), blocks)

    def is_arriving(self, tokens: Sequence[int]) -> bool:
        """Whether `open(tokens)` would reuse more once the current reservations are committed."""
        if not self._arriving:
            return False
        blocks = self._tree.whole_blocks(tokens)
        return block_key(blocks, tokens, len(blocks)) in self._arriving

    def blocks_needed(self, sequence: CachedSequence, num_tokens: int) -> int:
        """How many free blocks reserving `num_tokens` more would use up."""
        if num_tokens == 0:
            return 0
        growth = blocks_for(len(sequence.tokens) + num_tokens) - len(sequence.blocks)
        # Copying a block that nobody else holds frees the original.
        return growth + (self._must_copy_tail(sequence) and self._pool.holders(sequence.blocks[-1]) > 1)

    def can_reserve(self, sequence: CachedSequence, num_tokens: int) -> bool:
        return self.blocks_needed(sequence, num_tokens) <= self.num_free_blocks

    def reserve(self, sequence: CachedSequence, tokens: Sequence[int]) -> Segment:
        """Makes room for `tokens` after those the sequence has, committed or reserved."""
        self._require_open(sequence)
        if not self.can_reserve(sequence, len(tokens)):
            raise CacheFullError(f"{self.num_free_blocks} free blocks cannot take {len(tokens)} tokens")
        if tokens and self._must_copy_tail(sequence):
            self._copy_tail(sequence)
        start = len(sequence.tokens)
        sequence.tokens.extend(tokens)
        while len(sequence.blocks) < blocks_for(len(sequence.tokens)):
            sequence.blocks.append(self._pool.allocate())
        if key := self._first_completed_block(sequence):
            self._arriving.setdefault(key, sequence)
        return Segment(tokens, start, tuple(sequence.blocks))

    def commit(self, sequence: CachedSequence, num_tokens: int) -> None:
        """Keeps the first `num_tokens` reserved tokens, which have been run, and drops the rest."""
        self._require_open(sequence)
        if not 0 <= num_tokens <= sequence.num_reserved:
            raise ValueError(f"cannot commit {num_tokens} of {sequence.num_reserved} reserved tokens")
        key = self._first_completed_block(sequence)
        if key and self._arriving.get(key) is sequence:
            del self._arriving[key]
        first_unpublished = sequence.length // BLOCK_SIZE
        sequence.length += num_tokens
        self._truncate(sequence, sequence.length)
        if self._prefix_sharing:
            for index in range(first_unpublished, sequence.length // BLOCK_SIZE):
                self._publish(sequence, index)

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        """A second sequence with the same past. Takes no block until one of them is extended."""
        self._require_open(sequence)
        if sequence.num_reserved:
            raise ValueError("commit a sequence before forking it")
        return self._hold(list(sequence.tokens), list(sequence.blocks))

    def free(self, sequence: CachedSequence) -> None:
        """Ends a sequence. Its full blocks stay reusable until their room is needed."""
        self.commit(sequence, 0)
        sequence.length = 0
        self._truncate(sequence, 0)
        self._open.remove(sequence)

    def _hold(self, tokens: list[int], blocks: list[int]) -> CachedSequence:
        for block in blocks:
            self._pool.hold(block)
        sequence = CachedSequence(tokens, blocks, len(tokens))
        self._open.add(sequence)
        return sequence

    def _require_open(self, sequence: CachedSequence) -> None:
        if sequence not in self._open:
            raise ValueError("this sequence was freed, or the cache was reset")

    def _must_copy_tail(self, sequence: CachedSequence) -> bool:
        if len(sequence.tokens) % BLOCK_SIZE == 0:
            return False
        tail = sequence.blocks[-1]
        return self._pool.holders(tail) > 1 or tail in self._tree

    def _copy_tail(self, sequence: CachedSequence) -> None:
        original = sequence.blocks[-1]
        self._pool.release(original)  # first, so that a full cache can evict it and write in place
        sequence.blocks[-1] = self._pool.allocate()
        if sequence.blocks[-1] != original:
            self.storage.copy_block(original, sequence.blocks[-1])

    def _first_completed_block(self, sequence: CachedSequence) -> BlockKey | None:
        index = sequence.length // BLOCK_SIZE
        if self._prefix_sharing and len(sequence.tokens) // BLOCK_SIZE > index:
            return block_key(sequence.blocks, sequence.tokens, index)
        return None

    def _truncate(self, sequence: CachedSequence, length: int) -> None:
        del sequence.tokens[length:]
        while len(sequence.blocks) > blocks_for(length):
            self._pool.release(sequence.blocks.pop())

    def _publish(self, sequence: CachedSequence, index: int) -> None:
        own = sequence.blocks[index]
        kept = self._tree.add(block_key(sequence.blocks, sequence.tokens, index), own)
        if kept != own:  # another sequence computed the same tokens: one copy serves both
            self._pool.hold(kept)
            self._pool.release(own)
            sequence.blocks[index] = kept

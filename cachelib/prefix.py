"""The radix tree for prefix caching. Blocks are keyed by their tokens, and only a leaf may be partly full."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cachelib.arrays import Ints, num_equal_leading
from cachelib.layout import BLOCK_SIZE
from cachelib.pool import Extent
from cachelib.tokens import TOKEN_BYTES

# What this block follows (a block, an encoder's output, or nothing), and its tokens.
BlockKey = tuple[Extent | None, bytes]


class Match(NamedTuple):
    blocks: list[Extent]
    pages: "array[int]"  # those of all the blocks, concatenated


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def block_key(root: Extent | None, blocks: Sequence[Extent], tokens: Ints, index: int) -> BlockKey:
    """The key of a sequence's block number `index`."""
    return blocks[index - 1] if index else root, tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE].tobytes()


class PrefixTree:
    """Keys are the tokens themselves, not hashes of them, so a hit is never a collision."""

    def __init__(self) -> None:
        self._blocks: dict[BlockKey, Extent] = {}
        self._children: dict[Extent | None, list[bytes]] = {}  # sorted
        # Rows arrive sorted by their tokens, so each search starts where it parts from the last.
        self._last_root: Extent | None = None
        self._last_tokens: Ints = np.zeros(0, np.int32)
        self._last_match = Match([], array("i"))

    def add(self, key: BlockKey, block: Extent) -> Extent:
        """Returns the block that holds these tokens: `block`, unless another got there first."""
        kept = self._blocks.setdefault(key, block)
        if kept is block:
            block.forget = partial(self._remove, key)
            insort(self._children.setdefault(key[0], []), key[1])
        return kept

    def get(self, key: BlockKey) -> Extent | None:
        return self._blocks.get(key)

    def match(self, root: Extent | None, tokens: Ints) -> Match:
        """The known whole blocks that `tokens` begin with. The caller must not change the result."""
        blocks, pages = self._resume_last_match(root, tokens)
        whole = tokens[: len(tokens) // BLOCK_SIZE * BLOCK_SIZE]
        while block := self._blocks.get(block_key(root, blocks, whole, len(blocks))):
            blocks.append(block)
            pages.extend(block.pages)
        self._last_root, self._last_match = root, Match(blocks, pages)
        self._last_tokens = tokens[: len(blocks) * BLOCK_SIZE].copy()
        return self._last_match

    def closest(self, key: BlockKey) -> tuple[Extent | None, int]:
        """The parent's child that has the longest common prefix with these tokens, and that prefix's length."""
        parent, tokens = key
        siblings = self._children.get(parent, [])
        # In sorted order, the longest common prefix is with one of the two neighbours.
        index = bisect_left(siblings, tokens)
        best, best_count = None, 0
        for sibling in siblings[max(index - 1, 0) : index + 1]:
            if (count := common_prefix_length(tokens, sibling) // TOKEN_BYTES) > best_count:
                best, best_count = self._blocks[parent, sibling], count
        return best, best_count

    def _resume_last_match(self, root: Extent | None, tokens: Ints) -> Match:
        blocks, pages = self._last_match
        count = num_equal_leading(tokens, self._last_tokens) // BLOCK_SIZE if root is self._last_root else 0
        while count and blocks[count - 1].forget is None:  # evicted since; its parent goes only after it
            count -= 1
        num_pages = count * len(blocks[0].pages) if count else 0
        return Match(blocks[:count], pages[:num_pages])

    def _remove(self, key: BlockKey) -> None:
        parent, tokens = key
        block = self._blocks.pop(key)
        assert block not in self._children, "only a leaf can be removed"
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, tokens)]
        if not siblings:
            del self._children[parent]

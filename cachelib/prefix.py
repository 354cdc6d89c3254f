"""A tree of full blocks, keyed by their tokens, that finds the longest computed prefix."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from functools import partial

from cachelib.layout import BLOCK_SIZE
from cachelib.pool import Extent

BlockTokens = tuple[int, ...]
# What this block follows (a block, an encoder's output, or nothing), and its tokens.
BlockKey = tuple[Extent | None, BlockTokens]


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def block_key(root: Extent | None, blocks: Sequence[Extent], tokens: Sequence[int], index: int) -> BlockKey:
    """The key of a sequence's block number `index`."""
    return blocks[index - 1] if index else root, tuple(tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])


class PrefixTree:
    """Keys are the tokens themselves, not hashes of them, so a hit is never a collision."""

    def __init__(self) -> None:
        self._blocks: dict[BlockKey, Extent] = {}
        self._children: dict[Extent | None, list[BlockTokens]] = {}  # sorted

    def add(self, key: BlockKey, block: Extent) -> Extent:
        """Returns the block that holds these tokens: `block`, unless another got there first."""
        if key not in self._blocks:
            self._blocks[key], block.forget = block, partial(self._remove, key)
            insort(self._children.setdefault(key[0], []), key[1])
        return self._blocks[key]

    def whole_blocks(self, root: Extent | None, tokens: Sequence[int]) -> list[Extent]:
        blocks: list[Extent] = []
        while block := self._blocks.get(block_key(root, blocks, tokens, len(blocks))):
            blocks.append(block)
        return blocks

    def closest(self, key: BlockKey) -> tuple[Extent | None, int]:
        """Of the blocks after one parent, the one that begins with most of these tokens, and how many."""
        parent, tokens = key
        siblings = self._children.get(parent, [])
        # In sorted order, the longest common prefix is with one of the two neighbours.
        index = bisect_left(siblings, tokens)
        neighbours = siblings[max(index - 1, 0) : index + 1]
        count, best = max(((common_prefix_length(tokens, n), n) for n in neighbours), default=(0, ()))
        return self._blocks[parent, best] if count else None, count

    def _remove(self, key: BlockKey) -> None:
        parent, tokens = key
        block = self._blocks.pop(key)
        assert block not in self._children, "only a leaf can be removed"
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, tokens)]
        if not siblings:
            del self._children[parent]

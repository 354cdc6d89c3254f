"""A tree of full blocks, keyed by their tokens, that finds the longest computed prefix."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from cachelib.layout import BLOCK_SIZE

BlockTokens = tuple[int, ...]
# The block before this one (None for a sequence's first), and this block's tokens.
BlockKey = tuple[int | None, BlockTokens]


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def block_key(blocks: Sequence[int], tokens: Sequence[int], index: int) -> BlockKey:
    """The key of a sequence's block number `index`."""
    parent = blocks[index - 1] if index else None
    return parent, tuple(tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])


class PrefixTree:
    """Keys are the tokens themselves, not hashes of them, so a hit is never a collision."""

    def __init__(self) -> None:
        self._blocks: dict[BlockKey, int] = {}
        self._keys: dict[int, BlockKey] = {}
        self._children: dict[int | None, list[BlockTokens]] = {}  # sorted

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def add(self, key: BlockKey, block: int) -> int:
        """Returns the block that holds these tokens: `block`, unless another got there first."""
        if key not in self._blocks:
            self._blocks[key], self._keys[block] = block, key
            insort(self._children.setdefault(key[0], []), key[1])
        return self._blocks[key]

    def remove(self, block: int) -> None:
        assert block not in self._children, "only a leaf can be removed"
        parent, tokens = key = self._keys.pop(block)
        del self._blocks[key]
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, tokens)]
        if not siblings:
            del self._children[parent]

    def whole_blocks(self, tokens: Sequence[int]) -> list[int]:
        blocks: list[int] = []
        while (block := self._blocks.get(block_key(blocks, tokens, len(blocks)))) is not None:
            blocks.append(block)
        return blocks

    def match(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """The blocks and length of the longest known prefix, which may end inside its last block."""
        blocks = self.whole_blocks(tokens)
        length = len(blocks) * BLOCK_SIZE
        parent, rest = block_key(blocks, tokens, len(blocks))
        siblings = self._children.get(parent, [])
        # In sorted order, the longest common prefix is with one of the two neighbours.
        index = bisect_left(siblings, rest)
        neighbours = siblings[max(index - 1, 0) : index + 1]
        extra, best = max(((common_prefix_length(rest, n), n) for n in neighbours), default=(0, ()))
        if extra:
            blocks.append(self._blocks[parent, best])
        return blocks, length + extra

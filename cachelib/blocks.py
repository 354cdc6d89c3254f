"""Reference counts, and eviction of the least recently used block."""

from collections import OrderedDict

from cachelib.prefix import PrefixTree


class BlockPool:
    """A block is held (count above zero), idle (unheld, but in the prefix tree) or empty."""

    def __init__(self, num_blocks: int, tree: PrefixTree) -> None:
        self._tree = tree
        self._holders = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self._tree.remove(block)
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1

    def release(self, block: int) -> None:
        """Release a sequence's blocks last to first, so that the oldest idle block is a leaf."""
        self._holders[block] -= 1
        if self._holders[block] == 0:
            if block in self._tree:
                self._idle[block] = None
            else:
                self._empty.append(block)

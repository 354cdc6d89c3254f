"""The tensors behind the blocks. A block number means the same tokens in every layer."""

import contextlib
import math
import mmap
from collections import Counter
from dataclasses import dataclass

import torch

from cachelib.layout import BLOCK_SIZE, CacheLayout


@dataclass(frozen=True)
class LayerPool:
    keys: torch.Tensor  # [blocks, key_heads, BLOCK_SIZE, key_dim]
    values: torch.Tensor  # [blocks, key_heads, BLOCK_SIZE, value_dim]


class PagedStorage:
    """Slots that no sequence has written hold stale values: readers must mask them."""

    def __init__(self, layout: CacheLayout, num_blocks: int, device: torch.device) -> None:
        self.num_blocks = num_blocks
        # Layers of one shape share a tensor, so that copying a block is a few operations in all.
        self._stacks: list[torch.Tensor] = []
        pools = {}
        for shape, count in Counter(layout.layers).items():
            keys, values = (
                _allocate((count, num_blocks, shape.key_heads, BLOCK_SIZE, dim), layout.dtype, device)
                for dim in (shape.key_dim, shape.value_dim)
            )
            self._stacks += [keys, values]
            pools[shape] = map(LayerPool, keys, values)
        self.layers = [next(pools[shape]) for shape in layout.layers]

    def copy_block(self, source: int, target: int) -> None:
        for stack in self._stacks:
            stack[:, target] = stack[:, source]


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    # Pages become resident only when first written; huge ones make that, and every read, cheaper.
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)

"""What one token stores in each layer, and so how many blocks fit in some memory."""

from dataclasses import dataclass

import torch

BLOCK_SIZE = 16


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class LayerShape:
    key_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[LayerShape, ...]
    dtype: torch.dtype

    @property
    def bytes_per_block(self) -> int:
        values = sum(layer.key_heads * (layer.key_dim + layer.value_dim) for layer in self.layers)
        return values * BLOCK_SIZE * self.dtype.itemsize

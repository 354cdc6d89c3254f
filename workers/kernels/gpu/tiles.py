"""The one tile shape that a layer's attention has. It may depend on the model and its settings, never on a step."""

from typing import NamedTuple

import torch

from workers.kernels.plan import Tiling

MAX_HEAD_DIM = 256
MAX_ROWS = 64
TILING = Tiling(span_queries=64, key_tile=64, max_shared_passes=2)


class AttentionTile(NamedTuple):
    rows: int
    keys: int  # divides `TILING.key_tile`
    num_warps: int
    num_stages: int


def attention_tile(head_dim: int, dtype: torch.dtype, *, is_packed: bool = False) -> AttentionTile:
    """The largest that needs no more registers than a thread has, nor more shared memory than a small card has."""
    if dtype == torch.float32:
        return AttentionTile(16, 16, 4, 2)
    if head_dim > 128:
        return AttentionTile(64, 32, 8, 2)
    return AttentionTile(64, 64, 4, 3)

"""The one tile shape that a layer's attention has. It may depend on the model and the card, never on a step."""

from typing import NamedTuple

import torch

from workers.device import has_wide_tensor_cores
from workers.kernels.plan import Tiling

MAX_HEAD_DIM = 256
MAX_ROWS = 64
TILING = Tiling(span_queries=MAX_ROWS, key_tile=64, max_shared_passes=2)


class AttentionTile(NamedTuple):
    rows: int
    keys: int  # divides `TILING.key_tile`
    num_warps: int
    num_stages: int


def attention_tile(head_dim: int, dtype: torch.dtype, device: torch.device, *, is_quantized: bool) -> AttentionTile:
    """As large as fits into a thread's registers and a small card's shared memory. None has been timed."""
    if dtype == torch.float32:  # without tensor cores
        if head_dim <= 32:
            return AttentionTile(64, 64, 8, 2)
        return AttentionTile(32, 32 if head_dim <= 128 else 16, 8, 2)
    if is_quantized:
        return AttentionTile(32 if head_dim <= 128 else 16, 32, 4, 2)
    if head_dim <= 64:
        return AttentionTile(64, 64, 4, 3)
    rows = 64 if has_wide_tensor_cores(device) else 32
    return AttentionTile(rows, 64, 4, 3) if head_dim <= 128 else AttentionTile(rows, 32, 8, 3)

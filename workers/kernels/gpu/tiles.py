"""The one tile shape that a layer's attention has. It may depend on the model and the GPU, never on a step."""

from dataclasses import replace
from typing import NamedTuple

import torch

from workers.device import has_tensor_memory, has_wide_tensor_cores
from workers.kernels.interface import AttentionLayer
from workers.kernels.plan import Tiling

MAX_HEAD_DIM = 512
MAX_ROWS = 64
TILING = Tiling(span_queries=MAX_ROWS, key_tile=64, max_cascade_passes=2, split_keys=2048)
PARALLEL_PROGRAMS = 256  # two for each multiprocessor of a large GPU
SPLIT_KEYS_PER_HEAD = 256  # so that two rows of 32k tokens make PARALLEL_PROGRAMS, however few the KV heads


class AttentionTile(NamedTuple):
    rows: int
    keys: int  # divides `TILING.key_tile`
    num_warps: int
    num_stages: int


def tiling_for(layer: AttentionLayer, tiling: Tiling) -> Tiling:
    """Narrows a model's tiling to suit one more of its layers. One tile of rows holds a span."""
    num_kv_heads = layer.shape.num_kv_heads
    tiling = replace(tiling, span_queries=min(tiling.span_queries, max(MAX_ROWS * num_kv_heads // layer.heads, 1)))
    if layer.window:
        return tiling
    return replace(
        tiling,
        split_keys=min(tiling.split_keys, SPLIT_KEYS_PER_HEAD * num_kv_heads),
        parallel_spans=max(tiling.parallel_spans, PARALLEL_PROGRAMS // num_kv_heads),
    )


def attention_tile(head_dim: int, dtype: torch.dtype, device: torch.device, *, is_quantized: bool) -> AttentionTile:
    """As large as fits into a thread's registers and a small GPU's shared memory."""
    if head_dim > 256:
        return AttentionTile(16, 16, 8, 1 if dtype == torch.float32 else 2)
    if dtype == torch.float32:  # without tensor cores
        if head_dim <= 32:
            return AttentionTile(64, 64, 8, 2)
        return AttentionTile(32, 32 if head_dim <= 128 else 16, 8, 2)
    if is_quantized:
        return AttentionTile(32, 32, 8, 2) if head_dim <= 128 else AttentionTile(16, 32, 4, 2)
    if head_dim <= 64:
        return AttentionTile(64, 64, 4, 3)
    if head_dim > 128:
        return AttentionTile(32, 32, 4 if has_wide_tensor_cores(device) else 8, 3)
    if not has_wide_tensor_cores(device):
        return AttentionTile(32, 64, 4, 3)
    return AttentionTile(64, 64, 8 if has_tensor_memory(device) else 4, 3)

"""The one tile shape that a layer's attention has. It may depend on the model and the GPU, never on a step."""

from dataclasses import replace
from typing import NamedTuple

import torch

from workers.device import has_tensor_memory, has_wide_tensor_cores
from workers.kernels.interface import AttentionLayer
from workers.kernels.plan import Tiling

MAX_HEAD_DIM = 512
MAX_ROWS, LATENT_ROWS = 64, 32
TILING = Tiling(span_queries=MAX_ROWS, key_tile=64, max_cascade_passes=2, split_keys=2048)
PARALLEL_PROGRAMS = 256  # two for each multiprocessor of a large GPU
SPLIT_KEYS_PER_HEAD = 256  # so that two rows of 32k tokens make PARALLEL_PROGRAMS, however few the KV heads


class AttentionTile(NamedTuple):
    rows: int
    keys: int  # divides `TILING.key_tile`
    num_warps: int
    num_stages: int


def heads_in_program(layer: AttentionLayer) -> int:
    """The query heads of one KV head. Latent attention has up to 128 of them, so several programs share them out."""
    sharing = layer.heads // layer.shape.num_kv_heads
    if not layer.is_latent:
        return sharing
    return max(count for count in range(1, LATENT_ROWS + 1) if sharing % count == 0)


def tiling_for(layer: AttentionLayer, tiling: Tiling) -> Tiling:
    """Narrows a model's tiling to suit one more of its layers. One tile of rows holds a span."""
    sharing = heads_in_program(layer)
    num_programs, rows = layer.heads // sharing, LATENT_ROWS if layer.is_latent else MAX_ROWS  # of a span
    tiling = replace(tiling, span_queries=min(tiling.span_queries, max(rows // sharing, 1)))
    if layer.window:
        return tiling
    return replace(
        tiling,
        split_keys=min(tiling.split_keys, SPLIT_KEYS_PER_HEAD * num_programs),
        parallel_spans=max(tiling.parallel_spans, PARALLEL_PROGRAMS // num_programs),
    )


def attention_tile(
    head_dim: int, dtype: torch.dtype, device: torch.device, *, is_quantized: bool, is_latent: bool = False
) -> AttentionTile:
    """As large as fits into a thread's registers and a small GPU's shared memory."""
    if is_latent and dtype != torch.float32 and not is_quantized:
        return AttentionTile(LATENT_ROWS, 16, 8, 2)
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

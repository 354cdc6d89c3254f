"""Launches one step's attention for each layer. No layer waits for the device, or loops over sequences."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from cachelib.storage import LayerPool
from workers.device import has_wide_tensor_cores
from workers.kernels.gpu.attention import SPLIT_PASS, attend
from workers.kernels.gpu.hadamard import rotate
from workers.kernels.gpu.pool import row_format, store
from workers.kernels.gpu.rotary import rotate_and_store
from workers.kernels.gpu.staging import upload_together
from workers.kernels.gpu.tiles import attention_tile, heads_in_program
from workers.kernels.interface import AttentionLayer, Rotary
from workers.kernels.plan import AFTER_EVERY_KEY, MAX_PARTIALS, AttentionPlan, Tiling


class Pass(NamedTuple):
    spans: torch.Tensor
    num_programs: int  # for each KV head


@dataclass(frozen=True)
class TritonStep:
    """An `AttentionPlan` in int32 on a device. Launches read its tensors when they run, so they can be recorded."""

    positions: torch.Tensor
    last_keys: torch.Tensor
    slots: torch.Tensor
    block_tables: torch.Tensor
    span_counts: torch.Tensor  # of each pass
    passes: list[Pass]  # the split-KV pass, any cascade passes, and the last
    split_keys: int

    @classmethod
    def of(cls, plan: AttentionPlan, device: torch.device, tiling: Tiling) -> "TritonStep":
        passes = [plan.splits, *plan.passes]
        counts = [len(spans) for spans in passes]
        arrays = [plan.positions, plan.last_keys, plan.slots, plan.block_tables, np.array(counts), *passes]
        positions, last_keys, slots, block_tables, span_counts, *uploaded = upload_together(arrays, device)
        return cls(
            positions, last_keys, slots, block_tables, span_counts, list(map(Pass, uploaded, counts)), tiling.split_keys
        )

    def __call__(
        self, layer: AttentionLayer, pool: LayerPool, query: torch.Tensor, new: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        with torch.cuda.device_of(query):  # Triton launches on the current device
            if new:
                store(pool.keys, self.slots, _dense_rows(new[0]))
                store(pool.values, self.slots, _dense_rows(new[1]))
            query = _dense_rows(query).transpose(0, 1)
            if pool.keys.quantizer:
                query = _rotated_like_rows(query, layer, pool)
            return self._attend(layer, pool, query)

    def attend_fused(self, layer: AttentionLayer, pool: LayerPool, qkv: torch.Tensor, rotary: Rotary) -> torch.Tensor:
        with torch.cuda.device_of(qkv):
            query = rotate_and_store(layer, pool, qkv, rotary, self.positions, self.slots)
            return self._attend(layer, pool, query).flatten(1)

    def _attend(self, layer: AttentionLayer, pool: LayerPool, query: torch.Tensor) -> torch.Tensor:
        """`query` is [tokens, heads, dim]. Quantized rows are read still rotated, so the query must be too."""
        key, value = row_format(pool.keys), row_format(pool.values)
        tile = attention_tile(
            max(key.tile, value.tile), query.dtype, query.device, is_quantized=bool(key.bits), is_latent=layer.is_latent
        )
        sharing = heads_in_program(layer)
        # A window bounds a span's work already, so its layers are not split.
        is_split = self.passes[SPLIT_PASS.value].num_programs > 0 and not layer.window
        num_states = 2 * len(query) + MAX_PARTIALS * is_split
        sums, totals = (
            query.new_empty(num_states, layer.heads, width, dtype=torch.float32) for width in (value.tile, 2)
        )
        out = query.new_empty(len(query), layer.heads, value.dim)
        for index, (spans, num_programs) in enumerate(self.passes):
            if index == SPLIT_PASS.value and not is_split:
                continue
            attend[num_programs, layer.heads // sharing](
                spans,
                self.span_counts,
                index,
                int(index == len(self.passes) - 1),
                len(query),
                self.block_tables,
                self.positions,
                self.last_keys,
                query,
                query.stride(0),
                query.stride(1),
                pool.keys.rows,
                pool.values.rows,
                pool.keys.rows.stride(0),
                None if layer.bias is None else layer.bias.contiguous(),
                layer.sinks,
                sums,
                totals,
                out,
                float(layer.scale),
                HEADS=layer.heads,
                KV_HEADS=layer.shape.num_kv_heads,
                SHARING=sharing,
                IS_LATENT=layer.is_latent,
                WINDOW=layer.window or 0,
                SOFTCAP=layer.softcap or 0,
                BIAS_LENGTH=0 if layer.bias is None else layer.bias.shape[1],
                KEY=key,
                VALUE=value,
                ROWS=tile.rows,
                KEYS=tile.keys,
                SPLIT=AFTER_EVERY_KEY if layer.window else self.split_keys,
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
                maxnreg=None if has_wide_tensor_cores(query.device) else 255,  # or ptxas may spill to stay within 168
            )
        return rotate(out, value.rotation) if value.bits else out


def _rotated_like_rows(query: torch.Tensor, layer: AttentionLayer, pool: LayerPool) -> torch.Tensor:
    key, value = row_format(pool.keys), row_format(pool.values)
    if not layer.is_latent:
        return rotate(query, key.rotation)
    for_keys, for_values = query.split([key.dim, value.dim], dim=-1)
    return torch.cat([rotate(for_keys, key.rotation), rotate(for_values, value.rotation)], dim=-1)


def _dense_rows(heads: torch.Tensor) -> torch.Tensor:
    return heads if heads.stride(2) == 1 else heads.contiguous()

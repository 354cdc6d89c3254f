"""Calls `attention.c` and `rotary.c`. The structures mirror the ones declared there."""

import ctypes
from ctypes import byref, c_float, c_int64, c_void_p

import numpy as np
import torch

from cachelib.storage import Int16Slots, LayerPool, Slots
from workers.kernels.cpu.library import address, dense_address
from workers.kernels.cpu.norm import NormStruct, describe_norm
from workers.kernels.interface import AttentionLayer, Rotary
from workers.kernels.plan import AttentionPlan

MAX_HEAD_DIM, MAX_QUERY_DIM = 512, 640
HEAD_DIM_STEP = 4
NO_WINDOW = 2**31 - 1
FLOAT_BYTES = 4


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("spans", "pass_ends", "block_tables", "positions", "last_keys", "slots")),
        *((name, c_int64) for name in ("num_passes", "num_tokens", "num_slots")),
    )


class _Slots(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("page_bytes", "row_bytes", "dim", "bits", "group")),
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, _Slots) for name in ("keys", "values")),
        *((name, c_void_p) for name in ("sinks", "bias")),
        *((name, c_int64) for name in ("heads", "num_kv_heads", "window", "bias_length", "is_latent")),
        *((name, c_float) for name in ("scale", "softcap")),
    )


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("head_stride", c_int64), ("token_stride", c_int64))


class _Rotary(ctypes.Structure):
    _fields_ = (
        *((name, NormStruct) for name in ("query_norm", "key_norm")),
        *((name, c_void_p) for name in ("cos", "sin")),
        *((name, c_int64) for name in ("pairs", "heads", "num_kv_heads", "dim")),
    )


class CpuStep:
    def __init__(self, library: ctypes.CDLL, plan: AttentionPlan) -> None:
        self._library = library
        spans, pass_ends = np.concatenate(plan.passes), np.cumsum([len(spans) for spans in plan.passes])
        # Held here because C keeps only their addresses.
        self._arrays = [
            np.ascontiguousarray(numbers, np.int64)
            for numbers in (spans, pass_ends, plan.block_tables, plan.positions, plan.last_keys, plan.slots)
        ]
        addresses = (numbers.ctypes.data for numbers in self._arrays)
        self._plan = _Plan(*addresses, len(plan.passes), len(plan.positions), len(plan.slots))
        self._last_position = int(plan.positions.max(initial=0))

    def __call__(
        self, layer: AttentionLayer, pool: LayerPool, query: torch.Tensor, new: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        shape, tokens, slots = layer.shape, self._plan.num_tokens, self._plan.num_slots
        inputs = [_laid_out(query, layer.heads, tokens, layer.query_dim)]
        if new:
            inputs.append(_laid_out(new[0], shape.num_kv_heads, slots, shape.key_dim))
            inputs.append(_laid_out(new[1], shape.num_kv_heads, slots, shape.value_dim))
        out = query.new_empty(tokens, layer.heads, shape.value_dim)
        self._attend(layer, pool, out, *(_Heads(address(heads), *heads.stride()[:2]) for heads in inputs))
        return out

    def attend_fused(self, layer: AttentionLayer, pool: LayerPool, qkv: torch.Tensor, rotary: Rotary) -> torch.Tensor:
        heads, num_kv_heads, dim = layer.heads, layer.shape.num_kv_heads, layer.shape.key_dim
        tokens, width = self._plan.num_tokens, (heads + 2 * num_kv_heads) * dim
        context, pairs = rotary.cos.shape
        positions, last_row = (None, tokens - 1) if rotary.is_by_token else (self._plan.positions, self._last_position)
        if last_row >= context or 2 * pairs > dim or layer.shape.value_dim != dim:
            raise ValueError(f"rotary tables of shape {(context, pairs)} do not fit this step of {layer.shape}")
        qkv = qkv.contiguous()
        start = dense_address(qkv, tokens, width)
        norms = describe_norm(rotary.query_norm, dim), describe_norm(rotary.key_norm, dim)
        tables = dense_address(rotary.cos, context, pairs), dense_address(rotary.sin, context, pairs)
        rotation = _Rotary(*norms, *tables, pairs, heads, num_kv_heads, dim)
        self._library.rotate_heads(byref(rotation), start, positions, tokens, width, torch.get_num_threads())

        out = qkv.new_empty(tokens, heads * dim)
        first_heads = 0, heads, heads + num_kv_heads
        self._attend(layer, pool, out, *(_Heads(start + FLOAT_BYTES * dim * head, dim, width) for head in first_heads))
        return out

    def _attend(
        self,
        layer: AttentionLayer,
        pool: LayerPool,
        out: torch.Tensor,
        query: _Heads,
        key: _Heads | None = None,
        value: _Heads | None = None,
    ) -> None:
        structs = self._plan, _describe(layer, pool), query, key, value
        pointers = (None if struct is None else byref(struct) for struct in structs)
        if self._library.paged_attention(*pointers, out.data_ptr(), torch.get_num_threads()):
            raise MemoryError("no memory for attention")


def _laid_out(heads: torch.Tensor, *shape: int) -> torch.Tensor:
    if heads.shape != shape:
        raise ValueError(f"attention got a tensor of shape {tuple(heads.shape)}, not {shape}")
    return heads if heads.stride(2) == 1 else heads.contiguous()


def _describe(layer: AttentionLayer, pool: LayerPool) -> _Layer:
    return _Layer(
        _locate(pool.keys),
        _locate(pool.values),
        None if layer.sinks is None else address(layer.sinks),
        None if layer.bias is None else address(layer.bias),
        layer.heads,
        layer.shape.num_kv_heads,
        layer.window or NO_WINDOW,
        0 if layer.bias is None else layer.bias.shape[1],
        layer.is_latent,
        layer.scale,
        layer.softcap or 0,
    )


def _locate(slots: Slots) -> _Slots:
    rows, quantizer = slots.rows, slots.quantizer
    if isinstance(slots, Int16Slots):
        return _Slots(rows.data_ptr(), rows.stride(0), rows.shape[3], slots.dim, 16, 0)
    if quantizer:
        return _Slots(
            rows.data_ptr(), rows.stride(0), quantizer.row_bytes, quantizer.dim, quantizer.bits, quantizer.group
        )
    return _Slots(address(rows), FLOAT_BYTES * rows.stride(0), FLOAT_BYTES * rows.shape[3], rows.shape[3], 0, 0)

"""Calls `attention.c`. The structures mirror the ones declared there."""

import ctypes
from ctypes import byref, c_float, c_int64, c_void_p
from functools import cached_property

import numpy as np
import torch

from cachelib.layout import BLOCK_SIZE
from cachelib.storage import LayerPool, Slots
from workers.kernels.cpu.library import address
from workers.kernels.interface import AttentionLayer, KernelsUnavailableError
from workers.kernels.plan import AttentionPlan

MAX_HEAD_DIM = 512
HEAD_DIM_STEP = 4
NO_WINDOW = 2**31 - 1


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("spans", "pass_ends", "block_tables", "positions", "slots")),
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
        *((name, c_int64) for name in ("heads", "key_heads", "window", "bias_length")),
        *((name, c_float) for name in ("scale", "softcap")),
    )


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("head_stride", c_int64), ("token_stride", c_int64))


def check_supported(layer: AttentionLayer) -> None:
    for dim in (layer.shape.key_dim, layer.shape.value_dim):
        if dim % HEAD_DIM_STEP or dim > MAX_HEAD_DIM:
            raise KernelsUnavailableError(f"they do not handle attention heads of size {dim}")


class CpuStep:
    def __init__(self, library: ctypes.CDLL, plan: AttentionPlan) -> None:
        self._library = library
        spans, pass_ends = np.concatenate(plan.passes), np.cumsum([len(spans) for spans in plan.passes])
        # Held here because C keeps only their addresses.
        self._arrays = [
            np.ascontiguousarray(numbers, np.int64)
            for numbers in (spans, pass_ends, plan.block_tables, plan.positions, plan.slots)
        ]
        self._slots = plan.slots
        addresses = (numbers.ctypes.data for numbers in self._arrays)
        self._plan = _Plan(*addresses, len(plan.passes), len(plan.positions), len(plan.slots))

    def __call__(
        self, layer: AttentionLayer, pool: LayerPool, query: torch.Tensor, new: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        shape, tokens = layer.shape, self._plan.num_tokens
        if pool.keys.packing:
            if new:
                pool.write(*self._pages_and_offsets, *new)
            # C reads the rows as stored, so the query is rotated like the keys, and the output back.
            query, new = pool.keys.packing.rotate(query), None
        inputs = [_laid_out(query, layer.heads, tokens, shape.key_dim)]
        if new:
            dims = zip(new, (shape.key_dim, shape.value_dim), strict=True)
            inputs += (_laid_out(heads, shape.key_heads, len(self._slots), dim) for heads, dim in dims)
        pointers = [byref(_Heads(address(heads), heads.stride(0), heads.stride(1))) for heads in inputs]
        out = query.new_empty(tokens, layer.heads, shape.value_dim)
        if self._library.paged_attention(
            byref(self._plan),
            byref(_describe(layer, pool)),
            *(pointers if new else (*pointers, None, None)),
            address(out),
            torch.get_num_threads(),
        ):
            raise MemoryError("no memory for attention")
        return pool.values.packing.rotate(out) if pool.values.packing else out

    @cached_property
    def _pages_and_offsets(self) -> tuple[torch.Tensor, torch.Tensor]:
        slots = torch.tensor(self._slots)
        return slots // BLOCK_SIZE, slots % BLOCK_SIZE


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
        layer.shape.key_heads,
        layer.window or NO_WINDOW,
        0 if layer.bias is None else layer.bias.shape[1],
        layer.scale,
        layer.softcap or 0,
    )


def _locate(slots: Slots) -> _Slots:
    rows, packing = slots.rows, slots.packing
    if packing:
        return _Slots(rows.data_ptr(), rows.stride(0), packing.row_bytes, packing.dim, packing.bits, packing.group)
    return _Slots(address(rows), 4 * rows.stride(0), 4 * rows.shape[3], rows.shape[3], 0, 0)

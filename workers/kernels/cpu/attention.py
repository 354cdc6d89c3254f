"""Calls `attention.c`. The structures mirror the ones declared there."""

import ctypes
from array import array
from ctypes import byref, c_float, c_int64, c_void_p
from itertools import accumulate, chain

import torch

from cachelib.storage import LayerPool
from workers.kernels.cpu.library import address
from workers.kernels.interface import AttentionLayer, KernelsUnavailableError
from workers.kernels.plan import AttentionPlan

MAX_HEAD_DIM = 512
HEAD_DIM_STEP = 4
NO_WINDOW = 2**31 - 1


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("spans", "pass_ends", "block_tables", "positions", "slots")),
        *((name, c_int64) for name in ("num_passes", "num_tokens")),
    )


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("keys", "values")),
        *((name, c_int64) for name in ("heads", "key_heads", "key_dim", "value_dim", "window")),
        ("scale", c_float),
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
        spans = chain.from_iterable(chain.from_iterable(plan.passes))
        pass_ends = accumulate(map(len, plan.passes))
        # Held here because C keeps only their addresses.
        self._arrays = [
            array("q", numbers) for numbers in (spans, pass_ends, plan.block_tables, plan.positions, plan.slots)
        ]
        self._num_tokens = len(plan.tokens)
        addresses = (numbers.buffer_info()[0] for numbers in self._arrays)
        self._plan = _Plan(*addresses, len(plan.passes), self._num_tokens)

    def __call__(
        self,
        layer: AttentionLayer,
        pool: LayerPool,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> torch.Tensor:
        shape, tokens = layer.shape, self._num_tokens
        expected = (
            (layer.heads, tokens, shape.key_dim),
            (shape.key_heads, tokens, shape.key_dim),
            (shape.key_heads, tokens, shape.value_dim),
        )
        if (query.shape, key.shape, value.shape) != expected:
            raise ValueError(f"attention got {query.shape}, {key.shape} and {value.shape}, not {expected}")
        inputs = [heads if heads.stride(2) == 1 else heads.contiguous() for heads in (query, key, value)]
        out = query.new_empty(tokens, layer.heads, shape.value_dim)
        sizes = (layer.heads, shape.key_heads, shape.key_dim, shape.value_dim, layer.window or NO_WINDOW)
        if self._library.paged_attention(
            byref(self._plan),
            byref(_Layer(address(pool.keys), address(pool.values), *sizes, layer.scale)),
            *(byref(_Heads(address(heads), heads.stride(0), heads.stride(1))) for heads in inputs),
            address(out),
            torch.get_num_threads(),
        ):
            raise MemoryError("no memory for attention")
        return out

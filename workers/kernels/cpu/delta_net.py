"""Calls `delta_net.c`."""

import ctypes
from ctypes import c_float, c_int64, c_void_p

import torch

from cachelib.layout import STATE_UNIT_FLOATS, units_for
from cachelib.storage import StatePool
from workers.kernels.cpu.library import address, dense_address
from workers.kernels.delta_net import LENGTH_EPSILON, DeltaNet, StateTables

SIZES = (
    "key_heads value_heads key_dim value_dim row_floats num_taps channels padded_channels "
    "num_runs state_pages page_floats history_start matrices_start"
)
POINTERS = "taps decay_rate decay_bias runs before after pool qkv a b mixed out"


class _DeltaStep(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in SIZES.split()),
        *((name, c_void_p) for name in POINTERS.split()),
        ("length_epsilon", c_float),
    )


class CpuDeltaRule:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._kernel = library.delta_rule

    def __call__(
        self,
        layer: DeltaNet,
        pool: StatePool,
        first_unit: int,
        tables: StateTables,
        qkv: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
    ) -> torch.Tensor:
        qkv, a, b = qkv.contiguous(), a.contiguous(), b.contiguous()
        num_taps, channels = layer.taps.shape
        mixed = qkv.new_empty(len(qkv), units_for(channels) * STATE_UNIT_FLOATS)
        out = qkv.new_zeros(len(qkv), layer.value_heads, layer.value_dim)
        step = _DeltaStep(
            key_heads=layer.key_heads,
            value_heads=layer.value_heads,
            key_dim=layer.key_dim,
            value_dim=layer.value_dim,
            row_floats=layer.row_floats,
            num_taps=num_taps,
            channels=channels,
            padded_channels=mixed.shape[1],
            num_runs=int(tables.num_runs),
            state_pages=tables.before.shape[1],
            page_floats=pool.page_units * STATE_UNIT_FLOATS,
            history_start=first_unit * STATE_UNIT_FLOATS,
            matrices_start=(first_unit + layer.history_units) * STATE_UNIT_FLOATS,
            taps=dense_address(layer.taps, num_taps, channels),
            decay_rate=address(layer.decay_rate),
            decay_bias=address(layer.decay_bias),
            runs=_table_address(tables.runs),
            before=_table_address(tables.before),
            after=_table_address(tables.after),
            pool=address(pool.units),
            qkv=dense_address(qkv, len(qkv), channels),
            a=dense_address(a, len(qkv), layer.value_heads),
            b=dense_address(b, len(qkv), layer.value_heads),
            mixed=address(mixed),
            out=address(out),
            length_epsilon=LENGTH_EPSILON,
        )
        self._kernel(ctypes.byref(step), torch.get_num_threads())
        return out


def _table_address(table: torch.Tensor) -> int:
    if table.dtype != torch.int32 or not table.is_cpu or not table.is_contiguous():
        raise TypeError("the tables of a step must be dense int32 on the CPU")
    return table.data_ptr()

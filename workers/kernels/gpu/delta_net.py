"""A gated delta net over a flat batch, in two launches. ../delta_net.py has the formula and the layout of a state.

A program reads and writes only its own part of one sequence's states, and has read all of the old part before it
writes the first new one. So a new state may take the pages of the old one.
"""

import torch
import triton
import triton.language as tl

from cachelib.layout import units_for
from cachelib.storage import StatePool
from workers.kernels.delta_net import LENGTH_EPSILON, DeltaNet, StateTables
from workers.kernels.gpu.convolution import convolve_runs
from workers.kernels.gpu.states import NO_STATE, UNIT, jit_for_any_pool, locate_units, read_run

MAX_RUNS_AT_ONCE = 64  # programs for more would fill no card better, and in a graph would mostly find no run
CONVOLVED_TOKENS = 8
MATRIX_TILE = 2048  # floats of a matrix in one warp's registers

EPSILON = tl.constexpr(LENGTH_EPSILON)


def triton_delta_rule(
    layer: DeltaNet,
    pool: StatePool,
    first_unit: int,
    tables: StateTables,
    qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
) -> torch.Tensor:
    qkv, a, b = qkv.contiguous(), a.contiguous(), b.contiguous()
    mixed, out = torch.empty_like(qkv), qkv.new_zeros(len(qkv), layer.value_heads, layer.value_dim)
    num_taps, channels = layer.taps.shape
    states = (*tables, tables.before.shape[1], pool.units, pool.page_units)
    runs_at_once = min(len(tables.runs), MAX_RUNS_AT_ONCE)
    key_tile = triton.next_power_of_2(layer.key_dim)
    value_tile = min(MATRIX_TILE // key_tile, layer.row_floats)
    with torch.cuda.device_of(qkv):  # Triton launches on the current device
        convolve_runs[units_for(channels), runs_at_once](
            *states,
            first_unit,
            layer.taps,
            qkv,
            mixed,
            CHANNELS=channels,
            TAPS=num_taps,
            TAPS_TILE=triton.next_power_of_2(num_taps),
            TOKENS=CONVOLVED_TOKENS,
            num_warps=8,
            maxnreg=128,  # left to itself, the assembler spills to stay within 64
        )
        apply_delta_rule[triton.cdiv(layer.value_dim, value_tile), layer.value_heads, runs_at_once](
            *states,
            first_unit + layer.history_units,
            layer.decay_rate,
            layer.decay_bias,
            mixed,
            a,
            b,
            out,
            layer.key_dim**-0.5,
            KEY_HEADS=layer.key_heads,
            VALUE_HEADS=layer.value_heads,
            KEY_DIM=layer.key_dim,
            KEY_TILE=key_tile,
            VALUE_DIM=layer.value_dim,
            VALUE_TILE=value_tile,
            ROW_FLOATS=layer.row_floats,
            num_warps=1,  # so that sums over keys wait for no other warp
        )
    return out


@triton.jit
def _unit_length(features: tl.tensor) -> tl.tensor:
    features = features.to(tl.float32)
    return features * tl.rsqrt(tl.sum(features * features) + EPSILON)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # In float32, 1 + small would lose a small's digits, and with them a slow decay's.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@jit_for_any_pool
def apply_delta_rule(
    num_runs: tl.tensor,
    runs: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    state_pages: tl.tensor,
    pool: tl.tensor,
    page_units: tl.tensor,
    first_unit: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    mixed: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    ROW_FLOATS: tl.constexpr,
) -> None:
    """Grid: tiles of columns, heads, runs. A program walks a run's tokens with its part of a matrix in registers."""
    head = tl.program_id(1)
    rows, columns = tl.arange(0, KEY_TILE), tl.program_id(0) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    is_row, is_column = rows < KEY_DIM, columns < VALUE_DIM
    row_starts = (head * KEY_DIM + rows) * ROW_FLOATS
    units, within = first_unit + row_starts // UNIT, row_starts % UNIT
    key_width = KEY_HEADS * KEY_DIM
    key_features = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + rows
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)

    for sequence in range(tl.program_id(2), tl.load(num_runs), tl.num_programs(2)):
        first_token, count, first_after, num_after = read_run(runs, sequence)
        pages = before + sequence * state_pages
        is_stored = rows < tl.where(tl.load(pages) == NO_STATE, 0, KEY_DIM)
        sources = locate_units(pool, page_units, pages, units, is_stored) + within
        matrix = tl.load(sources[:, None] + columns[None, :], mask=is_stored[:, None] & is_column[None, :], other=0.0)
        tl.debug_barrier()  # every thread has read the old state
        for index in range(count):
            features = mixed + (first_token + index) * (2 * key_width + VALUE_HEADS * VALUE_DIM)
            gate = (first_token + index) * VALUE_HEADS + head
            query = tl.load(features + key_features, mask=is_row, other=0.0)
            key = tl.load(features + key_width + key_features, mask=is_row, other=0.0)
            value = tl.load(features + 2 * key_width + head * VALUE_DIM + columns, mask=is_column, other=0.0)
            time, strength = tl.load(a + gate).to(tl.float32), tl.load(b + gate).to(tl.float32)

            key = _unit_length(key)[:, None]
            matrix *= tl.exp(-rate * _softplus(time + bias))
            correction = tl.sigmoid(strength) * (value.to(tl.float32) - tl.sum(key * matrix, 0))
            matrix += key * correction[None, :]
            recalled = tl.sum(_unit_length(query)[:, None] * matrix, 0)
            tl.store(out + gate * VALUE_DIM + columns, recalled * scale, mask=is_column)

            kept = index - (count - num_after)
            if kept >= 0:
                targets = (
                    locate_units(pool, page_units, after + (first_after + kept) * state_pages, units, is_row) + within
                )
                tl.store(targets[:, None] + columns[None, :], matrix, mask=is_row[:, None] & is_column[None, :])

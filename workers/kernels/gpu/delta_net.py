"""A gated delta net over a flat batch. ../delta_net.py has the formula and the layout of a state.

Short runs and drafts go token by token, here. Runs of 64 tokens or more take the chunked form, in delta_net_chunks.py.
Each program sees on the device which runs are its own, so the launches depend only on the shapes of the tensors.

A run's bits never depend on the other runs in its step. They do depend on where a prompt is cut into runs, unless every
run is shorter than 64 tokens, or none is and all cuts are at multiples of 64. To lift that, a state would have to hold
the inputs of an unfinished chunk, and every decoded token would have to compute that chunk again.

A program reads and writes only its own part of one sequence's states, and has read all of the old part before it
writes the first new one. So a new state may take the pages of the old one.
"""

import torch
import triton
import triton.language as tl

from cachelib.storage import StatePool
from workers.kernels.delta_net import DeltaNet, StateTables
from workers.kernels.gpu.delta_net_chunks import chunked_delta_rule
from workers.kernels.gpu.delta_net_convolution import convolve
from workers.kernels.gpu.delta_net_runs import (
    CHUNK_TOKENS,
    EPSILON,
    NO_STATE,
    UNIT,
    is_chunked,
    jit_for_any_pool,
    locate_units,
    log_decay,
    read_run,
)

MAX_RUNS_AT_ONCE = 64  # programs for more would fill no GPU better, and in a graph would mostly find no run
MATRIX_TILE = 2048  # floats of a matrix in one warp's registers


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
    out = qkv.new_zeros(len(qkv), layer.value_heads, layer.value_dim)
    runs_at_once, matrix_unit = min(len(tables.runs), MAX_RUNS_AT_ONCE), first_unit + layer.history_units
    key_tile = triton.next_power_of_2(layer.key_dim)
    value_tile = min(MATRIX_TILE // key_tile, layer.row_floats)
    with torch.cuda.device_of(qkv):  # Triton launches on the current device
        mixed = convolve(layer, pool, first_unit, tables, qkv, runs_at_once)
        if len(qkv) >= CHUNK_TOKENS:
            chunked_delta_rule(layer, pool, matrix_unit, tables, mixed, a, b, out)
        apply_delta_rule[triton.cdiv(layer.value_dim, value_tile), layer.value_heads, runs_at_once](
            *tables,
            tables.before.shape[1],
            pool.units,
            pool.page_units,
            matrix_unit,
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
        count = tl.where(is_chunked(count, num_after), 0, count)
        pages = before + sequence * state_pages
        is_stored = rows < tl.where((tl.load(pages) == NO_STATE) | (count == 0), 0, KEY_DIM)
        stored = locate_units(pool, page_units, pages, units, is_stored) + within
        matrix = tl.load(stored[:, None] + columns[None, :], mask=is_stored[:, None] & is_column[None, :], other=0.0)
        tl.debug_barrier()  # every thread has read the old state
        for index in range(count):
            features = mixed + (first_token + index) * (2 * key_width + VALUE_HEADS * VALUE_DIM)
            gate = (first_token + index) * VALUE_HEADS + head
            query = tl.load(features + key_features, mask=is_row, other=0.0)
            key = tl.load(features + key_width + key_features, mask=is_row, other=0.0)
            value = tl.load(features + 2 * key_width + head * VALUE_DIM + columns, mask=is_column, other=0.0)
            time, strength = tl.load(a + gate).to(tl.float32), tl.load(b + gate).to(tl.float32)

            key = _unit_length(key)[:, None]
            matrix *= tl.exp(log_decay(rate, time + bias))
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

"""A gated delta net over a flat batch, in two launches. ../delta_net.py has the formula and the layout of a state.

A program reads and writes only its own part of one sequence's states, and has read all of the old part before it
writes the first new one. So a new state may take the pages of the old one.
"""

import torch
import triton
import triton.language as tl

from cachelib.batch import NO_PAGE
from cachelib.layout import STATE_UNIT_FLOATS, units_for
from cachelib.storage import StatePool
from workers.kernels.delta_net import LENGTH_EPSILON, RUN_COLUMNS, DeltaNet, StateTables

UNIT = tl.constexpr(STATE_UNIT_FLOATS)
NO_STATE = tl.constexpr(NO_PAGE)
RUN_STRIDE = tl.constexpr(RUN_COLUMNS)

# These differ by layer, pool and step. So one compilation serves them all, and is the one that the self-check ran.
jit_for_any_pool = triton.jit(do_not_specialize=[*StateTables._fields, "state_pages", "page_units", "first_unit"])


MAX_RUNS_AT_ONCE = 64  # programs for more would fill no card better, and in a graph would mostly find no run
CONVOLVED_TOKENS = 8
MATRIX_TILE = 2048  # floats of a matrix in one warp's registers

EPSILON = tl.constexpr(LENGTH_EPSILON)


@triton.jit
def read_run(runs: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, ...]:
    run = runs + RUN_STRIDE * sequence
    return tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)


@triton.jit
def locate_units(
    pool: tl.tensor, page_units: tl.tensor, pages: tl.tensor, units: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Pointers to some units of the state that lies in `pages`."""
    page = tl.load(pages + units // page_units, mask=mask, other=0).to(tl.int64)
    return pool + (page * page_units + units % page_units) * UNIT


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


@triton.jit
def _inputs_at(
    indices: tl.tensor,
    inputs: tl.tensor,
    count: tl.tensor,
    pool: tl.tensor,
    page_units: tl.tensor,
    pages: tl.tensor,
    end_unit: tl.tensor,
    in_width: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """[indices, UNIT] of a run's inputs. A negative index counts back from `end_unit` in the old state, if any."""
    columns = tl.arange(0, UNIT)[None, :]
    is_new = (indices >= 0) & (indices < count)
    is_past = (indices < 0) & (tl.load(pages) + tl.zeros_like(indices) != NO_STATE)
    new = tl.load(inputs + indices[:, None] * CHANNELS + columns, mask=is_new[:, None] & in_width, other=0.0)
    rows = locate_units(pool, page_units, pages, end_unit + indices * ((CHANNELS + UNIT - 1) // UNIT), is_past)
    return new.to(tl.float32) + tl.load(rows[:, None] + columns, mask=is_past[:, None] & in_width, other=0.0)


@jit_for_any_pool
def convolve_runs(
    num_runs: tl.tensor,
    runs: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    state_pages: tl.tensor,
    pool: tl.tensor,
    page_units: tl.tensor,
    first_unit: tl.tensor,
    taps: tl.tensor,
    qkv: tl.tensor,
    mixed: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_TILE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Grid: units of channels, runs."""
    unit, columns = tl.program_id(0), tl.arange(0, UNIT)[None, :]
    in_width = unit * UNIT + columns < CHANNELS
    row_units = (CHANNELS + UNIT - 1) // UNIT
    end_unit = first_unit + unit + (TAPS - 1) * row_units
    for sequence in range(tl.program_id(1), tl.load(num_runs), tl.num_programs(1)):
        first_token, count, first_after, num_after = read_run(runs, sequence)
        start = first_token * CHANNELS + unit * UNIT
        inputs, pages = qkv + start, before + sequence * state_pages
        for first in range(0, count, TOKENS):
            indices = first + tl.arange(0, TOKENS)
            total = tl.zeros((TOKENS, UNIT), tl.float32)
            for tap in tl.static_range(TAPS):
                weights = tl.load(taps + tap * CHANNELS + unit * UNIT + columns, mask=in_width, other=0.0)
                earlier = indices + (tap + 1 - TAPS)
                tapped = _inputs_at(earlier, inputs, count, pool, page_units, pages, end_unit, in_width, CHANNELS)
                total += weights * tapped
            outputs = mixed + start + indices[:, None] * CHANNELS + columns
            tl.store(outputs, total * tl.sigmoid(total), mask=(indices < count)[:, None] & in_width)

        rows = tl.arange(0, TAPS_TILE) + (1 - TAPS)  # back from a state's token; the tile's spare rows are not negative
        for undone in range(num_after):  # last state first, since the first may overwrite the old one
            last = count - undone + rows
            history = _inputs_at(last, inputs, count, pool, page_units, pages, end_unit, in_width, CHANNELS)
            tl.debug_barrier()  # every thread has read the old state
            new_pages = after + (first_after + num_after - 1 - undone) * state_pages
            targets = locate_units(pool, page_units, new_pages, end_unit + rows * row_units, rows < 0)
            tl.store(targets[:, None] + columns, history, mask=(rows < 0)[:, None] & in_width)

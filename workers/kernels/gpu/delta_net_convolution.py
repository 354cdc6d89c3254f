"""The short causal convolution of a gated delta net, with SiLU. A token's bits depend only on its inputs."""

import torch
import triton
import triton.language as tl

from cachelib.layout import units_for
from cachelib.storage import StatePool
from workers.kernels.delta_net import DeltaNet, StateTables
from workers.kernels.gpu.delta_net_runs import (
    CHUNK,
    CHUNK_TOKENS,
    NO_STATE,
    UNIT,
    find_chunk,
    is_chunked,
    jit_for_any_pool,
    locate_units,
    read_run,
)

CONVOLVED_TOKENS = 8


def convolve(
    layer: DeltaNet, pool: StatePool, first_unit: int, tables: StateTables, qkv: torch.Tensor, runs_at_once: int
) -> torch.Tensor:
    """[tokens, channels] -> [tokens, channels]. Tokens that are in no run are not written."""
    mixed = torch.empty_like(qkv)
    num_taps, channels = layer.taps.shape
    arguments = (*tables, tables.before.shape[1], pool.units, pool.page_units, first_unit, layer.taps, qkv, mixed)
    # Left to itself, the assembler spills to stay within 64 registers.
    options = {"CHANNELS": channels, "TAPS": num_taps, "TOKENS": CONVOLVED_TOKENS, "num_warps": 8, "maxnreg": 128}
    if len(qkv) >= CHUNK_TOKENS:  # first, because the other launch may overwrite the old states
        convolve_chunks[triton.cdiv(len(qkv), CHUNK_TOKENS), units_for(channels), 2](*arguments, **options)
    convolve_runs[units_for(channels), runs_at_once](*arguments, TAPS_TILE=triton.next_power_of_2(num_taps), **options)
    return mixed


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


@triton.jit
def _convolve(
    start: tl.tensor,
    end: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    taps: tl.tensor,
    pool: tl.tensor,
    page_units: tl.tensor,
    pages: tl.tensor,
    end_unit: tl.tensor,
    in_width: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One unit of channels, for a run's tokens from `start` to `end`."""
    columns = tl.arange(0, UNIT)[None, :]
    for first in range(start, end, TOKENS):
        indices = first + tl.arange(0, TOKENS)
        total = tl.zeros((TOKENS, UNIT), tl.float32)
        for tap in tl.static_range(TAPS):
            weights = tl.load(taps + tap * CHANNELS + columns, mask=in_width, other=0.0)
            earlier = indices + (tap + 1 - TAPS)
            total += weights * _inputs_at(earlier, inputs, end, pool, page_units, pages, end_unit, in_width, CHANNELS)
        targets = outputs + indices[:, None] * CHANNELS + columns
        tl.store(targets, total * tl.sigmoid(total), mask=(indices < end)[:, None] & in_width)


@jit_for_any_pool
def convolve_chunks(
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
    TOKENS: tl.constexpr,
) -> None:
    """Grid: anchors, units of channels, 2 (see `find_chunk`). It reads old states, and writes none."""
    sequence, start, exists = find_chunk(num_runs, runs, tl.program_id(0), tl.program_id(2))
    if exists:
        first_token, count, _, _ = read_run(runs, sequence)
        unit = tl.program_id(1)
        in_width = unit * UNIT + tl.arange(0, UNIT)[None, :] < CHANNELS
        end_unit = first_unit + unit + (TAPS - 1) * ((CHANNELS + UNIT - 1) // UNIT)
        offset, pages = first_token * CHANNELS + unit * UNIT, before + sequence * state_pages
        inputs, outputs, weights = qkv + offset, mixed + offset, taps + unit * UNIT
        end = tl.minimum(start + CHUNK, count)
        _convolve(
            start, end, inputs, outputs, weights, pool, page_units, pages, end_unit, in_width, CHANNELS, TAPS, TOKENS
        )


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
    """Grid: units of channels, runs. It convolves the runs that are not chunked, and stores every run's last inputs."""
    unit, columns = tl.program_id(0), tl.arange(0, UNIT)[None, :]
    in_width = unit * UNIT + columns < CHANNELS
    row_units = (CHANNELS + UNIT - 1) // UNIT
    end_unit = first_unit + unit + (TAPS - 1) * row_units
    for sequence in range(tl.program_id(1), tl.load(num_runs), tl.num_programs(1)):
        first_token, count, first_after, num_after = read_run(runs, sequence)
        offset, pages = first_token * CHANNELS + unit * UNIT, before + sequence * state_pages
        inputs, outputs, weights = qkv + offset, mixed + offset, taps + unit * UNIT
        end = tl.where(is_chunked(count, num_after), 0, count)
        _convolve(0, end, inputs, outputs, weights, pool, page_units, pages, end_unit, in_width, CHANNELS, TAPS, TOKENS)

        rows = tl.arange(0, TAPS_TILE) + (1 - TAPS)  # back from a state's token; the tile's spare rows are not negative
        for undone in range(num_after):  # last state first, since the first may overwrite the old one
            last = count - undone + rows
            history = _inputs_at(last, inputs, count, pool, page_units, pages, end_unit, in_width, CHANNELS)
            tl.debug_barrier()  # every thread has read the old state
            new_pages = after + (first_after + num_after - 1 - undone) * state_pages
            targets = locate_units(pool, page_units, new_pages, end_unit + rows * row_units, rows < 0)
            tl.store(targets[:, None] + columns, history, mask=(rows < 0)[:, None] & in_width)

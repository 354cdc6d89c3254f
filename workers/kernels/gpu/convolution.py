"""A short causal convolution with SiLU over a flat batch. Each sequence's last inputs are kept in its state."""

import triton
import triton.language as tl

from workers.kernels.gpu.states import NO_STATE, UNIT, jit_for_any_pool, locate_units, read_run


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

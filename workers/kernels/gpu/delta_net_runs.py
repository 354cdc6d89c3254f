"""What a gated delta net's kernels share: which runs are chunked, where chunks and states lie, and the decay."""

import triton
import triton.language as tl

from cachelib.batch import NO_PAGE
from cachelib.layout import STATE_UNIT_FLOATS
from workers.kernels.delta_net import LENGTH_EPSILON, RUN_COLUMNS, StateTables

CHUNK_TOKENS = 64

CHUNK = tl.constexpr(CHUNK_TOKENS)
UNIT = tl.constexpr(STATE_UNIT_FLOATS)
NO_STATE = tl.constexpr(NO_PAGE)
RUN_STRIDE = tl.constexpr(RUN_COLUMNS)
SEARCHED_RUNS = tl.constexpr(256)  # at a time
EPSILON = tl.constexpr(LENGTH_EPSILON)

# These differ by layer, pool and step. So one compilation serves them all, and is the one that the load check ran.
jit_for_any_pool = triton.jit(do_not_specialize=[*StateTables._fields, "state_pages", "page_units", "first_unit"])


@triton.jit
def read_run(runs: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, ...]:
    run = runs + RUN_STRIDE * sequence
    return tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)


@triton.jit
def is_chunked(count: tl.tensor, num_after: tl.tensor) -> tl.tensor:
    """A run with drafts needs a state for each of them, which only the token loop gives."""
    return (count >= CHUNK) & (num_after == 1)


@triton.jit
def find_chunk(num_runs: tl.tensor, runs: tl.tensor, anchor: tl.tensor, is_next: tl.tensor) -> tuple[tl.tensor, ...]:
    """A chunk's run, the index in that run of its first token, and whether there is such a chunk.

    Chunks count from the start of their run. A whole chunk holds exactly one of the step's tokens 0, 64, 128 and so on,
    and is found by that anchor's number. A run's last chunk may hold none, and then follows its last anchor's chunk.
    """
    token, total = anchor * CHUNK, tl.load(num_runs)
    num_begun = 0
    for first in range(0, total, SEARCHED_RUNS):
        sequences = first + tl.arange(0, SEARCHED_RUNS)
        first_tokens = tl.load(runs + RUN_STRIDE * sequences, mask=sequences < total, other=token + 1)
        num_begun += tl.sum((first_tokens <= token).to(tl.int32))
    sequence = tl.maximum(num_begun - 1, 0)
    first_token, count, _, num_after = read_run(runs, sequence)
    index = (token - first_token).to(tl.int32)
    start = (index // CHUNK + is_next) * CHUNK
    exists = tl.where(is_next == 0, index < count, (start < count) & (index + CHUNK >= count))
    return sequence, start, exists & (num_begun > 0) & is_chunked(count, num_after)


@triton.jit
def locate_units(
    pool: tl.tensor, page_units: tl.tensor, pages: tl.tensor, units: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Pointers to some units of the state that lies in `pages`."""
    page = tl.load(pages + units // page_units, mask=mask, other=0).to(tl.int64)
    return pool + (page * page_units + units % page_units) * UNIT


@triton.jit
def log_decay(rate: tl.tensor, time: tl.tensor) -> tl.tensor:
    """-rate * softplus(time)"""
    small = tl.exp(-tl.abs(time))
    # In float32, 1 + small would lose a small's digits, and with them a slow decay's.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return -rate * (tl.maximum(time, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small)))

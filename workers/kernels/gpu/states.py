"""How a kernel finds a sequence's tokens and its recurrent states, from `StateTables`."""

import triton
import triton.language as tl

from cachelib.batch import NO_PAGE
from cachelib.layout import STATE_UNIT_FLOATS
from workers.kernels.delta_net import RUN_COLUMNS, StateTables

UNIT = tl.constexpr(STATE_UNIT_FLOATS)
NO_STATE = tl.constexpr(NO_PAGE)
RUN_STRIDE = tl.constexpr(RUN_COLUMNS)

# These differ by layer, pool and step. So one compilation serves them all, and is the one that the self-check ran.
jit_for_any_pool = triton.jit(do_not_specialize=[*StateTables._fields, "state_pages", "page_units", "first_unit"])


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

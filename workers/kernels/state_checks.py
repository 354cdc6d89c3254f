"""Compares the kernels for delta nets and experts with their references, on the device that will run them."""

from dataclasses import replace

import numpy as np
import torch

from cachelib.batch import NO_PAGE, StatePages
from cachelib.layout import STATE_UNIT_FLOATS
from cachelib.storage import StatePool
from workers.kernels.delta_net import DeltaNet, DeltaRule, torch_delta_rule, upload_tables
from workers.kernels.experts import Experts
from workers.kernels.interface import KernelsUnavailableError

TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # relative, for one token

# A prompt's start; drafts whose first state overwrites the old one; a token after a state that must stay.
COUNTS, NUM_AFTER = np.array([10, 3, 1]), np.array([1, 2, 1])
STATES_BEFORE, STATES_AFTER, NUM_STATES = [0, 1, 4], [0, 1, 2, 3], 5
FIRST_UNIT, PAGE_UNITS = 2, 3  # so that a state starts inside a page, and its matrices cross pages
ROUTED_TOKENS = 70  # more than a tile


def agrees(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether every row is equal but for rounding in this dtype, or else in its own."""
    if found.shape != expected.shape:
        return False
    errors, sizes = (rows.flatten(1).norm(dim=1) for rows in (found.float() - expected.float(), expected.float()))
    sizes = sizes.clamp(min=sizes.mean())  # a row may be small because its terms cancel
    return bool((errors <= TOLERANCE[dtype or expected.dtype] * sizes).all())


def check_delta_rule(rule: DeltaRule, layer: DeltaNet, dtype: torch.dtype) -> None:
    """Raises KernelsUnavailableError if outputs or states are wrong for a layer of this shape, on its device."""
    device, generator = layer.taps.device, torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device)

    # A head that forgets at once would hide a wrong state.
    heads = layer.value_heads
    layer = replace(layer, taps=noise(*layer.taps.shape), decay_rate=noise(heads).abs() / 4, decay_bias=noise(heads))
    state_pages = (FIRST_UNIT + layer.state_units) // PAGE_UNITS + 1
    pages = np.random.default_rng(0).permutation(NUM_STATES * state_pages).reshape(NUM_STATES, -1)
    states = StatePages(pages[STATES_BEFORE], NUM_AFTER, pages[STATES_AFTER])
    states.before[0] = NO_PAGE
    tables = upload_tables(COUNTS, states, device)
    num_tokens = int(COUNTS.sum()) + 1  # the last is spare
    inputs = [noise(num_tokens, width).to(dtype) for width in (layer.taps.shape[1], heads, heads)]
    pool = StatePool(noise(pages.size * PAGE_UNITS, STATE_UNIT_FLOATS), PAGE_UNITS)
    expected_pool = StatePool(pool.units.clone(), PAGE_UNITS)

    found = rule(layer, pool, FIRST_UNIT, tables, *inputs)
    if not agrees(found, torch_delta_rule(layer, expected_pool, FIRST_UNIT, tables, *inputs)):
        raise KernelsUnavailableError("the delta-net kernel's outputs differ from its reference's")
    if not agrees(pool.units, expected_pool.units, dtype):
        raise KernelsUnavailableError("the delta-net kernel's states differ from its reference's")


def sample_routing(experts: Experts, top_k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Inputs, chosen experts and their weights. Every token takes the last expert, and none the first if it can."""
    num_experts, _, width = experts.up.shape
    generator, device = torch.Generator().manual_seed(0), experts.up.device
    inputs = torch.randn(ROUTED_TOKENS, width, generator=generator)
    scores = torch.rand(ROUTED_TOKENS, num_experts, generator=generator)
    scores[:, 0], scores[:, -1] = 0, 1
    weights, chosen = scores.topk(min(top_k, num_experts))
    return inputs.to(experts.up), chosen.to(device), weights.to(experts.up)

"""The kernels for delta nets and experts that each back end has, and their checks against the references."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from cachelib.batch import NO_PAGE, StatePages
from cachelib.layout import STATE_UNIT_FLOATS
from cachelib.storage import StatePool
from workers.kernels.checked import Noise, compare, sample_packed, tolerance
from workers.kernels.cpu import CpuKernels
from workers.kernels.cpu.delta_net import CpuDeltaRule
from workers.kernels.cpu.experts import CpuExperts
from workers.kernels.delta_net import DeltaNet, DeltaRule, torch_delta_rule, upload_tables
from workers.kernels.experts import Experts, MixExperts, torch_experts
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import KernelsUnavailableError

# A prompt's start; drafts whose first state overwrites the old one; a token after a state that must stay.
COUNTS, NUM_AFTER = np.array([10, 3, 1]), np.array([1, 2, 1])
STATES_BEFORE, STATES_AFTER, NUM_STATES = [0, 1, 4], [0, 1, 2, 3], 5
FIRST_UNIT, PAGE_UNITS = 2, 3  # so that a state starts inside a page, and its matrices cross pages
ROUTED_TOKENS = 70  # more than a tile


def _triton_delta_rule() -> DeltaRule:
    from workers.kernels.gpu.delta_net import triton_delta_rule  # Triton may not be installed

    return triton_delta_rule


def _triton_experts(experts: Experts) -> MixExperts:
    from workers.kernels.gpu.experts import triton_experts

    return partial(triton_experts, experts)


# By the name of the back end. Elsewhere transformers' code runs.
DELTA_RULES: dict[str, Callable[[], DeltaRule]] = {
    CpuKernels.name: CpuDeltaRule,
    TritonKernels.name: _triton_delta_rule,
}
EXPERT_KERNELS: dict[str, Callable[[Experts], MixExperts]] = {
    CpuKernels.name: CpuExperts,
    TritonKernels.name: _triton_experts,
}


def state_kernel_checks(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], None]]:
    """Like `kernel_checks`, on small layers. A job checks its own model's."""
    noise = Noise(device)

    def delta_net() -> None:
        check_delta_rule(DELTA_RULES[backend](), DeltaNet(1, 2, 128, 128, noise(4, 512), noise(2), noise(2)), dtype)

    def experts(*, is_packed: bool = False) -> None:
        shapes = (5, 160, 96), (5, 96, 80)
        up, down = (
            sample_packed(noise, shape, dtype, "fp4", 32) if is_packed else noise(*shape, dtype=dtype) / 10
            for shape in shapes
        )
        layer = Experts(up, down)
        inputs = sample_routing(layer, top_k=2)
        compare(EXPERT_KERNELS[backend](layer)(*inputs), torch_experts(layer, *inputs), tolerance(dtype))

    checks: dict[str, Callable[[], None]] = {}
    if backend in DELTA_RULES:
        checks["gated delta net"] = delta_net
    if backend in EXPERT_KERNELS:
        checks["mixture of experts"] = experts
        checks["mixture of packed experts"] = partial(experts, is_packed=True)
    return checks


def agrees(found: torch.Tensor, expected: torch.Tensor, allowed: float) -> bool:
    """Row by row. One may be small because its terms cancel, so it is allowed the error of a usual row."""
    errors, sizes = (rows.flatten(1).norm(dim=1) for rows in (found.float() - expected.float(), expected.float()))
    return bool((errors <= allowed * sizes.clamp(min=sizes.mean())).all())


def check_delta_rule(rule: DeltaRule, layer: DeltaNet, dtype: torch.dtype) -> None:
    """Raises KernelsUnavailableError if outputs or states are wrong for a layer of this shape, on its device."""
    device, heads = layer.taps.device, layer.value_heads
    noise = Noise(device)
    # A head that forgets at once would hide a wrong state.
    layer = replace(layer, taps=noise(*layer.taps.shape), decay_rate=noise(heads).abs() / 4, decay_bias=noise(heads))
    state_pages = (FIRST_UNIT + layer.state_units) // PAGE_UNITS + 1
    pages = np.random.default_rng(0).permutation(NUM_STATES * state_pages).reshape(NUM_STATES, -1)
    states = StatePages(pages[STATES_BEFORE], NUM_AFTER, pages[STATES_AFTER])
    states.before[0] = NO_PAGE
    tables = upload_tables(COUNTS, states, device)
    num_tokens = int(COUNTS.sum()) + 1  # the last is spare
    inputs = [noise(num_tokens, width, dtype=dtype) for width in (layer.taps.shape[1], heads, heads)]
    pool = StatePool(noise(pages.size * PAGE_UNITS, STATE_UNIT_FLOATS), PAGE_UNITS)
    expected_pool = StatePool(pool.units.clone(), PAGE_UNITS)

    found = rule(layer, pool, FIRST_UNIT, tables, *inputs)
    if not agrees(found, torch_delta_rule(layer, expected_pool, FIRST_UNIT, tables, *inputs), tolerance(dtype)):
        raise KernelsUnavailableError("the kernel's outputs differ from torch's")
    if not agrees(pool.units, expected_pool.units, tolerance(dtype)):
        raise KernelsUnavailableError("the kernel's states differ from torch's")


def sample_routing(experts: Experts, top_k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Inputs, chosen experts and their weights. Every token takes the last expert, and none the first if it can."""
    num_experts, _, width = experts.up.shape
    noise, dtype = Noise(experts.up.device), experts.up.dtype
    scores = noise(ROUTED_TOKENS, num_experts).sigmoid()
    scores[:, 0], scores[:, -1] = 0, 1
    weights, chosen = scores.topk(min(top_k, num_experts))
    return noise(ROUTED_TOKENS, width, dtype=dtype), chosen, weights.to(dtype)

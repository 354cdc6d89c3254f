"""Compares each op that a backend makes with the reference kernels, which take its place if the two differ."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from cachelib.batch import NO_PAGE, StatePages
from cachelib.layout import STATE_UNIT_FLOATS
from cachelib.storage import StatePool
from workers.kernels.compare import (
    TOLERANCES,
    Noise,
    agrees,
    compare,
    tolerance,
)
from workers.kernels.cpu import CpuKernels
from workers.kernels.cpu.delta_net import CpuDeltaRule
from workers.kernels.cpu.experts import CpuExperts
from workers.kernels.cpu.sampler import CpuSampler
from workers.kernels.delta_net import DeltaNet, DeltaRule, torch_delta_rule, upload_tables
from workers.kernels.experts import Experts, MixExperts
from workers.kernels.gpu import TritonKernels
from workers.kernels.gpu.sampler import TritonSampler
from workers.kernels.interface import (
    AttentionLayer,
    GatedMlp,
    Kernels,
    KernelsUnavailableError,
    ResidualNorm,
    ResidualOp,
    StepAttention,
)
from workers.kernels.linear import Linear, LinearWeights
from workers.kernels.plan import AttentionPlan, Tiling
from workers.kernels.reference import ReferenceKernels
from workers.kernels.sampler import NO_MASK, Sampler, SamplingBatch, TorchSampler

NUM_TOKENS = 19

Piece = TypeVar("Piece")
Check = Callable[[Piece, Piece], None]  # (ours, the reference); raises if they differ


# A prompt's start; drafts whose first state overwrites the old one; a token after a state that must stay.
COUNTS, NUM_AFTER = np.array([10, 3, 1]), np.array([1, 2, 1])
STATES_BEFORE, STATES_AFTER, NUM_STATES = [0, 1, 4], [0, 1, 2, 3], 5
FIRST_UNIT, PAGE_UNITS = 2, 3  # so that a state starts inside a page, and its matrices cross pages


SAMPLER_KERNELS: dict[str, Callable[[], Sampler]] = {"cpu": CpuSampler, "cuda": TritonSampler}
CHECK_VOCABULARY = 5008  # more than a tile, not whole groups, and a multiple of 16 as most vocabularies are
CHECK_DRAWS = (  # row, temperature, top-k, top-p, min-p, mask
    (0, 0.0, 0, 1.0, 0.0, NO_MASK),
    (1, 0.0, 0, 1.0, 0.0, 1),
    (0, 2.0, 0, 1.0, 0.0, NO_MASK),
    (1, 3.0, 9, 1.0, 0.0, NO_MASK),
    (0, 2.0, 0, 0.2, 0.0, NO_MASK),
    (1, 3.0, 0, 1.0, 0.3, NO_MASK),
    (0, 2.5, 300, 0.5, 0.01, 0),
    (2, 1.0, 0, 1.0, 0.0, NO_MASK),  # the row with a NaN
)


class CheckedKernels:
    """One piece of each kind and shape is checked, with its real weights. Attention is left to the load probe."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, warn: Callable[[str], None]) -> None:
        self.name = kernels.name
        self._kernels, self._dtype, self._warn = kernels, dtype, warn
        self._works: dict[Hashable, bool] = {}

    @property
    def tiling(self) -> Tiling:
        return self._kernels.tiling

    def check_attention(self, layer: AttentionLayer) -> None:
        self._kernels.check_attention(layer)

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        return self._kernels.prepare(plan, device)

    def linear(self, weights: LinearWeights) -> Linear:
        check: Check[Linear] = partial(
            compare_linear, weights=weights, dtype=self._dtype, allowed=tolerance(self._dtype, weights)
        )
        return self._make("product", weights.kind, lambda kernels: kernels.linear(weights), check)

    def norm(self, norm: ResidualNorm) -> ResidualOp:
        return self._make_residual_op("norm", norm, [], (), lambda kernels: kernels.norm(norm))

    def norm_linear(self, norm: ResidualNorm, weights: LinearWeights) -> ResidualOp:
        return self._make_residual_op(
            "norm and product", norm, [weights], weights.kind, lambda kernels: kernels.norm_linear(norm, weights)
        )

    def gated_mlp(self, mlp: GatedMlp) -> Linear:
        check: Check[Linear] = partial(
            compare_linear, weights=mlp.gate, dtype=self._dtype, allowed=tolerance(self._dtype, mlp.gate, mlp.down)
        )
        return self._make("gated MLP", _mlp_kind(mlp), lambda kernels: kernels.gated_mlp(mlp), check)

    def norm_mlp(self, norm: ResidualNorm, mlp: GatedMlp) -> ResidualOp:
        return self._make_residual_op(
            "norm and gated MLP",
            norm,
            [mlp.gate, mlp.down],
            _mlp_kind(mlp),
            lambda kernels: kernels.norm_mlp(norm, mlp),
        )

    def _make_residual_op(
        self,
        name: str,
        norm: ResidualNorm,
        layers: list[LinearWeights],
        kind: Hashable,
        make: Callable[[Kernels], ResidualOp],
    ) -> ResidualOp:
        check: Check[ResidualOp] = partial(
            compare_residual_op, norm=norm, dtype=self._dtype, allowed=tolerance(self._dtype, *layers)
        )
        norm_kind = norm.norm.weight.shape, norm.norm.weight.device, norm.update_norm is None
        return self._make(name, (norm_kind, kind), make, check)

    def _make(self, name: str, kind: Hashable, make: Callable[[Kernels], Piece], check: Check[Piece]) -> Piece:
        if (name, kind) not in self._works:
            self._works[name, kind] = True
            try:
                check(make(self._kernels), make(ReferenceKernels()))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a compiler or a driver can fail in any way
                self._works[name, kind] = False
                self._warn(f"a layer's {name} runs in plain torch, because the {self.name} kernel failed: {error}")
        return make(self._kernels if self._works[name, kind] else ReferenceKernels())


def compare_linear(found: Linear, expected: Linear, weights: LinearWeights, dtype: torch.dtype, allowed: float) -> None:
    inputs = Noise(weights.device)(NUM_TOKENS, weights.in_features, dtype=dtype)
    compare(found(inputs), expected(inputs), allowed)


def compare_residual_op(
    found: ResidualOp, expected: ResidualOp, norm: ResidualNorm, dtype: torch.dtype, allowed: float
) -> None:
    noise, width = Noise(norm.norm.weight.device), len(norm.norm.weight)
    for update in (noise(NUM_TOKENS, width, dtype=dtype), None):
        residual = 3 * noise(NUM_TOKENS, width, dtype=dtype)
        expected_residual = residual.clone()
        compare(found(update, residual), expected(update, expected_residual), allowed)
        compare(residual, expected_residual, TOLERANCES[dtype])


def _mlp_kind(mlp: GatedMlp) -> Hashable:
    return mlp.gate.kind, mlp.down.kind, mlp.activation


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


def load_sampler(device: torch.device, warn: Callable[[str], None]) -> Sampler:
    if device.type not in SAMPLER_KERNELS:
        return TorchSampler()
    found = _checked_kernel(device)
    if isinstance(found, str):
        warn(f"tokens are sampled in plain torch, because a faster way failed: {found}")
        return TorchSampler()
    return found


def check_sampler(sampler: Sampler, device: torch.device) -> None:
    """Raises KernelsUnavailableError unless the sampler agrees with the reference, which runs on the CPU."""
    scores, batch = _check_inputs()
    reference = TorchSampler()
    # Triton compiles a kernel for each dtype; C reads only float32.
    dtypes = [torch.float32] if device.type == "cpu" else [torch.float32, torch.bfloat16, torch.float16]
    for rounded in map(scores.to, dtypes):
        on_device = rounded.to(device)
        if not torch.equal(sampler.sample(on_device, batch).cpu(), reference.sample(rounded, batch)):
            raise KernelsUnavailableError(f"the {sampler.name} sampler picks wrong tokens in {rounded.dtype}")
        found, expected = torch.stack(sampler.log_totals(on_device)), torch.stack(reference.log_totals(rounded))
        if not torch.allclose(found.cpu(), expected, atol=1e-4, equal_nan=True):
            raise KernelsUnavailableError(f"the {sampler.name} sampler sums probabilities wrongly in {rounded.dtype}")


@functools.cache
def _checked_kernel(device: torch.device) -> Sampler | str:
    """The device's sampler kernel, or what is wrong with it."""
    try:
        sampler = SAMPLER_KERNELS[device.type]()
        check_sampler(sampler, device)
    except Exception as error:  # a compiler can fail in any way
        return str(error) or type(error).__name__
    return sampler


def _check_inputs() -> tuple[torch.Tensor, SamplingBatch]:
    random = np.random.default_rng(0)
    scores = 2 * torch.from_numpy(random.standard_normal((3, CHECK_VOCABULARY), np.float32))
    scores[2, 4100] = torch.nan
    rows, temperatures, top_ks, top_ps, min_ps, mask_rows = map(np.array, zip(*CHECK_DRAWS, strict=True))
    batch = SamplingBatch(
        rows=rows,
        temperatures=temperatures.astype(np.float32),
        top_ks=top_ks,
        top_ps=top_ps,
        min_ps=min_ps,
        noise_keys=random.integers(2**64, size=len(rows), dtype=np.uint64),
        positions=np.arange(len(rows)),
        mask_rows=mask_rows,
        masks=random.integers(2**32, size=(2, -(-CHECK_VOCABULARY // 32)), dtype=np.uint32),
    )
    return scores, batch

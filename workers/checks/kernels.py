"""Compares each op that a backend makes with the reference kernels, which take its place if the two differ."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from cachelib.batch import NO_PAGE, StatePages
from cachelib.layout import STATE_UNIT_FLOATS
from cachelib.storage import StatePool
from workers.kernels.compare import MismatchError, Noise, Warn, compare, fall_back, op_tolerance, sample_routing
from workers.kernels.cpu.sampler import CpuSampler
from workers.kernels.delta_net import DeltaNet, DeltaRule, torch_delta_rule, upload_tables
from workers.kernels.experts import Experts, MixExperts, torch_experts
from workers.kernels.gpu.sampler import TritonSampler
from workers.kernels.interface import (
    Activation,
    AttentionLayer,
    GatedMlp,
    Kernels,
    LayerNorm,
    PostNormOp,
    ResidualNorm,
    ResidualOp,
    StepAttention,
)
from workers.kernels.linear import Linear, LinearWeights
from workers.kernels.plan import AttentionPlan, Tiling
from workers.kernels.quantized import QuantizedMatrix
from workers.kernels.reference import ReferenceKernels
from workers.kernels.sampler import NO_MASK, Sampler, SamplingBatch, TorchSampler

NUM_TOKENS = 19

REFERENCE = ReferenceKernels()

Op = TypeVar("Op")
Check = Callable[[Any], None]  # of an op; raises MismatchError, or the kernel's own error

# A prompt's start; drafts whose first state overwrites the old one; a run after a state that must stay. That run is one
# token, and then long enough for the chunked form.
STEP_COUNTS, NUM_AFTER = np.array([(10, 3, 1), (1, 3, 150)]), np.array([1, 2, 1])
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
    """One op of each kind and shape is checked, with its real weights. Attention is left to the checks of the model.

    If an op is wrong on this device, only that op falls back.
    """

    def __init__(self, kernels: Kernels, dtype: torch.dtype, warn: Warn, *, checks_layers: bool = True) -> None:
        """Without `checks_layers`, matmuls and norms are left to the checks of the model too."""
        self._kernels, self._dtype, self._warn, self._checks_layers = kernels, dtype, warn, checks_layers
        self._works: dict[Hashable, bool] = {}
        self.name, self.is_batch_invariant = kernels.name, kernels.is_batch_invariant
        self.supports_graphs, self.prepacks_weights = kernels.supports_graphs, kernels.prepacks_weights
        self.replaces_modules, self.has_encoder_attention = kernels.replaces_modules, kernels.has_encoder_attention
        self.has_int16_matmul, self.has_int16_cache = kernels.has_int16_matmul, kernels.has_int16_cache

    @property
    def tiling(self) -> Tiling:
        return self._kernels.tiling

    def check_attention(self, layer: AttentionLayer) -> None:
        self._kernels.check_attention(layer)

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        return self._kernels.prepare(plan, device)

    def linear(self, weights: LinearWeights) -> Linear:
        check = partial(check_linear, weights=weights, dtype=self._dtype)
        return self._layer("matmul", weights.kind, lambda kernels: kernels.linear(weights), check)

    def norm(self, norm: ResidualNorm) -> ResidualOp:
        check = partial(check_norm, norm=norm, dtype=self._dtype)
        return self._layer("norm", _norm_kind(norm), lambda kernels: kernels.norm(norm), check)

    def norm_linear(self, norm: ResidualNorm, weights: LinearWeights) -> ResidualOp:
        check = partial(check_norm_linear, norm=norm, weights=weights, dtype=self._dtype)
        kind = _norm_kind(norm), weights.kind
        return self._layer("norm and matmul", kind, lambda kernels: kernels.norm_linear(norm, weights), check)

    def gated_mlp(self, mlp: GatedMlp) -> Linear:
        check = partial(check_gated_mlp, mlp=mlp, dtype=self._dtype)
        return self._layer("gated MLP", _mlp_kind(mlp), lambda kernels: kernels.gated_mlp(mlp), check)

    def norm_mlp(self, norm: ResidualNorm, mlp: GatedMlp) -> ResidualOp:
        check = partial(check_norm_mlp, norm=norm, mlp=mlp, dtype=self._dtype)
        kind = _norm_kind(norm), _mlp_kind(mlp)
        return self._layer("norm and gated MLP", kind, lambda kernels: kernels.norm_mlp(norm, mlp), check)

    def activated_linear(self, weights: LinearWeights, activation: Activation) -> Linear | None:
        """Only the C kernels have this and the next, and their layers are left to the checks of the model."""
        return self._kernels.activated_linear(weights, activation)

    def linear_post_norm(self, weights: LinearWeights, norm: LayerNorm) -> PostNormOp | None:
        return self._kernels.linear_post_norm(weights, norm)

    def delta_rule(self, layer: DeltaNet, dtype: torch.dtype) -> DeltaRule | None:
        return self._make(
            "gated delta nets run on transformers' code",
            (layer.taps.device, layer.taps.shape, layer.state_units),
            lambda kernels: kernels.delta_rule(layer, dtype),
            partial(check_delta_rule, layer=layer, dtype=dtype),
        )

    def experts(self, experts: Experts) -> MixExperts | None:
        return self._make(
            "experts run on transformers' code",
            _experts_kind(experts),
            lambda kernels: kernels.experts(experts),
            partial(check_experts, experts=experts, is_int16=self.has_int16_matmul),
        )

    def _layer(self, name: str, kind: Hashable, make: Callable[[Kernels], Op], check: Check) -> Op:
        if not self._checks_layers:
            return make(self._kernels)
        return self._make(f"a layer's {name} runs in plain torch", kind, make, check)

    def _make(self, outcome: str, kind: Hashable, make: Callable[[Kernels], Op], check: Check) -> Op:
        if (outcome, kind) in self._works:
            return make(self._kernels if self._works[outcome, kind] else REFERENCE)

        def checked() -> Op:
            if (op := make(self._kernels)) is not None:
                check(op)
            self._works[outcome, kind] = True
            return op

        def reference() -> Op:
            self._works[outcome, kind] = self.is_batch_invariant = False
            return make(REFERENCE)

        return fall_back(outcome, checked, reference, self._warn)


def _norm_kind(norm: ResidualNorm) -> Hashable:
    return norm.norm.weight.shape, norm.norm.weight.device, norm.update_norm is None


def _mlp_kind(mlp: GatedMlp) -> Hashable:
    return mlp.gate.kind, mlp.down.kind, mlp.activation


def _experts_kind(experts: Experts) -> Hashable:
    is_quantized = tuple(isinstance(matrices, QuantizedMatrix) for matrices in (experts.up, experts.down))
    return experts.up.device, experts.up.shape, is_quantized, experts.activation is None


def check_linear(op: Linear, weights: LinearWeights, dtype: torch.dtype) -> None:
    _compare_linear(op, REFERENCE.linear(weights), dtype, weights)


def check_gated_mlp(op: Linear, mlp: GatedMlp, dtype: torch.dtype) -> None:
    _compare_linear(op, REFERENCE.gated_mlp(mlp), dtype, mlp.gate, mlp.down)


def check_norm(op: ResidualOp, norm: ResidualNorm, dtype: torch.dtype) -> None:
    _compare_after_norm(op, REFERENCE.norm(norm), norm, dtype)


def check_norm_linear(op: ResidualOp, norm: ResidualNorm, weights: LinearWeights, dtype: torch.dtype) -> None:
    _compare_after_norm(op, REFERENCE.norm_linear(norm, weights), norm, dtype, weights)


def check_norm_mlp(op: ResidualOp, norm: ResidualNorm, mlp: GatedMlp, dtype: torch.dtype) -> None:
    _compare_after_norm(op, REFERENCE.norm_mlp(norm, mlp), norm, dtype, mlp.gate, mlp.down)


def _compare_linear(op: Linear, reference: Linear, dtype: torch.dtype, *layers: LinearWeights) -> None:
    inputs = Noise(layers[0].device)(NUM_TOKENS, layers[0].in_features, dtype=dtype)
    compare(op(inputs), reference(inputs), op_tolerance(dtype, *layers))


def _compare_after_norm(
    op: ResidualOp, reference: ResidualOp, norm: ResidualNorm, dtype: torch.dtype, *layers: LinearWeights
) -> None:
    noise, width = Noise(norm.norm.weight.device), len(norm.norm.weight)
    for update in (noise(NUM_TOKENS, width, dtype=dtype), None):
        residual = 3 * noise(NUM_TOKENS, width, dtype=dtype)
        expected_residual = residual.clone()
        compare(op(update, residual), reference(update, expected_residual), op_tolerance(dtype, *layers))
        compare(residual, expected_residual, op_tolerance(dtype), "its residuals")


def check_experts(op: MixExperts, experts: Experts, *, is_int16: bool = False) -> None:
    inputs = sample_routing(experts)
    compare(op(*inputs), torch_experts(experts, *inputs), op_tolerance(torch.int16 if is_int16 else experts.up.dtype))


def check_delta_rule(rule: DeltaRule, layer: DeltaNet, dtype: torch.dtype) -> None:
    """Compares outputs and states for a layer of this shape, on its device."""
    device, heads = layer.taps.device, layer.value_heads
    noise = Noise(device)
    # A head that forgets at once would hide a wrong state.
    layer = replace(layer, taps=noise(*layer.taps.shape), decay_rate=noise(heads).abs() / 4, decay_bias=noise(heads))
    state_pages = (FIRST_UNIT + layer.state_units) // PAGE_UNITS + 1
    pages = np.random.default_rng(0).permutation(NUM_STATES * state_pages).reshape(NUM_STATES, -1)
    states = StatePages(pages[STATES_BEFORE], NUM_AFTER, pages[STATES_AFTER])
    states.before[0] = NO_PAGE
    for counts in STEP_COUNTS:
        tables = upload_tables(counts, states, device)
        num_tokens = int(counts.sum()) + 1  # the last is spare
        inputs = [noise(num_tokens, width, dtype=dtype) for width in (layer.taps.shape[1], heads, heads)]
        pool = StatePool(noise(pages.size * PAGE_UNITS, STATE_UNIT_FLOATS), PAGE_UNITS)
        expected_pool = StatePool(pool.units.clone(), PAGE_UNITS)

        found = rule(layer, pool, FIRST_UNIT, tables, *inputs)
        compare(found, torch_delta_rule(layer, expected_pool, FIRST_UNIT, tables, *inputs), op_tolerance(dtype))
        compare(pool.units, expected_pool.units, op_tolerance(dtype), "its states")


def load_sampler(device: torch.device, warn: Warn) -> Sampler:
    if device.type not in SAMPLER_KERNELS:
        return TorchSampler()
    return fall_back("tokens are sampled in plain torch", partial(_checked_kernel, device), TorchSampler, warn)


def check_sampler(sampler: Sampler, device: torch.device) -> None:
    """The reference runs on the CPU."""
    scores, batch = _check_inputs()
    reference = TorchSampler()
    # Triton compiles a kernel for each dtype; C reads only float32.
    dtypes = [torch.float32] if device.type == "cpu" else [torch.float32, torch.bfloat16, torch.float16]
    for rounded in map(scores.to, dtypes):
        on_device = rounded.to(device)
        if not torch.equal(sampler.sample(on_device, batch).cpu(), reference.sample(rounded, batch)):
            raise MismatchError(f"the {sampler.name} sampler picks wrong tokens in {rounded.dtype}")
        found, expected = torch.stack(sampler.log_totals(on_device)), torch.stack(reference.log_totals(rounded))
        if not torch.allclose(found.cpu(), expected, atol=1e-4, equal_nan=True):
            raise MismatchError(f"the {sampler.name} sampler sums probabilities wrongly in {rounded.dtype}")


@functools.cache
def _checked_kernel(device: torch.device) -> Sampler:
    sampler = SAMPLER_KERNELS[device.type]()
    check_sampler(sampler, device)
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

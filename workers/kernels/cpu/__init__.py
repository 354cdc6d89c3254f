"""Kernels in C, compiled for the CPU they run on. A token's bits depend on no other token in the batch.

They take and give float32. In between, matmuls and attention compute in float32 or in int16.
"""

import torch

from workers.kernels.cpu.attention import HEAD_DIM_STEP, MAX_HEAD_DIM, MAX_QUERY_DIM, CpuStep
from workers.kernels.cpu.delta_net import CpuDeltaRule
from workers.kernels.cpu.experts import CpuExperts
from workers.kernels.cpu.library import NATIVE, load_library
from workers.kernels.cpu.linear import PanelLinear
from workers.kernels.cpu.norm import CpuResidualNorm, residual_layer_norm
from workers.kernels.delta_net import DeltaNet, DeltaRule
from workers.kernels.experts import Experts, MixExperts
from workers.kernels.interface import (
    Activation,
    AttentionLayer,
    GatedMlp,
    KernelsUnavailableError,
    LayerNorm,
    PostNormOp,
    ResidualNorm,
    ResidualOp,
    StepAttention,
    after_norm,
)
from workers.kernels.linear import Linear, LinearWeights, simulate_w8a8
from workers.kernels.plan import AttentionPlan, Tiling


class CpuKernels:
    name = "cpu-kernel"
    is_batch_invariant = prepacks_weights = replaces_modules = has_encoder_attention = True
    supports_graphs = False

    def __init__(
        self, target_flags: tuple[str, ...] = NATIVE, *, has_int16_matmul: bool = False, has_int16_cache: bool = False
    ) -> None:
        self._library = load_library(target_flags)
        self.has_int16_matmul, self.has_int16_cache = has_int16_matmul, has_int16_cache
        self.tiling = Tiling(key_tile=self._library.key_tile(has_int16_cache))

    def check_attention(self, layer: AttentionLayer) -> None:
        for dim in (layer.shape.key_dim, layer.shape.value_dim):
            if dim % HEAD_DIM_STEP or dim > MAX_HEAD_DIM:
                raise KernelsUnavailableError(f"they do not handle attention heads of size {dim}")
        if layer.query_dim > MAX_QUERY_DIM:
            raise KernelsUnavailableError(f"they do not handle latent attention of size {layer.query_dim}")

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        return CpuStep(self._library, plan)

    def linear(self, weights: LinearWeights) -> Linear:
        return simulate_w8a8(weights, PanelLinear(self._library, [weights], is_int16=self.has_int16_matmul))

    def norm(self, norm: ResidualNorm) -> ResidualOp:
        return CpuResidualNorm(self._library, norm)

    def norm_linear(self, norm: ResidualNorm, weights: LinearWeights) -> ResidualOp:
        return after_norm(self.norm(norm), self.linear(weights))

    def gated_mlp(self, mlp: GatedMlp) -> Linear:
        gate_and_up = PanelLinear(self._library, [mlp.gate, mlp.up], mlp.activation, is_int16=self.has_int16_matmul)
        gated, down = simulate_w8a8(mlp.gate, gate_and_up), self.linear(mlp.down)
        return lambda inputs: down(gated(inputs))

    def norm_mlp(self, norm: ResidualNorm, mlp: GatedMlp) -> ResidualOp:
        return after_norm(self.norm(norm), self.gated_mlp(mlp))

    def activated_linear(self, weights: LinearWeights, activation: Activation) -> Linear | None:
        return simulate_w8a8(weights, PanelLinear(self._library, [weights], activation, is_int16=self.has_int16_matmul))

    def linear_post_norm(self, weights: LinearWeights, norm: LayerNorm) -> PostNormOp | None:
        linear = self.linear(weights)
        return lambda inputs, residual: residual_layer_norm(self._library, norm, linear(inputs), residual)

    def delta_rule(self, layer: DeltaNet, dtype: torch.dtype) -> DeltaRule | None:
        return CpuDeltaRule(self._library)

    def experts(self, experts: Experts) -> MixExperts | None:
        return CpuExperts(self._library, experts, is_int16=self.has_int16_matmul)

"""Kernels in Triton, which comes with torch's CUDA builds.

Importing this package, or `graphs`, does not import Triton. A kernel's arguments in capitals are compiled in.
"""

import importlib.util
from functools import partial

import torch

from workers.kernels.delta_net import DeltaNet, DeltaRule
from workers.kernels.experts import Experts, MixExperts
from workers.kernels.gpu.tiles import MAX_HEAD_DIM, TILING, tiling_for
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
)
from workers.kernels.linear import Linear, LinearWeights
from workers.kernels.plan import AttentionPlan


class TritonKernels:
    name = "triton"
    is_batch_invariant = supports_graphs = replaces_modules = True
    prepacks_weights = has_encoder_attention = has_int16_matmul = has_int16_cache = False

    def __init__(self) -> None:
        if importlib.util.find_spec("triton") is None:
            raise KernelsUnavailableError("Triton is not installed")
        from workers.kernels.gpu.layers import LayerFactory
        from workers.kernels.gpu.step import TritonStep

        self.tiling = TILING
        self._layers, self._make_step = LayerFactory(), TritonStep.of

    def check_attention(self, layer: AttentionLayer) -> None:
        """It also fits `tiling` to this layer."""
        for dim in (layer.shape.key_dim, layer.shape.value_dim):
            if dim > MAX_HEAD_DIM or dim % 4:
                raise KernelsUnavailableError(f"they do not handle attention heads of size {dim}")
        self.tiling = tiling_for(layer, self.tiling)

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        return self._make_step(plan, device, self.tiling)

    def linear(self, weights: LinearWeights) -> Linear:
        return self._layers.linear(weights)

    def norm(self, norm: ResidualNorm) -> ResidualOp:
        return self._layers.after_norm(norm, None)

    def norm_linear(self, norm: ResidualNorm, weights: LinearWeights) -> ResidualOp:
        return self._layers.after_norm(norm, self._layers.linear(weights))

    def gated_mlp(self, mlp: GatedMlp) -> Linear:
        return self._layers.mlp(mlp)

    def norm_mlp(self, norm: ResidualNorm, mlp: GatedMlp) -> ResidualOp:
        return self._layers.after_norm(norm, self._layers.mlp(mlp))

    def activated_linear(self, weights: LinearWeights, activation: Activation) -> Linear | None:
        return None

    def linear_post_norm(self, weights: LinearWeights, norm: LayerNorm) -> PostNormOp | None:
        return None

    def delta_rule(self, layer: DeltaNet, dtype: torch.dtype) -> DeltaRule | None:
        from workers.kernels.gpu.delta_net import triton_delta_rule

        return triton_delta_rule

    def experts(self, experts: Experts) -> MixExperts | None:
        from workers.kernels.gpu.experts import triton_experts

        return partial(triton_experts, experts)

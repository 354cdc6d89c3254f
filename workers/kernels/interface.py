"""What the model runners ask of a set of kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from cachelib.layout import LayerShape
from cachelib.storage import LayerPool
from workers.kernels.delta_net import DeltaNet, DeltaRule
from workers.kernels.experts import Experts, MixExperts
from workers.kernels.linear import Linear, LinearWeights
from workers.kernels.plan import AttentionPlan, Tiling

Activation = Literal["silu", "gelu", "gelu_tanh"]
# (update or None, residual), both [tokens, width] -> [tokens, out]. See `ResidualNorm`.
ResidualOp = Callable[[torch.Tensor | None, torch.Tensor], torch.Tensor]

PostNormOp = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (inputs, residual), both contiguous


class KernelsUnavailableError(Exception):
    """These kernels cannot be built or used here."""


@dataclass(frozen=True, eq=False)
class RmsNorm:
    weight: torch.Tensor  # float32 [width]; Gemma's "1 +" is already added
    epsilon: float

    def to(self, device: torch.device) -> "RmsNorm":
        return RmsNorm(self.weight.to(device), self.epsilon)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: torch.Tensor  # float32 [width]
    bias: torch.Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class ResidualNorm:
    """residual += update (in place; through `update_norm` first, as in Gemma 2 and 3); then norm(residual)."""

    norm: RmsNorm
    update_norm: RmsNorm | None = None


@dataclass(frozen=True, eq=False)
class GatedMlp:
    """down(activation(gate(x)) * up(x))"""

    gate: LinearWeights
    up: LinearWeights
    down: LinearWeights
    activation: Activation


@dataclass(frozen=True, eq=False)
class Rotary:
    """Each head's norm if any, then rotation by halves of its first 2 * cos.shape[1] features."""

    cos: torch.Tensor  # float32 [context, rotated features / 2], by position; 0 columns in a layer without
    sin: torch.Tensor
    query_norm: RmsNorm | None = None  # over one head
    key_norm: RmsNorm | None = None
    is_by_token: bool = False  # the tables have a row for each token of the step, not for each position


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    shape: LayerShape
    heads: int
    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    sinks: torch.Tensor | None = None  # float32 [heads]: one more score, with no value
    bias: torch.Tensor | None = None  # float32 [heads, context], by how far back the key is
    # In latent attention the values are the latent, and the keys only their rotary part. A query's first features
    # meet the key, and its others the value.
    is_latent: bool = False

    @property
    def query_dim(self) -> int:
        return self.shape.key_dim + self.is_latent * self.shape.value_dim


def after_norm(norm: ResidualOp, linear: Linear) -> ResidualOp:
    """For a backend that does not fuse the two."""
    return lambda update, residual: linear(norm(update, residual))


class StepAttention(Protocol):
    def __call__(
        self,
        layer: AttentionLayer,
        pool: LayerPool,
        query: torch.Tensor,  # [heads, tokens, query_dim]
        new: tuple[torch.Tensor, torch.Tensor] | None,  # keys and values: [num_kv_heads, slots, dim]
    ) -> torch.Tensor:  # [tokens, heads, value_dim]
        """Stores any new keys and values in the plan's slots, then attends to what the pool holds."""

    def attend_fused(self, layer: AttentionLayer, pool: LayerPool, qkv: torch.Tensor, rotary: Rotary) -> torch.Tensor:
        """Norms and rotates at the plan's positions, stores keys and values, and attends: [tokens, heads * dim].

        `qkv` is [tokens, (heads + 2 * num_kv_heads) * dim], straight from the matmul, and may be overwritten.
        """


class Kernels(Protocol):
    """The factories are called once, at load. They prepack or join weights, and keep none that they do not need."""

    name: str
    is_batch_invariant: bool  # whether they promise that a token's bits do not depend on the rest of its step
    supports_graphs: bool  # whether a step's launches can be recorded as a CUDA graph
    prepacks_weights: bool  # whether an op has its own copy of the weights, and beats torch's matmul with it
    replaces_modules: bool  # whether they beat the modules of a transformers model
    has_encoder_attention: bool  # whether their attention beats torch's where there is no KV cache
    has_int16_matmul: bool  # whether they round float weights and inputs to int16
    has_int16_cache: bool  # whether their attention wants the KV cache in int16

    @property
    def tiling(self) -> Tiling:
        """What attention is planned with. Read it after `check_attention`, which may change it."""

    def check_attention(self, layer: AttentionLayer) -> None:
        """Raises KernelsUnavailableError for a layer that these kernels do not handle."""

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        """Does, once a step, the work that the layers on a device share."""

    def linear(self, weights: LinearWeights) -> Linear: ...

    def norm(self, norm: ResidualNorm) -> ResidualOp: ...

    def norm_linear(self, norm: ResidualNorm, weights: LinearWeights) -> ResidualOp: ...

    def gated_mlp(self, mlp: GatedMlp) -> Linear: ...

    def norm_mlp(self, norm: ResidualNorm, mlp: GatedMlp) -> ResidualOp: ...

    def activated_linear(self, weights: LinearWeights, activation: Activation) -> Linear | None:
        """activation(linear(x)). None leaves it to transformers' code."""

    def linear_post_norm(self, weights: LinearWeights, norm: LayerNorm) -> PostNormOp | None:
        """norm(linear(x) + residual), as in BERT. None leaves it to transformers' code."""

    def delta_rule(self, layer: DeltaNet, dtype: torch.dtype) -> DeltaRule | None:
        """None leaves the layer to transformers' code. `dtype` is that of the activations."""

    def experts(self, experts: Experts) -> MixExperts | None:
        """None leaves the layer to transformers' code."""

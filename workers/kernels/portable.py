"""Every kernel in plain torch: for any device, and the reference for other kernels.

As in those, the arithmetic between two products is float32, and its result is rounded once.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from cachelib.storage import LayerPool
from workers.kernels.interface import (
    Activation,
    AttentionLayer,
    GatedMlp,
    ResidualNorm,
    ResidualOp,
    RmsNorm,
    Rotary,
    StepAttention,
)
from workers.kernels.linear import Linear, LinearWeights, join, torch_linear
from workers.kernels.plan import AttentionPlan, Tiling
from workers.kernels.portable_attention import PortableAttention

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class PortableKernels:
    name = "torch"
    tiling = Tiling()

    def check_attention(self, layer: AttentionLayer) -> None:
        """They handle every layer."""

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        return _PortableStep(plan, device)

    def linear(self, weights: LinearWeights) -> Linear:
        return torch_linear(weights)

    def norm(self, norm: ResidualNorm) -> ResidualOp:
        return partial(_add_and_normalize, norm)

    def norm_linear(self, norm: ResidualNorm, weights: LinearWeights) -> ResidualOp:
        return _after_norm(norm, self.linear(weights))

    def gated_mlp(self, mlp: GatedMlp) -> Linear:
        gate_and_up, down = self.linear(join([mlp.gate, mlp.up])), self.linear(mlp.down)
        activation = ACTIVATIONS[mlp.activation]

        def gated_mlp(inputs: torch.Tensor) -> torch.Tensor:
            gate, up = gate_and_up(inputs).chunk(2, dim=1)
            return down((activation(gate.float()) * up).to(inputs.dtype))

        return gated_mlp

    def norm_mlp(self, norm: ResidualNorm, mlp: GatedMlp) -> ResidualOp:
        return _after_norm(norm, self.gated_mlp(mlp))


class _PortableStep(PortableAttention):
    def attend_fused(self, layer: AttentionLayer, pool: LayerPool, qkv: torch.Tensor, rotary: Rotary) -> torch.Tensor:
        query, key, value = rotated_heads(layer, qkv, rotary, self._positions)
        return self(layer, pool, query, (key, value)).flatten(1)


def rms_norm(norm: RmsNorm, inputs: torch.Tensor) -> torch.Tensor:
    """Over the last axis. The result is float32."""
    return functional.rms_norm(inputs.float(), norm.weight.shape, norm.weight, norm.epsilon)


def rotated_heads(
    layer: AttentionLayer, qkv: torch.Tensor, rotary: Rotary, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Queries, keys and values as attention takes them: [heads, tokens, dim]."""
    heads = qkv.unflatten(1, (-1, layer.shape.key_dim)).transpose(0, 1)
    query, key, value = heads.split([layer.heads, layer.shape.key_heads, layer.shape.key_heads])
    cos, sin = (table if rotary.is_by_token else table[positions] for table in (rotary.cos, rotary.sin))
    half = cos.shape[1]

    def rotate(vectors: torch.Tensor, norm: RmsNorm | None) -> torch.Tensor:
        normed = rms_norm(norm, vectors) if norm else vectors
        low, high, rest = normed.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(qkv.dtype)

    return rotate(query, rotary.query_norm), rotate(key, rotary.key_norm), value


def _add_and_normalize(norm: ResidualNorm, update: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
    if update is not None:
        residual += rms_norm(norm.update_norm, update) if norm.update_norm else update
    return rms_norm(norm.norm, residual).to(residual.dtype)


def _after_norm(norm: ResidualNorm, linear: Linear) -> ResidualOp:
    return lambda update, residual: linear(_add_and_normalize(norm, update, residual))

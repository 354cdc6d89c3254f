"""Replaces the parts of a stock model that the kernels compute faster."""

from functools import partial
from typing import Any

import torch
from torch import nn

from workers.kernels.interface import Kernels, ResidualNorm
from workers.kernels.linear import Linear
from workers.kernels.portable import PortableKernels
from workers.models.linears import READ_NOT_CALLED, linear_weights
from workers.models.matching.behaviour import or_none
from workers.models.matching.parts import is_spelled_out_gelu, match_gated_mlp, match_rms_norm


class KernelModule(nn.Module):
    """Applies a function of [tokens, features] to the last axis."""

    def __init__(self, function: Linear, like: torch.Tensor) -> None:
        super().__init__()
        self._function = function
        self.weight = like.new_empty(0)  # modeling code asks it for a dtype

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # The move stands in for any hook of accelerate's on the original.
        out = self._function(inputs.reshape(-1, inputs.shape[-1]).to(self.weight.device).contiguous())
        return out.reshape(*inputs.shape[:-1], out.shape[1])


def swap_modules(parent: nn.Module, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> None:
    """With the torch kernels, the last resort, every module stays as it is."""
    if isinstance(kernels, PortableKernels):
        return
    # By name, so that each original is released before the next is packed.
    for name in [name for name, _ in parent.named_children() if name not in READ_NOT_CALLED]:
        if replacement := _replacement(parent.get_submodule(name), kernels, dtype, device):
            setattr(parent, name, replacement)
        else:
            swap_modules(parent.get_submodule(name), kernels, dtype, device)


def _replacement(module: Any, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> nn.Module | None:
    if weights := linear_weights(module):
        is_cublas = (
            weights.values.is_cuda and weights.scales is None and weights.packed is None
        )  # already the fastest product there
        return None if is_cublas else KernelModule(kernels.linear(weights), module.weight)
    if mlp := or_none(match_gated_mlp)(module):
        return KernelModule(kernels.gated_mlp(mlp), module.down_proj.weight)
    if norm := or_none(match_rms_norm)(module):
        return KernelModule(partial(kernels.norm(ResidualNorm(norm)), None), module.weight)
    return nn.GELU(approximate="tanh") if is_spelled_out_gelu(module, dtype, device) else None

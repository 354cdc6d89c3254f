"""Replaces a model's linear layers, gated MLPs, norms, activations and attention blocks with fused kernels.

A fused module is swapped in only where it reproduces the original on test inputs, so no class
name has to be trusted.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation

from workers.kernels.cpu.library import address
from workers.kernels.cpu.linear import PackedLinear, layer_of
from workers.kernels.cpu.rotary import fuse_attention
from workers.kernels.int8 import READ_NOT_CALLED

# Inputs of these sizes tell apart an epsilon, a clamp or another activation.
TEST_SCALES = (1e-4, 1e-2, 1.0, 100.0)
GATED_MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


class RmsNorm(nn.Module):
    def __init__(self, library: ctypes.CDLL, weight: torch.Tensor, epsilon: float) -> None:
        super().__init__()
        self._library, self.weight, self._epsilon = library, weight.detach().contiguous(), epsilon

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        width = inputs.shape[-1]
        if width != self.weight.shape[0]:
            raise ValueError(f"expected {self.weight.shape[0]} features, got {width}")
        inputs = inputs.contiguous()
        out = torch.empty_like(inputs)
        self._library.rms_norm(
            address(inputs),
            address(self.weight),
            address(out),
            inputs.numel() // width,
            width,
            self._epsilon,
            torch.get_num_threads(),
        )
        return out


def swap_modules(parent: nn.Module, library: ctypes.CDLL) -> None:
    # By name, so that each original is released before the next is packed.
    for name in [name for name, _ in parent.named_children() if name not in READ_NOT_CALLED]:
        child = parent.get_submodule(name)
        replacement = _linear(child, library) or _gated_mlp(child, library) or _rms_norm(child, library)
        replacement = replacement or _gelu(child) or fuse_attention(child, library, _test_inputs)
        if replacement is None:
            swap_modules(child, library)
        else:
            setattr(parent, name, replacement)


def _linear(module: nn.Module, library: ctypes.CDLL) -> nn.Module | None:
    return PackedLinear(library, layer) if (layer := layer_of(module)) else None


def _gated_mlp(module: Any, library: ctypes.CDLL) -> nn.Module | None:
    gate, up, down = (layer_of(getattr(module, name, None)) for name in GATED_MLP_PARTS)
    if not (gate and up and down):
        return None

    def as_fused(inputs: torch.Tensor) -> Any:
        return module.down_proj(nn.functional.silu(module.gate_proj(inputs)) * module.up_proj(inputs))

    if not _agree(module, as_fused, module.gate_proj.in_features):
        return None
    return nn.Sequential(PackedLinear(library, up, gate), PackedLinear(library, down))


def _rms_norm(module: nn.Module, library: ctypes.CDLL) -> nn.Module | None:
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if not isinstance(weight, nn.Parameter) or weight.ndim != 1 or not isinstance(epsilon, float):
        return None
    fused = RmsNorm(library, weight, epsilon)
    return fused if _agree(module, fused, len(weight)) else None


def _gelu(module: nn.Module) -> nn.Module | None:
    """GPT-2's spells the formula out, in eight passes over memory."""
    fused = nn.GELU(approximate="tanh")
    return fused if isinstance(module, NewGELUActivation) and _agree(module, fused, 64) else None


def _test_inputs(width: int) -> torch.Tensor:
    noise = torch.randn(1, len(TEST_SCALES), width, generator=torch.Generator().manual_seed(0))
    return (noise + 0.5) * torch.tensor(TEST_SCALES)[:, None]


def _agree(original: nn.Module, fused: Callable[[torch.Tensor], torch.Tensor], width: int) -> bool:
    if len(inspect.signature(original.forward).parameters) != 1:  # a gated norm, say
        return False
    inputs = _test_inputs(width)
    expected = original(inputs)
    if not isinstance(expected, torch.Tensor):
        return False
    error = (fused(inputs) - expected).abs().amax(-1)
    return bool((error <= 1e-4 * expected.abs().amax(-1)).all())

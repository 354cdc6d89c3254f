"""Replaces a model's linear layers, gated MLPs and norms with the C kernels.

A fused module is swapped in only where it reproduces the original on test inputs, so no class
name has to be trusted.
"""

import ctypes
import inspect

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from workers.kernels.cpu.library import address
from workers.kernels.cpu.linear import PackedLinear

# Inputs of these sizes tell apart an epsilon, a clamp or another activation.
TEST_SCALES = (1e-4, 1e-2, 1.0, 100.0)
GATED_MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
READ_NOT_CALLED = {"dt_proj"}  # Mamba multiplies by this layer's weight itself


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
        if replacement is None:
            swap_modules(child, library)
        else:
            setattr(parent, name, replacement)


def _linear(module: nn.Module, library: ctypes.CDLL) -> nn.Module | None:
    if type(module) is nn.Linear:  # a subclass may compute something else
        return PackedLinear(library, (module.weight, module.bias))
    if type(module) is Conv1D:
        return PackedLinear(library, (module.weight.T, module.bias))
    return None


def _gated_mlp(module: nn.Module, library: ctypes.CDLL) -> nn.Module | None:
    parts = [part for name in GATED_MLP_PARTS if type(part := getattr(module, name, None)) is nn.Linear]
    if len(parts) != len(GATED_MLP_PARTS):
        return None
    gate, up, down = ((part.weight, part.bias) for part in parts)
    fused = nn.Sequential(PackedLinear(library, up, gate), PackedLinear(library, down))
    return fused if _agree(module, fused, parts[0].in_features) else None


def _rms_norm(module: nn.Module, library: ctypes.CDLL) -> nn.Module | None:
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if not isinstance(weight, nn.Parameter) or weight.ndim != 1 or not isinstance(epsilon, float):
        return None
    fused = RmsNorm(library, weight, epsilon)
    return fused if _agree(module, fused, len(weight)) else None


def _agree(original: nn.Module, fused: nn.Module, width: int) -> bool:
    if len(inspect.signature(original.forward).parameters) != 1:  # a gated norm, say
        return False
    noise = torch.randn(1, len(TEST_SCALES), width, generator=torch.Generator().manual_seed(0))
    inputs = (noise + 0.5) * torch.tensor(TEST_SCALES)[:, None]
    expected = original(inputs)
    if not isinstance(expected, torch.Tensor):
        return False
    error = (fused(inputs) - expected).abs().amax(-1)
    return bool((error <= 1e-4 * expected.abs().amax(-1)).all())

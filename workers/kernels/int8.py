"""Linear layers with 8-bit weights and inputs, in plain torch: for any device, and the C kernel's reference.

A few features of a transformer's activations are far larger than the rest. Inputs and weights are
both rotated, which spreads those features and keeps the product, so one scale serves a whole row.
"""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from cachelib.quantization import hadamard

ROTATED = 64  # features at a time; the depth is padded to a multiple
LARGEST_CODE = 127
TINY = 1e-30
MIN_ROWS, WIDTH_STEP = 24, 8  # what cuBLAS asks of an integer product
READ_NOT_CALLED = {"dt_proj"}  # Mamba multiplies by this layer's weight itself

Affine = tuple[torch.Tensor, torch.Tensor | None]  # weight [out, in] and bias [out]


class Int8Linear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight.new_empty(self.out_features, 0)  # modeling code asks it for a dtype
        self.bias = None if bias is None else bias.detach()
        codes, scales = zip(*map(quantize_weights, weight.detach().split(1024)), strict=True)
        self.codes = nn.functional.pad(torch.cat(codes), (0, 0, 0, -self.out_features % WIDTH_STEP))
        self.scales = torch.cat(scales)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = _rotate(inputs.flatten(0, -2).to(self.codes.device))
        scales = rows.abs().amax(1, keepdim=True).clamp(min=TINY) / LARGEST_CODE
        codes = nn.functional.pad((rows / scales).round().to(torch.int8), (0, 0, 0, max(MIN_ROWS - len(rows), 0)))
        out = torch._int_mm(codes, self.codes.T)[: len(rows), : self.out_features] * scales * self.scales
        out = out if self.bias is None else out + self.bias
        return out.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)


def affine_of(module: nn.Module | None) -> Affine | None:
    if type(module) is nn.Linear:  # a subclass may compute something else
        return module.weight, module.bias
    if type(module) is Conv1D:
        return module.weight.T, module.bias
    return None


def quantize_linears(parent: nn.Module) -> None:
    # By name, so that each original is released before the next is quantized.
    for name in [name for name, _ in parent.named_children() if name not in READ_NOT_CALLED]:
        if affine := affine_of(parent.get_submodule(name)):
            setattr(parent, name, Int8Linear(*affine))
        else:
            quantize_linears(parent.get_submodule(name))


def quantize_weights(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two neighbouring codes together stay within 128, so that x86's 16-bit sum of their products cannot overflow."""
    rows = _rotate(weight)
    sizes = rows.abs()
    scales = (sizes[:, ::2] + sizes[:, 1::2]).amax(1).clamp(min=TINY) / LARGEST_CODE
    return (rows / scales[:, None]).round().to(torch.int8), scales


def multiply(inputs: torch.Tensor, weight_codes: torch.Tensor) -> torch.Tensor:
    """Float32 [tokens, out], still without the weights' scales."""
    rows, width = _rotate(inputs), len(weight_codes)
    scales = rows.abs().amax(1, keepdim=True).clamp(min=TINY) / LARGEST_CODE
    codes = nn.functional.pad((rows / scales).round().to(torch.int8), (0, 0, 0, max(MIN_ROWS - len(rows), 0)))
    if rows.is_cuda and width % WIDTH_STEP:
        weight_codes = nn.functional.pad(weight_codes, (0, 0, 0, -width % WIDTH_STEP))
    return torch._int_mm(codes, weight_codes.T)[: len(rows), :width] * scales


def _rotate(rows: torch.Tensor) -> torch.Tensor:
    padded = nn.functional.pad(rows.float(), (0, -rows.shape[1] % ROTATED))
    return (padded.reshape(-1, ROTATED) @ hadamard(ROTATED, rows.device)).view(padded.shape)

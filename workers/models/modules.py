"""A transformers model's linear layers: reading their weights, holding quantized ones, and finding the head."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from workers.checkpoints.quantization import FP8_MATMUL_DEPTH
from workers.kernels.linear import (
    CheckpointWeights,
    FloatWeights,
    Fp8Weights,
    Int8Weights,
    LinearWeights,
    Quantization,
    quantize,
    torch_linear,
)
from workers.kernels.quantized import QuantizedMatrix
from workers.memory import without_stranding

READ_NOT_CALLED = {"dt_proj"}  # Mamba multiplies by this layer's weight itself
UPCAST_VALUES = 1 << 20  # at a time


class QuantizedWeight(nn.Module):
    """Its tensors are buffers, so they move, and are released, with the module."""

    def __init__(self, num_bytes: int) -> None:
        """It is filled after transformers has chosen a device for `marker`, counting `num_bytes` for it."""
        super().__init__()
        self.num_bytes = num_bytes
        self.marker = nn.Buffer(torch.empty(1, dtype=torch.uint8, device="meta"), persistent=False)

    def fill(self, matrix: QuantizedMatrix) -> None:
        for name, tensor in matrix.tensors.items():
            self.register_buffer(name, tensor)
        self._description = matrix.element, matrix.in_features, matrix.group_size, matrix.dtype

    @property
    def matrix(self) -> QuantizedMatrix:
        codes, scales = self.get_buffer("codes"), self.get_buffer("scales")
        zeros, groups, row_scales = (self._buffers[name] for name in ("zeros", "groups", "row_scales"))
        return QuantizedMatrix(codes, scales, zeros, groups, *self._description, row_scales)


class CheckpointLinear(nn.Module):
    """Dequantizes its weights for each call, in plain torch: an uncached forward is the oracle for the kernels."""

    def __init__(self, original: nn.Linear, quantized: QuantizedWeight, inputs: Quantization | None) -> None:
        """`inputs` asks for a W8A8 matmul, which it gets if its weights are fit for one."""
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        self.weight = stand_in(original.weight)
        self.bias, self.quantized, self._inputs = original.bias, quantized, inputs

    @property
    def weights(self) -> LinearWeights:
        matrix, bias = self.quantized.matrix, None if self.bias is None else self.bias.detach()
        is_w8a8 = matrix.element == self._inputs and _fits_w8a8_matmul(matrix)
        return CheckpointWeights(matrix, self._inputs if is_w8a8 else None, bias=bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        out = torch_linear(self.weights)(inputs.reshape(-1, self.in_features).to(self.weight.device))
        return out.view(*inputs.shape[:-1], self.out_features)


def stand_in(weight: torch.Tensor) -> torch.Tensor:
    """An empty tensor in place of a parameter, which modeling code asks for a dtype or initializes."""
    return nn.Buffer(weight.new_empty(*weight.shape[:-1], 0), persistent=False)


def _fits_w8a8_matmul(matrix: QuantizedMatrix) -> bool:
    if matrix.zeros is not None or matrix.groups is not None:
        return False
    is_by_block = matrix.element == "fp8" and matrix.group_size % FP8_MATMUL_DEPTH == 0
    return matrix.group_size == matrix.in_features or is_by_block


class QuantizedLinear(nn.Module):
    """Computes in plain torch, so that an uncached forward of a quantized model is the oracle for its kernels."""

    def __init__(self, original: FloatWeights, quantization: Quantization, device: torch.device) -> None:
        super().__init__()
        quantized = without_stranding(lambda: quantize(original.to(device), quantization), device)
        self.in_features, self.out_features = original.in_features, original.out_features
        self.weight = nn.Buffer(stand_in(original.values).to(device))
        self.codes = nn.Buffer(quantized.codes)
        self.scales = nn.Buffer(quantized.scales)
        self.bias = None if quantized.bias is None else nn.Buffer(quantized.bias)

    @property
    def weights(self) -> LinearWeights:
        if self.codes.dtype == torch.int8:
            return Int8Weights(self.codes, self.scales, self.in_features, bias=self.bias)
        return Fp8Weights(self.codes, self.scales, bias=self.bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        out = torch_linear(self.weights)(inputs.reshape(-1, self.in_features).to(self.codes.device))
        return out.view(*inputs.shape[:-1], self.out_features)


class HalfLinear(nn.Module):
    """Computes in float32, from weights that stay in the 16 bits that they were stored in."""

    def __init__(self, original: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        self.weight = nn.Buffer(stand_in(original.weight).float(), persistent=False)
        self.values, self.bias = nn.Buffer(original.weight.detach()), original.bias

    @property
    def weights(self) -> LinearWeights:
        return FloatWeights(self.values, bias=None if self.bias is None else self.bias.detach())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        parts = self.values.split(max(UPCAST_VALUES // self.in_features, 1))
        scratch = torch.empty_like(parts[0], dtype=torch.float32)  # fresh memory for each part would fault in again
        out = torch.cat([nn.functional.linear(inputs, scratch[: len(part)].copy_(part)) for part in parts], dim=-1)
        return out if self.bias is None else out + self.bias


class StatesHead(nn.Identity):
    """In place of the language-model head, for a model that gives its final states."""

    def __init__(self, embeddings: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(embeddings.new_empty(embeddings.shape[1], 0), persistent=False)  # for its width


def is_linear(module: nn.Module | None) -> bool:
    """A subclass is not: it may compute something else."""
    return type(module) in (nn.Linear, Conv1D, QuantizedLinear, CheckpointLinear, HalfLinear)


def keep_in_float32(linear: nn.Module) -> None:
    vars(linear)["needs_float32"] = True


def linear_weights(module: Any) -> LinearWeights | None:
    if not is_linear(module):
        return None
    weights: LinearWeights
    if isinstance(module, nn.Linear | Conv1D):
        values = module.weight.detach().T.contiguous() if isinstance(module, Conv1D) else module.weight.detach()
        weights = FloatWeights(values, bias=None if module.bias is None else module.bias.detach())
    else:
        weights = module.weights
    return replace(weights, needs_float32="needs_float32" in vars(module))


def quantize_linears(parent: nn.Module, quantization: Quantization, skipped: Collection[nn.Module | None] = ()) -> None:
    # By name, so that each original is released before the next is quantized.
    names = [name for name, child in parent.named_children() if name not in READ_NOT_CALLED and child not in skipped]
    for name in names:
        if isinstance(weights := linear_weights(parent.get_submodule(name)), FloatWeights):
            setattr(parent, name, QuantizedLinear(weights, quantization, weights.device))
        else:
            quantize_linears(parent.get_submodule(name), quantization, skipped)


def find_head(model: PreTrainedModel) -> tuple[str, int]:
    """Its name and width. Remote code may not declare it."""
    declared = model.get_output_embeddings()
    name, head = [
        (name, module)
        for name, module in model.named_modules()
        if module is declared or (declared is None and isinstance(module, torch.nn.Linear))
    ][-1]
    return name, len(head.weight)


class HeadFilter:
    """Hands the head only the tokens whose logits are read. Not every model takes `logits_to_keep`."""

    def __init__(self, head: torch.nn.Module) -> None:
        self.wanted: torch.Tensor | None = None  # for the next pass, into the batch's rows laid end to end
        head.register_forward_pre_hook(self._keep_wanted)

    def _keep_wanted(self, _: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden, wanted = arguments[0], self.wanted
        return hidden if wanted is None else hidden.flatten(0, 1)[None, wanted.to(hidden.device)]

"""Modules that hold packed weights in a stock model."""

import torch
from torch import nn

from workers.kernels.linear import LinearWeights, Quantization, torch_linear
from workers.kernels.packed import PackedMatrix
from workers.models.quantized.formats import FP8_PRODUCT_DEPTH


class PackedWeight(nn.Module):
    """Its tensors are buffers, so they move, and are released, with the module."""

    def __init__(self, num_bytes: int) -> None:
        """It is filled after transformers has chosen a device for `marker`, counting `num_bytes` for it."""
        super().__init__()
        self.num_bytes = num_bytes
        self.marker = nn.Buffer(torch.empty(1, dtype=torch.uint8, device="meta"), persistent=False)

    def fill(self, matrix: PackedMatrix) -> None:
        for name, tensor in matrix.tensors.items():
            self.register_buffer(name, tensor)
        self._description = matrix.element, matrix.in_features, matrix.group_size, matrix.dtype

    @property
    def matrix(self) -> PackedMatrix:
        codes, scales = self.get_buffer("codes"), self.get_buffer("scales")
        return PackedMatrix(codes, scales, self._buffers["zeros"], self._buffers["groups"], *self._description)


class PackedLinear(nn.Module):
    """Expands its weights for each call, in plain torch: an uncached forward is the oracle for the kernels."""

    def __init__(self, original: nn.Linear, packed: PackedWeight, inputs: Quantization | None) -> None:
        """`inputs` asks for 8-bit products, which it gets if its weights are fit for them."""
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        self.weight = stand_in(original.weight)
        self.bias, self.packed, self._inputs = original.bias, packed, inputs

    @property
    def weights(self) -> LinearWeights:
        matrix, bias = self.packed.matrix, None if self.bias is None else self.bias.detach()
        rounds_inputs = matrix.element == self._inputs and _fits_8_bit_product(matrix)
        return LinearWeights.of_packed(matrix, bias, rounds_inputs=rounds_inputs)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        out = torch_linear(self.weights)(inputs.reshape(-1, self.in_features).to(self.weight.device))
        return out.view(*inputs.shape[:-1], self.out_features)


def stand_in(weight: torch.Tensor) -> torch.Tensor:
    """An empty tensor in place of a parameter, which modeling code asks for a dtype or initializes."""
    return nn.Buffer(weight.new_empty(*weight.shape[:-1], 0), persistent=False)


def _fits_8_bit_product(matrix: PackedMatrix) -> bool:
    if matrix.zeros is not None or matrix.groups is not None:
        return False
    is_by_block = matrix.element == "fp8" and matrix.group_size % FP8_PRODUCT_DEPTH == 0
    return matrix.group_size == matrix.in_features or is_by_block

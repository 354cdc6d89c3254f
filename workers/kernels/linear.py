"""A linear layer's weights in any format, and their product in plain torch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch.nn import functional

from workers.kernels import fp8, int8
from workers.kernels.quantized import QuantizedMatrix, can_concatenate, concatenate

Quantization = Literal["int8", "fp8"]
Linear = Callable[[torch.Tensor], torch.Tensor]  # [tokens, in] -> [tokens, out]; any number of tokens, 0 too
QUANTIZED_ROWS = 1024  # at a time, which bounds the float32 scratch memory


@dataclass(frozen=True, eq=False)
class LinearWeights:
    """The dtype of `values` is the format: a float dtype, int8 (see `int8.py`), or float8_e4m3fn (see `fp8.py`).

    Both 8-bit formats have one scale for each output, and give each input token one scale.
    A quantized checkpoint's layer has `packed`, whose codes `values` then are.
    """

    values: torch.Tensor  # [out, in]; in int8, `in` is padded
    in_features: int
    bias: torch.Tensor | None = None  # [out]
    scales: torch.Tensor | None = None  # float32 [out]
    packed: QuantizedMatrix | None = None
    rounds_inputs: bool = False  # to the 8-bit element of `packed`, with one scale for each token
    block_size: int | None = None  # for Triton's fp8 product: `scales` is [out, blocks], each of this many inputs

    @classmethod
    def of_packed(cls, packed: QuantizedMatrix, bias: torch.Tensor | None, *, rounds_inputs: bool) -> "LinearWeights":
        return cls(packed.codes, packed.in_features, bias, None, packed, rounds_inputs)

    @property
    def kind(self) -> Hashable:
        """Layers of one kind run the same code."""
        packing = self.block_size if self.packed is None else (self.packed.kind, self.rounds_inputs)
        return self.values.shape, self.values.dtype, self.values.device, self.bias is None, packing

    @property
    def out_features(self) -> int:
        return len(self.values)

    def outputs(self, start: int, end: int) -> "LinearWeights":
        """A view of the layer that gives only these outputs."""
        bias, scales = (None if vector is None else vector[start:end] for vector in (self.bias, self.scales))
        if self.packed is not None:
            return self.of_packed(self.packed[start:end], bias, rounds_inputs=self.rounds_inputs)
        return LinearWeights(self.values[start:end], self.in_features, bias, scales)

    def to(self, device: torch.device) -> "LinearWeights":
        bias, scales = (None if vector is None else vector.to(device) for vector in (self.bias, self.scales))
        if self.packed is not None:
            return self.of_packed(self.packed.to(device), bias, rounds_inputs=self.rounds_inputs)
        return LinearWeights(self.values.to(device), self.in_features, bias, scales)


def can_join(parts: Sequence[LinearWeights]) -> bool:
    """A checkpoint may have quantized some of them, or each in its own way."""
    packed = [part.packed for part in parts if part.packed is not None]
    return not packed or (len(packed) == len(parts) and can_concatenate(packed))


def join(parts: Sequence[LinearWeights]) -> LinearWeights:
    """One layer whose outputs are those of all, in order. They have one format and the same inputs."""
    if len(parts) == 1:
        return parts[0]
    scales = [part.scales for part in parts if part.scales is not None]
    bias = None
    if biases := [part.bias for part in parts if part.bias is not None]:
        bias = torch.cat([biases[0].new_zeros(part.out_features) if part.bias is None else part.bias for part in parts])
    if packed := [part.packed for part in parts if part.packed is not None]:
        return LinearWeights.of_packed(concatenate(packed), bias, rounds_inputs=parts[0].rounds_inputs)
    values = torch.cat([part.values for part in parts])
    return LinearWeights(values, parts[0].in_features, bias, torch.cat(scales) if scales else None)


def quantize(weights: LinearWeights, quantization: Quantization) -> LinearWeights:
    quantize_rows = int8.quantize_weights if quantization == "int8" else fp8.quantize_rows
    codes, scales = zip(*map(quantize_rows, weights.values.split(QUANTIZED_ROWS)), strict=True)
    return replace(weights, values=torch.cat(codes), scales=torch.cat(scales))


def torch_linear(weights: LinearWeights) -> Linear:
    """For any device, and the reference for other kernels. The outputs have the dtype of the inputs."""
    values, bias, scales = weights.values, weights.bias, weights.scales
    if (packed := weights.packed) is not None:
        return after_rounding(weights, lambda inputs: functional.linear(inputs, packed.dequantize(), bias))
    if scales is None:
        return partial(functional.linear, weight=values, bias=bias)
    multiply = int8.multiply if values.dtype == torch.int8 else fp8.multiply

    def linear(inputs: torch.Tensor) -> torch.Tensor:
        out = multiply(inputs, values) * scales
        return (out if bias is None else out + bias).to(inputs.dtype)

    return linear


def after_rounding(weights: LinearWeights, linear: Linear) -> Linear:
    """Gives a product of floats the inputs that an 8-bit product would see, if these weights ask for one."""
    if weights.packed is None or not weights.rounds_inputs:
        return linear
    quantize_rows = int8.quantize_rows if weights.packed.element == "int8" else fp8.quantize_rows

    def rounded_linear(inputs: torch.Tensor) -> torch.Tensor:
        codes, scales = quantize_rows(inputs)
        return linear((codes.float() * scales[:, None]).to(inputs.dtype))

    return rounded_linear

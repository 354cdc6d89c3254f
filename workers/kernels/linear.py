"""A linear layer's weights, with a type for each format, and their matmul in plain torch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, assert_never

import torch
from torch.nn import functional

from workers.kernels import fp8, int8
from workers.kernels.quantized import QuantizedMatrix, can_concatenate, concatenate

Quantization = Literal["int8", "fp8"]
Linear = Callable[[torch.Tensor], torch.Tensor]  # [tokens, in] -> [tokens, out]; any number of tokens, 0 too

QUANTIZED_ROWS = 1024  # at a time, which bounds the float32 scratch memory


@dataclass(frozen=True, eq=False)
class _Weights:
    """Every array of a format has the outputs on its first axis."""

    bias: torch.Tensor | None = field(default=None, kw_only=True)  # [out]
    needs_float32: bool = field(default=False, kw_only=True)  # even where the model's other matmuls are int16

    @property
    def arrays(self) -> dict[str, Any]:
        """By field, without the bias. The weights themselves come first."""
        fields = vars(self).items()
        return {name: value for name, value in fields if hasattr(value, "shape") and name != "bias"}

    @property
    def out_features(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def device(self) -> torch.device:
        device: torch.device = next(iter(self.arrays.values())).device
        return device

    @property
    def kind(self) -> Hashable:
        """Layers of one kind run the same code."""
        layouts = tuple((array.shape, array.dtype) for array in self.arrays.values())
        return type(self).__name__, layouts, self.device, self.bias is None

    def outputs(self, start: int, end: int) -> Self:
        """A view of the layer that gives only these outputs."""
        return self._map(lambda array: array[start:end])

    def to(self, device: torch.device) -> Self:
        return self._map(lambda array: array.to(device))

    def _map(self, change: Callable[[Any], Any]) -> Self:
        arrays = {name: change(array) for name, array in self.arrays.items()}
        return replace(self, **arrays, bias=None if self.bias is None else change(self.bias))


@dataclass(frozen=True, eq=False)
class FloatWeights(_Weights):
    values: torch.Tensor  # [out, in]

    @property
    def in_features(self) -> int:
        return self.values.shape[1]


@dataclass(frozen=True, eq=False)
class Int8Weights(_Weights):
    """Rotated and quantized at load, for a W8A8 matmul. See int8.py."""

    codes: torch.Tensor  # int8 [out, in], with `in` padded
    scales: torch.Tensor  # float32 [out]
    in_features: int


@dataclass(frozen=True, eq=False)
class Fp8Weights(_Weights):
    """Quantized at load, for a W8A8 matmul. See fp8.py."""

    codes: torch.Tensor  # float8_e4m3fn [out, in]
    scales: torch.Tensor  # float32 [out]

    @property
    def in_features(self) -> int:
        return self.codes.shape[1]


@dataclass(frozen=True, eq=False)
class CheckpointWeights(_Weights):
    """A layer of a quantized checkpoint, with the codes that it was saved with."""

    matrix: QuantizedMatrix
    # For a W8A8 matmul: the element of the matrix, which activations are quantized to with a scale for each token.
    activation_dtype: Quantization | None = None

    @property
    def in_features(self) -> int:
        return self.matrix.in_features

    @property
    def kind(self) -> Hashable:
        return super().kind, self.matrix.kind, self.activation_dtype


LinearWeights = FloatWeights | Int8Weights | Fp8Weights | CheckpointWeights


def is_w8a8(weights: LinearWeights) -> bool:
    if isinstance(weights, CheckpointWeights):
        return weights.activation_dtype is not None
    return not isinstance(weights, FloatWeights)


def can_join(parts: Sequence[LinearWeights]) -> bool:
    """A checkpoint may have quantized some of them, or each in its own way."""
    matrices = [part.matrix for part in parts if isinstance(part, CheckpointWeights)]
    return len(set(map(type, parts))) == 1 and (not matrices or can_concatenate(matrices))


def join(parts: Sequence[LinearWeights]) -> LinearWeights:
    """One layer whose outputs are those of all, in order. Ask `can_join` first."""
    first, bias = parts[0], None
    if len(parts) == 1:
        return first
    if biases := [part.bias for part in parts if part.bias is not None]:
        bias = torch.cat([biases[0].new_zeros(part.out_features) if part.bias is None else part.bias for part in parts])
    joined: Callable[[list[Any]], Any] = concatenate if isinstance(first, CheckpointWeights) else torch.cat
    arrays = {name: joined([part.arrays[name] for part in parts]) for name in first.arrays}
    return replace(first, **arrays, bias=bias, needs_float32=any(part.needs_float32 for part in parts))


def quantize(weights: FloatWeights, quantization: Quantization) -> Int8Weights | Fp8Weights:
    quantize_rows = int8.quantize_weights if quantization == "int8" else fp8.quantize_rows
    codes, scales = map(torch.cat, zip(*map(quantize_rows, weights.values.split(QUANTIZED_ROWS)), strict=True))
    if quantization == "int8":
        return Int8Weights(codes, scales, weights.in_features, bias=weights.bias)
    return Fp8Weights(codes, scales, bias=weights.bias)


def torch_linear(weights: LinearWeights) -> Linear:
    """For any device, and the reference for other kernels. The outputs have the dtype of the inputs."""
    match weights:
        case FloatWeights():
            return partial(functional.linear, weight=weights.values, bias=weights.bias)
        case Int8Weights():
            return partial(_scaled_matmul, int8.multiply, weights)
        case Fp8Weights():
            return partial(_scaled_matmul, fp8.multiply, weights)
        case CheckpointWeights(matrix):
            return simulate_w8a8(weights, lambda inputs: functional.linear(inputs, matrix.dequantize(), weights.bias))
        case _:
            assert_never(weights)


def simulate_w8a8(weights: LinearWeights, linear: Linear) -> Linear:
    """Quantizes and dequantizes the activations before a float matmul, if a checkpoint's weights ask for W8A8."""
    if not (isinstance(weights, CheckpointWeights) and weights.activation_dtype):
        return linear
    quantize_rows = int8.quantize_rows if weights.activation_dtype == "int8" else fp8.quantize_rows

    def simulated(inputs: torch.Tensor) -> torch.Tensor:
        codes, scales = quantize_rows(inputs)
        return linear((codes.float() * scales[:, None]).to(inputs.dtype))

    return simulated


def _scaled_matmul(
    multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    weights: Int8Weights | Fp8Weights,
    inputs: torch.Tensor,
) -> torch.Tensor:
    out = multiply(inputs, weights.codes) * weights.scales
    return (out if weights.bias is None else out + weights.bias).to(inputs.dtype)

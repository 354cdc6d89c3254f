"""A layer's linear parts, put together from launches. Triton launches on the current device, so each part sets it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, assert_never

import torch

from workers.device import has_fp8_matmul, has_tensor_cores
from workers.kernels import fp8
from workers.kernels.gpu.dequantize import dequantize
from workers.kernels.gpu.matmul import Matmul, first_invariant, float_matmuls, w8a8_matmuls
from workers.kernels.gpu.quantize import Inputs, W8A8Weights, inputs_for
from workers.kernels.gpu.rowwise import add_and_norm, gate
from workers.kernels.interface import Activation, GatedMlp, ResidualNorm, ResidualOp
from workers.kernels.linear import (
    CheckpointWeights,
    FloatWeights,
    Fp8Weights,
    Int8Weights,
    LinearWeights,
    join,
    torch_linear,
)


@dataclass(frozen=True)
class TritonLinear:
    weights: Any  # as `matmul` takes them
    matmul: Matmul[Any]
    out_features: int
    in_features: int

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device_of(values):
            return self.apply(inputs_for(self.weights, values))

    def empty_inputs(self, like: torch.Tensor) -> Inputs:
        """For as many tokens as `like` has, and in its dtype."""
        return Inputs.around(like.new_empty(len(like), self.in_features), self.weights)

    def apply(self, inputs: Inputs) -> torch.Tensor:
        if not len(inputs.values):
            return inputs.values.new_empty(0, self.out_features)
        return self.matmul(self.weights, inputs)


@dataclass(frozen=True)
class TritonMlp:
    gate_and_up: TritonLinear
    activation: Activation
    down: TritonLinear

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device_of(values):
            return self._gate_and_project(self.gate_and_up(values))

    def empty_inputs(self, like: torch.Tensor) -> Inputs:
        return self.gate_and_up.empty_inputs(like)

    def apply(self, inputs: Inputs) -> torch.Tensor:
        return self._gate_and_project(self.gate_and_up.apply(inputs))

    def _gate_and_project(self, gate_and_up: torch.Tensor) -> torch.Tensor:
        gated = self.down.empty_inputs(gate_and_up)
        gate(self.activation, gate_and_up, gated)
        return self.down.apply(gated)


class LayerFactory:
    def __init__(self) -> None:
        self._matmuls: dict[Hashable, Matmul[Any]] = {}  # choosing one takes a trial, so layers share it

    def linear(self, weights: LinearWeights) -> TritonLinear:
        shape = weights.out_features, weights.in_features
        if not has_tensor_cores(weights.device):
            return TritonLinear(weights, _reference_matmul, *shape)
        operand, candidates, dtype = _matmuls_for(weights)
        if weights.kind not in self._matmuls:
            like = torch.empty(0, dtype=dtype, device=weights.device)
            with torch.cuda.device_of(like):
                chosen = first_invariant(candidates, operand, shape, like) if like.is_cuda else candidates[-2:][0]
            self._matmuls[weights.kind] = chosen
        return TritonLinear(operand, self._matmuls[weights.kind], *shape)

    def mlp(self, mlp: GatedMlp) -> TritonMlp:
        return TritonMlp(self.linear(join([mlp.gate, mlp.up])), mlp.activation, self.linear(mlp.down))

    def after_norm(self, norm: ResidualNorm, then: TritonLinear | TritonMlp | None) -> ResidualOp:
        def run(update: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
            with torch.cuda.device_of(residual):
                normed = then.empty_inputs(residual) if then else Inputs(residual.new_empty(residual.shape))
                add_and_norm(norm, update, residual, normed)
                return then.apply(normed) if then else normed.values

        return run


def _matmuls_for(weights: LinearWeights) -> tuple[Any, Sequence[Matmul[Any]], torch.dtype]:
    """The weights as the matmuls take them; those, fastest first; and a dtype of activations to try them with."""
    match weights:
        case FloatWeights(values):
            return replace(weights, values=values.contiguous()), float_matmuls(weights.device), values.dtype
        case CheckpointWeights(matrix, None):
            return weights, [partial(_dequantized, one) for one in float_matmuls(weights.device)], matrix.dtype
        case CheckpointWeights(matrix):
            codes, scales = (
                matrix.codes.view(torch.int8 if matrix.element == "int8" else fp8.DTYPE),
                matrix.float_scales(),
            )
            if scales.shape[1] == 1:
                w8a8 = W8A8Weights(codes, scales[:, 0], weights.bias)
            else:
                w8a8 = W8A8Weights(codes, scales, weights.bias, block_size=matrix.group_size)
        case Int8Weights(codes, scales):
            w8a8 = W8A8Weights(codes, scales, weights.bias, is_rotated=True)
        case Fp8Weights(codes, scales):
            w8a8 = W8A8Weights(codes, scales, weights.bias)
        case _:
            assert_never(weights)
    if w8a8.codes.dtype == fp8.DTYPE and not has_fp8_matmul(weights.device):
        return weights, [_reference_matmul], torch.bfloat16
    return w8a8, w8a8_matmuls(w8a8), torch.bfloat16


def _dequantized(matmul: Matmul[FloatWeights], weights: CheckpointWeights, inputs: Inputs) -> torch.Tensor:
    return matmul(FloatWeights(dequantize(weights.matrix), bias=weights.bias), inputs)


def _reference_matmul(weights: LinearWeights, inputs: Inputs) -> torch.Tensor:
    return torch_linear(weights)(inputs.values)

"""A layer's linear parts, put together from launches. Triton launches on the current device, so each part sets it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, assert_never

import torch

from workers.device import has_fp8_matmul
from workers.kernels import fp8
from workers.kernels.gpu.dequantize import checkpoint_matmuls
from workers.kernels.gpu.matmul import Matmul, first_invariant, float_matmuls, w8a8_matmuls
from workers.kernels.gpu.quantize import Inputs, W8A8Weights, inputs_for
from workers.kernels.gpu.rowwise import add_and_norm, gate
from workers.kernels.interface import Activation, GatedMlp, ResidualNorm, ResidualOp
from workers.kernels.linear import (
    CheckpointWeights,
    FloatWeights,
    Fp8Weights,
    Int8Weights,
    Linear,
    LinearWeights,
    join,
    simulate_w8a8,
)
from workers.kernels.quantized import QuantizedMatrix, group_order, in_group_order
from workers.memory import without_stranding

Operand = FloatWeights | W8A8Weights | CheckpointWeights  # weights as a matmul takes them


@dataclass(frozen=True)
class TritonLinear:
    weights: Operand
    matmul: Matmul[Any]  # for that kind of weights
    out_features: int
    in_features: int
    before: Linear | None = None  # what the activations go through first

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device_of(values):
            return self.apply(inputs_for(self.weights, values))

    def empty_inputs(self, like: torch.Tensor) -> Inputs:
        """For as many tokens as `like` has, and in its dtype."""
        return Inputs.around(like.new_empty(len(like), self.in_features), self.weights)

    def apply(self, inputs: Inputs) -> torch.Tensor:
        if not len(inputs.values):
            return inputs.values.new_empty(0, self.out_features)
        return self.matmul(self.weights, Inputs(self.before(inputs.values)) if self.before else inputs)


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
        shape, (operand, before) = (weights.out_features, weights.in_features), _operand(weights)
        kind = operand.kind if isinstance(operand, CheckpointWeights) else weights.kind
        if kind not in self._matmuls:
            self._matmuls[kind] = _choose_matmul(operand, shape, weights.device)
        return TritonLinear(operand, self._matmuls[kind], *shape, before)

    def mlp(self, mlp: GatedMlp) -> TritonMlp:
        return TritonMlp(self.linear(join([mlp.gate, mlp.up])), mlp.activation, self.linear(mlp.down))

    def after_norm(self, norm: ResidualNorm, then: TritonLinear | TritonMlp | None) -> ResidualOp:
        def run(update: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
            with torch.cuda.device_of(residual):
                normed = then.empty_inputs(residual) if then else Inputs(residual.new_empty(residual.shape))
                add_and_norm(norm, update, residual, normed)
                return then.apply(normed) if then else normed.values

        return run


def _operand(weights: LinearWeights) -> tuple[Operand, Linear | None]:
    """Also what the activations must go through first."""
    match weights:
        case FloatWeights(values):
            return replace(weights, values=values.contiguous()), None
        case Int8Weights(codes, scales):
            return W8A8Weights(codes, scales, weights.bias, is_rotated=True), None
        case Fp8Weights(codes, scales):
            depth = weights.in_features
            matrix = QuantizedMatrix(
                codes.view(torch.uint8), scales[:, None], None, None, "fp8", depth, depth, torch.bfloat16
            )
            return _operand(CheckpointWeights(matrix, "fp8", bias=weights.bias))
        case CheckpointWeights(matrix, None):
            if (order := group_order(matrix)) is None:
                return weights, None
            matrix = without_stranding(partial(in_group_order, matrix, order), weights.device)
            return replace(weights, matrix=matrix), partial(torch.index_select, dim=1, index=order)
        case CheckpointWeights(matrix, "fp8") if not has_fp8_matmul(weights.device):
            return weights, simulate_w8a8(weights, lambda values: values)
        case CheckpointWeights():
            return _w8a8_operand(weights), None
        case _:
            assert_never(weights)


def _w8a8_operand(weights: CheckpointWeights) -> W8A8Weights:
    matrix = weights.matrix
    codes, scales = matrix.codes.view(torch.int8 if matrix.element == "int8" else fp8.DTYPE), matrix.float_scales()
    if scales.shape[1] == 1:
        return W8A8Weights(codes, scales[:, 0], weights.bias)
    return W8A8Weights(codes, scales, weights.bias, block_size=matrix.group_size)


def _choose_matmul(weights: Operand, shape: tuple[int, int], device: torch.device) -> Matmul[Any]:
    candidates: Sequence[Matmul[Any]]
    if isinstance(weights, FloatWeights):
        candidates, dtype = float_matmuls(device), weights.values.dtype
    elif isinstance(weights, CheckpointWeights):
        candidates, dtype = checkpoint_matmuls(weights), weights.matrix.dtype
    else:
        candidates, dtype = w8a8_matmuls(weights), torch.bfloat16
    if device.type != "cuda":  # Triton's interpreter sums every tile alike
        return candidates[0]
    with torch.cuda.device(device):
        return first_invariant(candidates, weights, shape, torch.empty(0, dtype=dtype, device=device))

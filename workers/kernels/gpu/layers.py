"""A layer's linear parts, put together from launches. Triton launches on the current device, so each part sets it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

import torch

from workers.kernels import fp8
from workers.kernels.gpu.dequantize import dequantize
from workers.kernels.gpu.matmul import Product, choose_product, has_product
from workers.kernels.gpu.quantize import Inputs, inputs_for
from workers.kernels.gpu.rowwise import add_and_norm, gate
from workers.kernels.interface import Activation, GatedMlp, ResidualNorm, ResidualOp
from workers.kernels.linear import LinearWeights, join, torch_linear


@dataclass(frozen=True)
class TritonLinear:
    weights: LinearWeights
    product: Product
    takes_codes: bool

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device_of(values):
            return self.apply(inputs_for(self.weights, values) if self.takes_codes else Inputs(values.contiguous()))

    def empty_inputs(self, like: torch.Tensor) -> Inputs:
        """For as many tokens as `like` has, and in its dtype."""
        values = like.new_empty(len(like), self.weights.in_features)
        return Inputs.around(values, self.weights) if self.takes_codes else Inputs(values)

    def apply(self, inputs: Inputs) -> torch.Tensor:
        if not len(inputs.values):
            return inputs.values.new_empty(0, self.weights.out_features)
        return self.product(self.weights, inputs)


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
        self._products: dict[Hashable, Product] = {}  # choosing one takes a trial, so layers share it

    def linear(self, weights: LinearWeights) -> TritonLinear:
        if weights.packed is not None:
            return self._packed_linear(weights)
        weights = replace(weights, values=weights.values.contiguous())
        if not has_product(weights):
            return TritonLinear(weights, _reference_product, takes_codes=False)
        return TritonLinear(weights, self._product(weights), takes_codes=weights.scales is not None)

    def mlp(self, mlp: GatedMlp) -> TritonMlp:
        return TritonMlp(self.linear(join([mlp.gate, mlp.up])), mlp.activation, self.linear(mlp.down))

    def after_norm(self, norm: ResidualNorm, then: TritonLinear | TritonMlp | None) -> ResidualOp:
        def run(update: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
            with torch.cuda.device_of(residual):
                normed = then.empty_inputs(residual) if then else Inputs(residual.new_empty(residual.shape))
                add_and_norm(norm, update, residual, normed)
                return then.apply(normed) if then else normed.values

        return run

    def _packed_linear(self, weights: LinearWeights) -> TritonLinear:
        with torch.cuda.device_of(weights.values):
            plain = _in_8_bits(weights) if weights.rounds_inputs else _expanded(weights)
        if not has_product(plain):
            return TritonLinear(weights, _reference_product, takes_codes=False)
        if not weights.rounds_inputs:
            return TritonLinear(weights, partial(_expanded_product, self._product(plain)), takes_codes=False)
        if plain.values.dtype == torch.int8:
            return TritonLinear(plain, partial(_unrotated_product, self._product(plain)), takes_codes=False)
        return TritonLinear(plain, self._product(plain), takes_codes=True)

    def _product(self, weights: LinearWeights) -> Product:
        if weights.kind not in self._products:
            self._products[weights.kind] = choose_product(weights)
        return self._products[weights.kind]


def _expanded(weights: LinearWeights) -> LinearWeights:
    assert weights.packed is not None
    return LinearWeights(dequantize(weights.packed), weights.in_features, weights.bias)


def _in_8_bits(weights: LinearWeights) -> LinearWeights:
    """The codes as they are, for an 8-bit product."""
    packed = weights.packed
    assert packed is not None
    codes, scales = packed.codes.view(torch.int8 if packed.element == "int8" else fp8.DTYPE), packed.float_scales()
    if scales.shape[1] == 1:
        return LinearWeights(codes, weights.in_features, weights.bias, scales[:, 0])
    return LinearWeights(codes, weights.in_features, weights.bias, scales, block_size=packed.group_size)


def _expanded_product(product: Product, weights: LinearWeights, inputs: Inputs) -> torch.Tensor:
    return product(_expanded(weights), inputs)


def _unrotated_product(product: Product, weights: LinearWeights, inputs: Inputs) -> torch.Tensor:
    return product(weights, inputs_for(weights, inputs.values, may_rotate=False))


def _reference_product(weights: LinearWeights, inputs: Inputs) -> torch.Tensor:
    return torch_linear(weights)(inputs.values)

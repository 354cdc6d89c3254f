"""A layer's linear parts, put together from launches. Triton launches on the current device, so each part sets it."""

from dataclasses import dataclass, replace

import torch

from workers.kernels.gpu.products import Product, choose_product, has_product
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
        self._products: dict[tuple[object, ...], Product] = {}  # choosing one takes a trial, so layers share it

    def linear(self, weights: LinearWeights) -> TritonLinear:
        weights = replace(weights, values=weights.values.contiguous())
        if not has_product(weights):
            return TritonLinear(weights, _reference_product, takes_codes=False)
        kind = weights.values.shape, weights.values.dtype, weights.values.device, weights.bias is None
        if kind not in self._products:
            self._products[kind] = choose_product(weights)
        return TritonLinear(weights, self._products[kind], takes_codes=weights.scales is not None)

    def mlp(self, mlp: GatedMlp) -> TritonMlp:
        return TritonMlp(self.linear(join([mlp.gate, mlp.up])), mlp.activation, self.linear(mlp.down))

    def after_norm(self, norm: ResidualNorm, then: TritonLinear | TritonMlp | None) -> ResidualOp:
        def run(update: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
            with torch.cuda.device_of(residual):
                normed = then.empty_inputs(residual) if then else Inputs(residual.new_empty(residual.shape))
                add_and_norm(norm, update, residual, normed)
                return then.apply(normed) if then else normed.values

        return run


def _reference_product(weights: LinearWeights, inputs: Inputs) -> torch.Tensor:
    return torch_linear(weights)(inputs.values)

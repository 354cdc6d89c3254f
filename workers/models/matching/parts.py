"""Norms, gated MLPs and activations: the parts that any family may have."""

import inspect
from typing import Any

import torch
from transformers.activations import NewGELUActivation

from workers.kernels.interface import GatedMlp, RmsNorm
from workers.kernels.linear import LinearWeights, can_join
from workers.kernels.portable import ACTIVATIONS, rms_norm
from workers.models.linears import linear_weights
from workers.models.matching.behaviour import Inputs, NoMatchError, answering, is_close, is_equal, require


def match_linear(module: Any) -> LinearWeights:
    if weights := linear_weights(module):
        return weights
    raise NoMatchError


def match_rms_norm(module: Any) -> RmsNorm:
    require(isinstance(module.weight, torch.nn.Parameter))  # FalconMamba has norms that ignore theirs
    weight = module.weight.detach()
    epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    require(weight.ndim == 1 and isinstance(epsilon, float) and _takes_one_input(module))
    inputs = Inputs(weight.dtype, weight.device)(len(weight))
    found = module(inputs)
    require(found.dtype == inputs.dtype)
    norms = [RmsNorm(weight.float() + offset, epsilon) for offset in (0, 1)]  # Gemma stores its weight less one
    closest = min(norms, key=lambda norm: _distance(found, rms_norm(norm, inputs)))
    require(is_close(found, rms_norm(closest, inputs)))
    return closest


def match_gated_mlp(module: Any) -> GatedMlp:
    require(_takes_one_input(module))
    down = match_linear(module.down_proj)
    inner, draw = down.in_features, Inputs(module.down_proj.weight.dtype, down.values.device)
    # Large gates meet small values and the reverse, so that no product leaves the range of float16.
    gates, values, output = draw(inner), draw(inner).flip(1), draw(down.out_features)
    if hasattr(module, "gate_up_proj"):
        both = match_linear(module.gate_up_proj)
        require(both.out_features == 2 * inner)
        gate, up = both.outputs(0, inner), both.outputs(inner, 2 * inner)
        projections = {module.gate_up_proj: torch.cat([gates, values], dim=-1)}
    else:
        gate, up = match_linear(module.gate_proj), match_linear(module.up_proj)
        require(can_join([gate, up]))
        projections = {module.gate_proj: gates, module.up_proj: values}

    inputs = draw(gate.in_features)
    with answering(projections | {module.down_proj: output}) as calls:
        require(is_equal(module(inputs), output))
    require(all(calls[projection].is_just(inputs) for projection in projections))
    found = calls[module.down_proj].input
    products = {name: activation(gates) * values for name, activation in ACTIVATIONS.items()}
    closest = min(products, key=lambda name: _distance(found, products[name]))
    require(is_close(found, products[closest]))
    return GatedMlp(gate, up, down, closest)


def is_spelled_out_gelu(module: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """GPT-2's writes out the formula, in eight passes over memory."""
    if not isinstance(module, NewGELUActivation):
        return False
    inputs = Inputs(dtype, device)(64)
    return is_close(module(inputs), ACTIVATIONS["gelu_tanh"](inputs))


def _takes_one_input(module: Any) -> bool:
    """A gated norm, say, is a plain one only until it is given its second."""
    return len(inspect.signature(module.forward).parameters) == 1


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm())

"""Recognises norms, MLPs and activations by watching what a module does between the calls to its children."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.activations import NewGELUActivation

from workers.device import allows_fallback
from workers.kernels.compare import TOLERANCES
from workers.kernels.interface import Activation, GatedMlp, LayerNorm, RmsNorm
from workers.kernels.linear import LinearWeights, can_join
from workers.kernels.reference import ACTIVATIONS, rms_norm
from workers.models.hooks import replaced_forwards
from workers.models.modules import is_linear, linear_weights

# A test input has a token of each size, which tells apart an epsilon, a clamp or another activation.
TEST_SCALES = (1e-4, 1e-2, 1.0, 100.0)

Arguments = ParamSpec("Arguments")
Match = TypeVar("Match")


class NoMatchError(Exception):
    """The module computes something else."""


def require(condition: object) -> None:
    if not condition:
        raise NoMatchError


def or_none(match: Callable[Arguments, Match]) -> Callable[Arguments, Match | None]:
    """A module of another kind lacks a part, or fails on the test inputs, in ways that cannot be listed."""

    @wraps(match)
    def try_match(*arguments: Arguments.args, **options: Arguments.kwargs) -> Match | None:
        try:
            return match(*arguments, **options)
        except Exception as error:
            if not allows_fallback(error):
                raise
            return None

    return try_match


class Inputs:
    """Makes tensors of [1, tokens, width], each unlike the ones before."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, width: int) -> torch.Tensor:
        noise = torch.randn(1, len(TEST_SCALES), width, generator=self._generator)
        return ((noise + 0.5) * torch.tensor(TEST_SCALES)[:, None]).to(self._device, self._dtype)


@dataclass(frozen=True)
class Call:
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def input(self) -> torch.Tensor:
        found: torch.Tensor = self.arguments[0] if self.arguments else self.options["hidden_states"]
        return found

    def is_just(self, expected: torch.Tensor) -> bool:
        return len(self.arguments) + len(self.options) == 1 and is_equal(self.input, expected)


@contextmanager
def answering(replies: Mapping[nn.Module, Any]) -> Iterator[dict[nn.Module, Call]]:
    """These modules return their reply without running. Each must be called once; yields how it was.

    No matmul is computed, and a parent's arithmetic is tried on values that its weights might never give.
    """
    calls: dict[nn.Module, Call] = {}

    def answer(module: nn.Module, *arguments: Any, **options: Any) -> Any:
        require(module not in calls)
        calls[module] = Call(*_copied((arguments, options)))
        return _copied(replies[module])

    with replaced_forwards({module: partial(answer, module) for module in replies}):
        yield calls
    require(len(calls) == len(replies))


def is_equal(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return found.dtype == expected.dtype and torch.equal(found, expected)


def is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether each vector of the last axis is, up to the rounding of `found`'s dtype."""
    if found.shape != expected.shape:
        return False
    errors, sizes = (found.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
    return bool((errors <= TOLERANCES[found.dtype].formula * sizes).all())


def _copied(values: Any) -> Any:
    """Modeling code may work in place."""
    return tree_map_only(torch.Tensor, torch.clone, values)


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
    inner, draw = down.in_features, Inputs(module.down_proj.weight.dtype, down.device)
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
    return GatedMlp(gate, up, down, _match_activation(calls[module.down_proj].input, gates, values))


def match_plain_mlp(module: Any) -> tuple[Any, Activation, Any]:
    """A linear layer, an activation, and a second linear layer or None."""
    first, *rest = layers = _children_with_weights(module)
    require(_takes_one_input(module) and len(rest) < 2 and all(map(is_linear, layers)))
    sizes, draw = match_linear(first), Inputs(first.weight.dtype, first.weight.device)
    inputs, replies = draw(sizes.in_features), {layer: draw(match_linear(layer).out_features) for layer in layers}
    with answering(replies) as calls:
        found = module(inputs)
    require(calls[first].is_just(inputs))
    for second in rest:
        require(is_equal(found, replies[second]))
        found = calls[second].input
    return first, _match_activation(found, replies[first]), next(iter(rest), None)


def _match_activation(found: torch.Tensor, inputs: torch.Tensor, factors: torch.Tensor | int = 1) -> Activation:
    """The one with which `found` is activation(inputs) * factors."""
    expected = {name: activation(inputs) * factors for name, activation in ACTIVATIONS.items()}
    closest = min(expected, key=lambda name: _distance(found, expected[name]))
    require(is_close(found, expected[closest]))
    return closest


def match_post_norm(module: Any) -> tuple[LinearWeights, LayerNorm]:
    """norm(linear(first input) + second input)"""
    linear, norm = sorted(_children_with_weights(module), key=lambda child: type(child) is nn.LayerNorm)
    require(type(norm) is nn.LayerNorm and len(inspect.signature(module.forward).parameters) == 2)
    weights, draw = match_linear(linear), Inputs(norm.weight.dtype, norm.weight.device)
    require(norm.weight.shape == (weights.out_features,))
    inputs = draw(weights.in_features)
    update, residual, normed = (draw(weights.out_features) for _ in range(3))
    with answering({linear: update, norm: normed}) as calls:
        require(is_equal(module(inputs, residual), normed))
    require(calls[linear].is_just(inputs) and calls[norm].is_just(update + residual))
    return weights, LayerNorm(norm.weight.detach().float(), norm.bias.detach().float(), norm.eps)


def is_spelled_out_gelu(module: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """GPT-2's writes out the formula, in eight passes over memory."""
    if not isinstance(module, NewGELUActivation):
        return False
    inputs = Inputs(dtype, device)(64)
    return is_close(module(inputs), ACTIVATIONS["gelu_tanh"](inputs))


def _children_with_weights(module: nn.Module) -> list[Any]:
    """Of a module that has none of its own."""
    require(not [*module.parameters(recurse=False), *module.buffers(recurse=False)])
    return [child for child in module.children() if [*child.parameters(), *child.buffers()]]


def _takes_one_input(module: Any) -> bool:
    """A gated norm, say, is a plain one only until it is given its second."""
    return len(inspect.signature(module.forward).parameters) == 1


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm())

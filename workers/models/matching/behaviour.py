"""Test inputs, and a way to watch what a module does between the calls to its children."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from workers.models.hook import replaced_forwards
from workers.models.memory import is_out_of_memory

# A test input has a token of each size, which tells apart an epsilon, a clamp or another activation.
TEST_SCALES = (1e-4, 1e-2, 1.0, 100.0)
# Relative error between two ways of computing one function: a few roundings.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}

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
            if is_out_of_memory(error):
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

    No product is computed, and a parent's arithmetic is tried on values that its weights might never give.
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
    return bool((errors <= TOLERANCE[found.dtype] * sizes).all())


def _copied(values: Any) -> Any:
    """Modeling code may work in place."""
    return tree_map_only(torch.Tensor, torch.clone, values)

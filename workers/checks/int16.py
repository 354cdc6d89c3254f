"""Finds the linear layers that int16 does not suit, by their error on the inputs that the model gives them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from workers.kernels.interface import Kernels
from workers.models.modules import is_linear, keep_in_float32, linear_weights

MAX_LAYER_ERROR = 5e-3  # a usual layer has a tenth of this


@contextmanager
def finding_sensitive_layers(model: nn.Module, kernels: Kernels) -> Iterator[set[str]]:
    """Watches the uncached forwards within. Yields the names of the layers that it marks for float32."""
    names, sensitive = {module: name for name, module in model.named_modules() if is_linear(module)}, set()

    def measure(module: nn.Module, arguments: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        weights = linear_weights(module)
        assert weights
        found = kernels.linear(weights)(arguments[0].reshape(-1, weights.in_features))
        if len(found) and not _layer_error(found, output.reshape(found.shape)) <= MAX_LAYER_ERROR:
            keep_in_float32(module)
            sensitive.add(names[module])

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(measure))
        yield sensitive


def _layer_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Of the worst token, against its median output: a few huge outputs would hide what the others lose."""
    errors, sizes = (found - expected).square().mean(1).sqrt(), expected.abs().median(1).values
    return float((errors / sizes.clamp(min=sizes.median() + 1e-12)).max())

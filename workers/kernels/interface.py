"""What the model runner asks of a set of kernels."""

from dataclasses import dataclass
from typing import Protocol

import torch

from cachelib.layout import LayerShape
from cachelib.storage import LayerPool
from workers.kernels.plan import AttentionPlan


class KernelsUnavailableError(Exception):
    """These kernels cannot be built or used here."""


@dataclass(frozen=True)
class AttentionLayer:
    shape: LayerShape
    heads: int
    scale: float
    window: int | None = None  # a query sees this many keys, its own included


class StepAttention(Protocol):
    def __call__(
        self,
        layer: AttentionLayer,
        pool: LayerPool,
        query: torch.Tensor,  # [heads, tokens, key_dim]
        key: torch.Tensor,  # [key_heads, tokens, key_dim]
        value: torch.Tensor,  # [key_heads, tokens, value_dim]
    ) -> torch.Tensor:  # [tokens, heads, value_dim]
        """Stores the step's keys and values in the pool, then attends."""


class Kernels(Protocol):
    name: str

    def adapt(self, model: torch.nn.Module, layers: list[AttentionLayer]) -> None:
        """Swaps in faster modules that compute the same function."""

    def prepare(self, plan: AttentionPlan) -> StepAttention:
        """Does, once a step, the work that all layers share."""

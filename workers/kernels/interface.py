"""What the model runner asks of a set of kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from cachelib.layout import LayerShape
from cachelib.storage import LayerPool
from workers.kernels.plan import AttentionPlan


class KernelsUnavailableError(Exception):
    """These kernels cannot be built or used here."""


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    shape: LayerShape
    heads: int
    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    sinks: torch.Tensor | None = None  # float32 [heads]: one more score, with no value
    bias: torch.Tensor | None = None  # float32 [heads, context], by how far back the key is


class StepAttention(Protocol):
    def __call__(
        self,
        layer: AttentionLayer,
        pool: LayerPool,
        query: torch.Tensor,  # [heads, tokens, key_dim]
        new: tuple[torch.Tensor, torch.Tensor] | None,  # keys and values: [key_heads, slots, dim]
    ) -> torch.Tensor:  # [tokens, heads, value_dim]
        """Stores any new keys and values in the plan's slots, then attends to what the pool holds."""


Steps = Mapping[tuple[int, torch.device], StepAttention]  # by group of layers, and device


class Kernels(Protocol):
    name: str

    def adapt(self, model: torch.nn.Module, layers: list[AttentionLayer]) -> None:
        """Swaps in faster modules that compute the same function."""

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        """Does, once a step, the work that the layers on a device share."""

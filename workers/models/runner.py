"""Runs a stock model over one flat batch, with attention served from the paged cache.

The model is called as if it had no cache: it sees only the step's tokens and their positions.
The attention function, which gets each layer's new keys and values, stores them and reads the
past. So the modeling code has no second idea of a sequence's length.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from cachelib.layout import CacheLayout
from cachelib.manager import Segment
from cachelib.storage import LayerPool, PagedStorage
from workers.kernels.interface import AttentionLayer, Kernels, StepAttention
from workers.kernels.plan import plan_attention
from workers.models.hook import route_attention


class ModelRunner:
    path = "flat"

    def __init__(
        self, model: PreTrainedModel, layers: list[AttentionLayer], kernels: Kernels, context_length: int
    ) -> None:
        self.device: torch.device = model.device
        self.layout = CacheLayout(tuple(layer.shape for layer in layers), model.dtype)
        self.context_length = context_length
        self.vocabulary_size: int = model.config.get_text_config().vocab_size
        self.kernels = kernels
        self._model, self._layers = model, layers
        self._step: StepAttention
        self._layers_left: Iterator[tuple[AttentionLayer, LayerPool]]
        route_attention(model, self._attend)
        kernels.adapt(model, layers)

    @torch.inference_mode()
    def run(self, storage: PagedStorage, segments: Sequence[Segment], num_logits: Sequence[int]) -> torch.Tensor:
        """Float32 logits after each segment's last `num_logits` tokens: [sum(num_logits), vocabulary]."""
        plan = plan_attention(segments)
        wanted = [
            index for end, count in zip(plan.segment_ends, num_logits, strict=True) for index in range(end - count, end)
        ]
        tokens, positions = torch.tensor([plan.tokens, plan.positions], device=self.device).split(1)
        self._step, self._layers_left = self.kernels.prepare(plan), zip(self._layers, storage.layers, strict=True)
        logits: torch.Tensor = self._model(
            input_ids=tokens,
            position_ids=positions,
            use_cache=False,
            logits_to_keep=torch.tensor(wanted, dtype=torch.long, device=self.device),
        ).logits
        return logits[0].float()

    def _attend(
        self, _: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: None, **traced: Any
    ) -> torch.Tensor:
        """The tensors are [1, heads, tokens, dim]. The trace has read the options already."""
        layer, pool = next(self._layers_left)
        return self._step(layer, pool, query[0], key[0], value[0])[None]

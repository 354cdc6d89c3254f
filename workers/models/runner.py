"""Runs a stock model over one flat batch, with attention served from the paged cache.

The model is called as if it had no cache: it sees only the step's tokens and their positions.
The attention function, which gets each layer's new keys and values, stores them and reads the
past. So the modeling code has no second idea of a sequence's length.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from cachelib.layout import CacheLayout
from cachelib.manager import Segment
from cachelib.storage import LayerPool, PagedStorage
from workers.kernels.interface import AttentionLayer, Kernels, StepAttention
from workers.kernels.plan import plan_attention

# No mask function has this name, so transformers builds no mask.
FLAT = "shardgen_flat"

PagedStep = tuple[StepAttention, Iterator[tuple[AttentionLayer, LayerPool]]]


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
        model.set_attn_implementation(FLAT)
        kernels.adapt(model, layers)

    @torch.inference_mode()
    def run(self, storage: PagedStorage, segments: Sequence[Segment], num_logits: Sequence[int]) -> torch.Tensor:
        """Float32 logits after each segment's last `num_logits` tokens: [sum(num_logits), vocabulary]."""
        plan = plan_attention(segments)
        wanted = [
            index for end, count in zip(plan.segment_ends, num_logits, strict=True) for index in range(end - count, end)
        ]
        tokens, positions = torch.tensor([plan.tokens, plan.positions], device=self.device).split(1)
        logits: torch.Tensor = self._model(
            input_ids=tokens,
            position_ids=positions,
            use_cache=False,
            logits_to_keep=torch.tensor(wanted, dtype=torch.long, device=self.device),
            paged_step=(self.kernels.prepare(plan), zip(self._layers, storage.layers, strict=True)),
        ).logits
        return logits[0].float()


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    paged_step: PagedStep,
    **_: Any,  # the trace has read these already
) -> tuple[torch.Tensor, None]:
    attend, layers = paged_step
    layer, pool = next(layers)
    return attend(layer, pool, query[0], key[0], value[0])[None], None


AttentionInterface.register(FLAT, _attend)

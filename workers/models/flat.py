"""The fast path: a stock model over one flat batch, with attention served from the paged cache.

The model is called as if it had no cache: it sees only the step's tokens and their positions.
The attention function, which gets each layer's new keys and values, stores them and reads the
past. So the modeling code has no second idea of a sequence's length.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from cachelib.layout import CacheLayout
from cachelib.sequence import Segment
from cachelib.storage import PagedStorage
from workers.kernels.interface import Kernels, StepAttention
from workers.kernels.plan import FlatBatch
from workers.models.encoder import Encoder
from workers.models.hook import route_attention
from workers.models.positions import PositionTable
from workers.models.recurrent import RecurrentLayers
from workers.models.runner import ModelRunner
from workers.models.trace import TracedLayer, trace_attention


class FlatRunner(ModelRunner):
    path = "flat"

    def __init__(self, model: PreTrainedModel, kernels: Kernels, encoder: Encoder | None) -> None:
        super().__init__(model)
        self.attention, self.encoder, self._kernels = kernels.name, encoder, kernels
        self._positions = PositionTable.install(model, self.context_length) if encoder else None
        self._recurrent = RecurrentLayers(model)
        self._traced = trace_attention(model, self.context_length, encoder)
        if not self._traced and not self._recurrent.state_units:
            raise NotImplementedError("its attention does not go through transformers' attention interface")
        layers = [traced.layer for traced in self._traced]
        self.layout = CacheLayout(
            tuple(traced.layer.shape for traced in self._traced if traced.stores),
            model.dtype,
            window=max((layer.window or 0 for layer in layers), default=0),
            state_units=self._recurrent.state_units,
        )
        self._recurrent.wrap()
        route_attention(model, self._attend)
        self._adapt(kernels, layers)
        if encoder:
            encoder.route()
        # For the pass in progress.
        self._storage: PagedStorage
        self._steps: list[StepAttention]
        self._layers_left: Iterator[TracedLayer]
        self._has_new_sources = False

    @torch.inference_mode()
    def run(self, storage: PagedStorage, segments: Sequence[Segment], num_logits: Sequence[int]) -> torch.Tensor:
        batch = FlatBatch(segments)
        self._storage, self._layers_left = storage, iter(self._traced)
        self._steps = [
            self._kernels.prepare(batch.plan_cross_attention(index) if group.reach == "source" else batch.plan(index))
            for index, group in enumerate(storage.layout.groups)
        ]
        self._recurrent.prepare(storage, batch)
        self._want_logits(batch.segment_ends, num_logits)
        tokens, positions = torch.tensor([batch.tokens, batch.positions], device=self.device).split(1)
        inputs: dict[str, Any] = {"input_ids": tokens, "position_ids": positions}
        if self.encoder:
            # The decoder projects whatever encoder output it is given, so it gets the new sources'.
            sources = [segment.source for segment in batch.segments if segment.must_encode and segment.source]
            self._has_new_sources = bool(sources)
            inputs = {"decoder_input_ids": tokens, "encoder_outputs": (self.encoder.encode(sources),)}
            if self._positions:
                self._positions.positions = positions
        logits: torch.Tensor = self._model(**inputs, use_cache=False).logits
        return logits[0].float()

    def _attend(
        self, _: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: None, **traced: Any
    ) -> torch.Tensor:
        """The tensors are [1, heads, tokens, dim]. The trace has read the options already."""
        layer, pool_index, stores = next(self._layers_left)
        pool = self._storage.layers[pool_index]
        is_new = stores and (layer.shape.reach != "source" or self._has_new_sources)
        return self._steps[pool.group](layer, pool, query[0], (key[0], value[0]) if is_new else None)[None]

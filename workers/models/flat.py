"""The fast path: a stock model over one flat batch, with attention served from the paged cache.

The model is called as if it had no cache: it sees only the step's tokens and their positions.
The attention function, which gets each layer's new keys and values, stores them and reads the
past. So the modeling code has no second idea of a sequence's length.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from cachelib.arrays import Ints
from cachelib.batch import Batch
from cachelib.layout import CacheLayout
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.kernels.gpu.graphs import Recorder, StepGraphs
from workers.kernels.interface import Kernels, Steps
from workers.kernels.plan import Tiling, plan_attention, plan_cross_attention
from workers.models.encoder import Encoder
from workers.models.hook import route_attention
from workers.models.positions import PositionTable
from workers.models.recurrent import RecurrentLayers
from workers.models.runner import ModelRunner
from workers.models.trace import TracedLayer, trace_attention


class _Pass(NamedTuple):
    storage: PagedStorage
    steps: Steps
    layers_left: Iterator[TracedLayer]
    has_new_sources: bool = False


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
        self._graphs: StepGraphs | None = None
        self._pass: _Pass | None = None

    @property
    def can_use_graphs(self) -> bool:
        """Encoders and recurrent layers take shapes that vary with the rows, and a graph runs on one device."""
        return not self.encoder and not self.layout.state_units and not any(each.device for each in self.layout.layers)

    def use_graphs(self, make_recorder: Callable[[], Recorder] | None) -> None:
        self._graphs = make_recorder and StepGraphs(self._forward_plain, self.vocabulary_size, make_recorder)
        self.attention = self._kernels.name + ("+graphs" if self._graphs else "")

    @torch.inference_mode()
    def run(
        self, storage: PagedStorage, batch: Batch, num_logits: Ints, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        wanted = upload(batch.last_tokens(num_logits), self.device, torch.long)
        self._wanted = None
        if self._graphs and tokens is None and (logits := self._graphs.run(storage, batch)) is not None:
            return logits[wanted]

        self._wanted = wanted
        plans = [
            (plan_cross_attention if group.attention_type == "source" else plan_attention)(batch, index, Tiling())
            for index, group in enumerate(storage.layout.groups)
        ]
        places = {(pool.group, pool.device) for pool in storage.layers}
        steps = {(group, device): self._kernels.prepare(plans[group], device) for group, device in places}
        self._recurrent.prepare(storage, batch)
        inputs = upload(np.stack([batch.tokens, batch.positions]), self.device, torch.long)
        if tokens is not None:
            inputs[0] = tokens
        if not self.encoder:
            return self._forward_plain(storage, steps, inputs)
        # The decoder projects whatever encoder output it is given, so it gets the new sources'.
        sources = list(batch.new_sources.values())
        if self._positions:
            self._positions.positions = inputs[1:]
        encoded = (self.encoder.encode(sources),)
        this_pass = _Pass(storage, steps, iter(self._traced), has_new_sources=bool(sources))
        return self._forward(this_pass, decoder_input_ids=inputs[:1], encoder_outputs=encoded)

    def _forward_plain(self, storage: PagedStorage, steps: Steps, inputs: torch.Tensor) -> torch.Tensor:
        return self._forward(_Pass(storage, steps, iter(self._traced)), input_ids=inputs[:1], position_ids=inputs[1:])

    def _forward(self, this_pass: _Pass, **inputs: Any) -> torch.Tensor:
        self._pass = this_pass
        try:
            logits: torch.Tensor = self._model(**inputs, use_cache=False).logits
        finally:
            self._pass = None  # or it would keep a trial's storage alive
        return logits[0]

    def _attend(
        self, _: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: None, **traced: Any
    ) -> torch.Tensor:
        """The tensors are [1, heads, tokens, dim]. The trace has read the options already."""
        assert self._pass
        storage, steps, layers_left, has_new_sources = self._pass
        layer, pool_index, stores = next(layers_left)
        pool = storage.layers[pool_index]
        is_new = stores and (layer.shape.attention_type != "source" or has_new_sources)
        return steps[pool.group, pool.device](layer, pool, query[0], (key[0], value[0]) if is_new else None)[None]

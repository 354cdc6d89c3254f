"""A transformers model over one flat batch, with attention served from the paged KV cache.

The model is called as if it had no cache: it sees only the step's tokens and their positions.
The attention function, which gets each layer's new keys and values, stores them and reads the
past. So the modeling code has no second idea of a sequence's length.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from cachelib.arrays import Ints
from cachelib.batch import Batch
from cachelib.layout import CacheLayout
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.kernels.gpu.graph_inputs import ArraySpec
from workers.kernels.gpu.graphs import GraphInputs
from workers.kernels.interface import AttentionLayer, Kernels, StepAttention
from workers.models.encoders.image_cache import ImageFeatures
from workers.models.encoders.seq2seq import Encoder
from workers.models.hooks import route_attention
from workers.models.matching.latent import LatentProjections, match_latent, stop_expanding
from workers.models.matching.llama4 import QueryScales, take_query_scales
from workers.models.matching.swap import swap_modules
from workers.models.matching.trace import TRACE_ENCODER_TOKENS, TracedLayer, trace_attention
from workers.models.modules import HeadFilter, find_head
from workers.models.recurrent.layers import RecurrentLayers
from workers.models.reference import FIRST_ORDINARY_TOKEN
from workers.models.runners.flat import FlatRunner, Step
from workers.models.runners.stages import LayerStack

POSITIONS = "positions"  # among a step's arrays


class _Layer(NamedTuple):
    layer: AttentionLayer
    pool: int
    stores: bool
    latent: LatentProjections | None
    query_scales: QueryScales | None


class _Pass(NamedTuple):
    storage: PagedStorage
    steps: Mapping[tuple[int, int], StepAttention]  # by group of layers, and number of the device
    layers_left: Iterator[_Layer]
    positions: torch.Tensor | None  # [tokens], if a layer scales its queries by them
    has_new_encoder_inputs: bool = False


class TransformersRunner(FlatRunner):
    def __init__(
        self,
        model: PreTrainedModel,
        encoder: Encoder | None,
        stack: LayerStack | None,
        kernels: Kernels,
        images: ImageFeatures | None = None,
    ) -> None:
        """Without a stack there are no stages: the model's own loop runs the layers."""
        super().__init__(model, kernels, images)
        self.encoder, self._model, self._stack = encoder, model, stack
        self._positions = PositionTable.install(model, self.context_length) if encoder else None
        self._recurrent = RecurrentLayers(model, kernels)
        traced = trace_attention(model, self.context_length, encoder.blank(TRACE_ENCODER_TOKENS) if encoder else None)
        if not traced and not self._recurrent.state_units:
            raise NotImplementedError("its attention does not go through transformers' attention interface")
        self.attention_chunk = _chunk_of(traced)
        self._layers = [_adapt(each, model.dtype) for each in traced]
        self._scales_queries = any(each.query_scales for each in self._layers)
        stored = [each.layer for each in self._layers if each.stores]
        self._adopt_layers([each.layer for each in self._layers], stored, model.dtype)
        self.layout = replace(
            self.layout, state_units=self._recurrent.state_units, state_devices=self._recurrent.devices
        )

        self._recurrent.wrap()
        route_attention(model, self._attend)
        head_name, _ = find_head(model)
        swap_modules(model, kernels, model.dtype, model.device)
        self._head = HeadFilter(model.get_submodule(head_name))
        if encoder:
            encoder.route(kernels)
        if stack:
            self._adopt_stages({device: partial(self._run_layers, stack, device) for device in stack.devices})
        self._pass: _Pass | None = None
        self._deep_features: Sequence[torch.Tensor] = ()  # of the pass in progress
        for index in range(images.tower.num_deep_layers if images else 0):
            assert not stack, "it would run the layers after their hooks"
            model.get_decoder().layers[index].register_forward_hook(partial(self._add_deep_features, index))

    def array_specs(self, layout: CacheLayout) -> Mapping[str, ArraySpec]:
        return {**self._recurrent.array_specs(layout), **({POSITIONS: ArraySpec()} if self._scales_queries else {})}

    @torch.inference_mode()
    def run(
        self, storage: PagedStorage, batch: Batch, num_logits: Ints, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        self._head.wanted = upload(batch.last_tokens(num_logits), self.devices[-1], torch.long)
        arrays, may_use_graphs = self._recurrent.arrays(batch), self._recurrent.can_replay(batch)
        all_arrays = {**arrays, POSITIONS: batch.positions} if self._scales_queries else arrays
        step = Step(storage, self._plan(storage, batch), len(batch.tokens), all_arrays, may_use_graphs)
        token_ids, positions = upload(np.stack([batch.tokens, batch.positions]), self.device, torch.long).split(1)
        if tokens is not None:
            token_ids = tokens[None]
        inputs = {"input_ids": token_ids, "position_ids": positions}
        if self.images:
            token_ids = self.images.tower.with_padding_for_media(token_ids)
            hidden, self._deep_features = self.images.embed(self._model.get_input_embeddings(), token_ids[0], batch)
            positions = self._axis_positions(batch) if self.images.tower.has_axes else positions
            inputs = {"inputs_embeds": hidden[None], "position_ids": positions}
            text = self._model.get_decoder()
            if getattr(text, "hidden_size_per_layer_input", 0):  # Gemma 4 embeds each token again for each layer
                inputs["per_layer_inputs"] = text.get_per_layer_inputs(token_ids)

        if self._stack:
            with self._recurrent.running(storage, batch), self._stack.running(partial(self._run_stages, step)):
                return self._logits(**inputs)
        with self._recurrent.running(storage, batch), self._attending(self._whole_pass(step, batch)):
            self._recurrent.send(arrays)
            if not self.encoder:
                return self._logits(**inputs)
            if self._positions:
                self._positions.positions = positions
            # The decoder projects whatever encoder output it is given, so it gets that of the new encoder inputs.
            encoded = self.encoder.encode(list(batch.new_encoder_inputs.values()))
            return self._logits(decoder_input_ids=token_ids, encoder_outputs=(encoded,))

    def _logits(self, **inputs: Any) -> torch.Tensor:
        logits: torch.Tensor = self._model(**inputs, use_cache=False).logits
        return logits[0].to(self.layout.dtype)

    def _add_deep_features(self, index: int, _: object, arguments: object, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self._deep_features[index].to(hidden.device)

    def _whole_pass(self, step: Step, batch: Batch) -> _Pass:
        storage = step.storage
        devices = {
            (pool.group, shape.device): pool.device
            for pool, shape in zip(storage.layers, storage.layout.layers, strict=True)
        }
        steps = {place: self.kernels.prepare(step.plans[place[0]], device) for place, device in devices.items()}
        positions = upload(batch.positions, self.device) if self._scales_queries else None
        return _Pass(
            storage, steps, iter(self._layers), positions, has_new_encoder_inputs=bool(batch.new_encoder_inputs)
        )

    def _run_layers(
        self, stack: LayerStack, device: torch.device, storage: PagedStorage, inputs: GraphInputs
    ) -> Sequence[torch.Tensor]:
        number = device.index or 0
        steps = {(group, number): step for group, step in inputs.steps.items()}
        layers = (each for each in self._layers if each.layer.shape.device == number)
        self._recurrent.receive(number, inputs.arrays)
        with self._attending(_Pass(storage, steps, layers, inputs.arrays.get(POSITIONS))):
            return stack.run_layers(device, inputs.hidden)

    @contextmanager
    def _attending(self, this_pass: _Pass) -> Iterator[None]:
        self._pass = this_pass
        try:
            yield
        finally:
            self._pass = None  # or it would keep a trial's storage alive

    def _attend(
        self, _: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: None, **traced: Any
    ) -> torch.Tensor:
        """The tensors are [1, heads, tokens, dim]. The trace has read the options already."""
        assert self._pass
        storage, steps, layers_left, positions, has_new_encoder_inputs = self._pass
        layer, pool_index, stores, latent, query_scales = next(layers_left)
        pool = storage.layers[pool_index]
        is_new = stores and (layer.shape.attention_type != "cross" or has_new_encoder_inputs)
        attend = steps[pool.group, layer.shape.device]
        query, new = query[0], (key[0], value[0]) if is_new else None
        if query_scales and positions is not None:
            query = (query * query_scales(positions.to(query.device))).to(query.dtype)
        if latent:
            return latent.expand(attend(layer, pool, latent.absorb(query), new))[None]
        return attend(layer, pool, query, new)[None]


def _chunk_of(traced: list[TracedLayer]) -> int | None:
    """Layers with a window share their plans."""
    chunks = {each.layer.window if each.is_chunked else None for each in traced if each.layer.window}
    if len(chunks) > 1:
        raise NotImplementedError("it has chunked attention beside other windows")
    return next(iter(chunks), None)


def _adapt(traced: TracedLayer, dtype: torch.dtype) -> _Layer:
    """Takes from its module what `_attend` does in its place."""
    layer, module = traced.layer, traced.module
    if latent := match_latent(module, dtype):
        layer = latent.absorbed_layer(layer)
        stop_expanding(module)
    return _Layer(layer, traced.pool, traced.stores, latent, take_query_scales(module))


class _CapturedError(Exception):
    pass


class PositionTable(torch.nn.Module):
    """Stands in for `embed_positions` in BART and Whisper, which count positions themselves. It takes the cache's."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self._table = table  # [context, width]
        self.positions: torch.Tensor | None = None  # [1, tokens]

    @classmethod
    def install(cls, model: PreTrainedModel, context_length: int) -> "PositionTable | None":
        """Each family has its own offsets and arguments, so the table is what the decoder itself asks for."""
        decoder = model.get_decoder()
        if not hasattr(decoder, "embed_positions"):
            return None
        tables: list[torch.Tensor] = []

        def capture(module: object, arguments: object, output: torch.Tensor) -> None:
            tables.append(output.reshape(context_length, -1).clone())
            raise _CapturedError

        decoder.embed_positions.register_forward_hook(capture)
        tokens = torch.full((1, context_length), FIRST_ORDINARY_TOKEN, device=model.device)  # padding has no position
        with suppress(_CapturedError):
            decoder(input_ids=tokens, use_cache=False)
        table = decoder.embed_positions = cls(tables[0])
        return table

    def forward(self, *ignored: Any, **also_ignored: Any) -> torch.Tensor:
        return self._table[:1] if self.positions is None else self._table[self.positions]  # None while tracing

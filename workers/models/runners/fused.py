"""The fastest path: a forward of our own for the decoders that `matching/decoder.py` recognises.

A layer is four matmuls, with attention and one small kernel between each two. Nothing but attention
looks at more than one token, so with batch invariant kernels the whole model is batch invariant.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from cachelib.arrays import Ints
from cachelib.batch import Batch
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.kernels.gpu.graphs import GraphInputs
from workers.kernels.interface import GatedMlp, Kernels, ResidualNorm, ResidualOp, RmsNorm
from workers.kernels.linear import join
from workers.memory import release_cached_memory
from workers.models.encoders.image_cache import ImageFeatures
from workers.models.matching.decoder import MatchedDecoder, MatchedLayer, cap_logits
from workers.models.matching.swap import swap_modules
from workers.models.runners.flat import FlatRunner, Step


class FusedLayer:
    """Its MLP's output is an update that the next norm adds to the residual, in the same kernel."""

    def __init__(self, matched: MatchedLayer, index: int, update_norm: RmsNorm | None, kernels: Kernels) -> None:
        self.index, self._layer, self._rotary = index, matched.attention.layer, matched.attention.rotary
        self._qkv = kernels.norm_linear(ResidualNorm(matched.attention_norm, update_norm), join(matched.attention.qkv))
        self._output = kernels.linear(matched.attention.output)
        norm = ResidualNorm(matched.mlp_norm, matched.attention_output_norm)
        if isinstance(matched.mlp, GatedMlp):
            self._mlp = kernels.norm_mlp(norm, matched.mlp)
        else:
            self._mlp = partial(_run_module, kernels.norm(norm), matched.mlp)

    def attend(
        self,
        storage: PagedStorage,
        inputs: GraphInputs,
        update: torch.Tensor | None,
        residual: torch.Tensor,
        angles: Sequence[torch.Tensor],
    ) -> torch.Tensor:
        """`angles` are each token's cosines and sines, where its position alone does not give them."""
        pool, rotary = storage.layers[self.index], self._rotary
        if angles:
            rotary = replace(rotary, cos=angles[0], sin=angles[1], is_by_token=True)
        return inputs.steps[pool.group].attend_fused(self._layer, pool, self._qkv(update, residual), rotary)

    def finish(self, attended: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return self._mlp(self._output(attended), residual)


class FusedRunner(FlatRunner):
    def __init__(
        self, model: PreTrainedModel, matched: MatchedDecoder, kernels: Kernels, images: ImageFeatures | None = None
    ) -> None:
        """Consumes `model` and `matched`: a layer's weights are released as soon as the kernels have their own."""
        super().__init__(model, kernels, images)
        self._axis_rotary = model.get_decoder().rotary_emb if images and images.tower.has_axes else None
        self._num_deep_layers = images.tower.num_deep_layers if images else 0
        attention_layers = [layer.attention.layer for layer in matched.layers]
        self._adopt_layers(attention_layers, attention_layers, model.dtype)
        self.is_dense = all(isinstance(layer.mlp, GatedMlp) for layer in matched.layers)
        _release_weights(model, kept=[layer.mlp for layer in matched.layers])

        by_device: dict[torch.device, list[FusedLayer]] = {}
        update_norm: RmsNorm | None = None  # of the layer before
        for index in range(len(matched.layers)):
            layer = matched.layers.pop(0)
            release_cached_memory()  # of the layer before, whose weights are joined now
            device = layer.attention_norm.weight.device
            if isinstance(layer.mlp, nn.Module):
                swap_modules(layer.mlp, kernels, self.layout.dtype, device)
            self._last_layer = FusedLayer(layer, index, update_norm and update_norm.to(device), kernels)
            by_device.setdefault(device, []).append(self._last_layer)
            update_norm = layer.mlp_output_norm
        self._adopt_stages({device: partial(self._run_layers, layers) for device, layers in by_device.items()})

        self._embedding, self._logit_cap = matched.embedding, matched.logit_cap
        final_norm = ResidualNorm(matched.norm.to(self.devices[-1]), update_norm)
        head = matched.head and matched.head.to(self.devices[-1])
        self._head = kernels.norm_linear(final_norm, head) if head else kernels.norm(final_norm)

    @torch.inference_mode()
    def run(
        self, storage: PagedStorage, batch: Batch, num_logits: Ints, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        if tokens is None:
            tokens = upload(batch.tokens, self.device, torch.long)
        step = Step(storage, self._plan(storage, batch), len(batch.tokens))
        residual, attended = self._run_stages(step, self._first_inputs(tokens, batch))

        # The last layer's keys and values are stored by now, and the rest of it serves only the logits.
        num_wanted = num_logits.sum()
        if not num_wanted:
            return residual.new_empty(0, self.vocabulary_size)
        if num_wanted < step.num_tokens:
            wanted = upload(batch.last_tokens(num_logits), self.devices[-1], torch.long)
            residual, attended = residual.index_select(0, wanted), attended.index_select(0, wanted)
        return cap_logits(self._head(self._last_layer.finish(attended, residual), residual), self._logit_cap)

    def _first_inputs(self, tokens: torch.Tensor, batch: Batch) -> list[torch.Tensor]:
        """The residual, any features for deep layers, and any cosines and sines. Graphs need them in every step."""
        if not self.images:
            return [self._embedding(tokens)]
        residual, deep = self.images.embed(self._embedding, tokens, batch)
        if not self._axis_rotary:
            return [residual, *deep]
        positions = self._axis_positions(batch)
        tables = self._axis_rotary(positions.float(), positions)  # the first only gives dtype and device
        return [residual, *deep, *(table[0].chunk(2, dim=1)[0].contiguous() for table in tables)]

    def _run_layers(
        self, layers: list[FusedLayer], storage: PagedStorage, inputs: GraphInputs
    ) -> Sequence[torch.Tensor]:
        """Hands on its inputs, and the update to the residual. The last stage gives the residual and its attention."""
        residual, *for_images = inputs.hidden
        update = for_images.pop() if layers[0].index else None
        deep, angles = for_images[: self._num_deep_layers], for_images[self._num_deep_layers :]
        for layer in layers:
            attended = layer.attend(storage, inputs, update, residual, angles)
            if layer is self._last_layer:
                return residual, attended
            update = layer.finish(attended, residual)
            if layer.index < len(deep):
                residual += deep[layer.index]
        assert update is not None
        return residual, *for_images, update


def _run_module(norm: ResidualOp, mlp: nn.Module, update: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = mlp(norm(update, residual)[None])
    return out[0].contiguous()


def _release_weights(model: PreTrainedModel, kept: list[object]) -> None:
    """Dropping the modules would not do: reference cycles keep them alive until the next collection."""
    for layer in model.get_decoder().layers:
        for part in layer.children():
            if part not in kept:
                part.to("meta")

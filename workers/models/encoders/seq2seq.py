"""Runs an encoder-decoder model's encoder over the encoder inputs that a step brings."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from transformers import PreTrainedModel

from cachelib.batch import EncoderInput
from cachelib.transfer import upload
from workers.kernels.interface import Kernels
from workers.models.encoders.attention import MAX_CPU_TOKENS, EncoderAttention
from workers.models.hooks import bind_attention

MAX_PADDING = 0.15  # of a batch's longest input


class Encoder:
    def __init__(self, model: PreTrainedModel, features: Any = None) -> None:
        """`features` turns waveforms into the input of a speech model."""
        self.features = features
        self._module = model.get_encoder()
        self._device, self._dtype = model.device, model.dtype
        self._pad_token = model.config.pad_token_id or 0
        self._width: int = model.get_decoder().get_input_embeddings().weight.shape[1]
        self.speech_positions: int = getattr(model.config, "max_source_positions", 0)
        self.fingerprint = _fingerprint(self._module)
        self._is_real: torch.Tensor | None = None  # [batch, 1, 1, tokens], for the pass in progress
        self._kept: WeakKeyDictionary[EncoderInput, torch.Tensor] | None = None

    def route(self, kernels: Kernels) -> None:
        """Switching a model's attention switches its encoder's too, which needs no cache."""
        bind_attention(self._module, partial(self._attend, EncoderAttention(kernels)))

    def share(self) -> None:
        """From now on an output is kept for a second reader: an assistant with the same encoder."""
        self._kept = WeakKeyDictionary()

    def inputs(self, encoder_inputs: Sequence[EncoderInput]) -> dict[str, torch.Tensor]:
        """The model's own arguments for a batch."""
        if self.features:
            rate = self.features.sampling_rate
            batch = self.features([one.data for one in encoder_inputs], sampling_rate=rate, return_tensors="pt")
            return {"input_features": upload(batch["input_features"], self._device).to(self._dtype)}
        rows = [torch.tensor(one.data, dtype=torch.long) for one in encoder_inputs]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._pad_token)
        return {"input_ids": upload(padded, self._device)}

    def encode(self, encoder_inputs: Sequence[EncoderInput]) -> torch.Tensor:
        """The outputs end to end: [1, positions, width]. With no input, one position of zeros."""
        kept = {} if self._kept is None else self._kept
        outputs = {one: kept.pop(one) for one in set(encoder_inputs) if one in kept}
        most = MAX_CPU_TOKENS if self._device.type == "cpu" else math.inf
        for batch in _similar_lengths([one for one in dict.fromkeys(encoder_inputs) if one not in outputs], most):
            lengths = [one.length for one in batch]
            is_real = torch.arange(lengths[0]) < torch.tensor(lengths)[:, None, None, None]
            self._is_real = upload(is_real, self._device) if lengths[-1] < lengths[0] else None
            states = self._module(**self.inputs(batch))[0]
            for one, state in zip(batch, states, strict=True):
                outputs[one] = kept[one] = state[: one.length]
        return torch.cat([outputs[one] for one in encoder_inputs] or [self.blank(1)[0]])[None]

    def blank(self, length: int) -> torch.Tensor:
        return torch.zeros(1, length, self._width, device=self._device, dtype=self._dtype)

    def _attend(
        self,
        unmasked: EncoderAttention,
        module: object,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *mask: None,
        scaling: float | None = None,
        position_bias: torch.Tensor | None = None,
        **unused: Any,
    ) -> torch.Tensor:
        if self.features:  # every recording is padded to one length, and the model attends to the padding
            return unmasked(module, query, key, value, scaling=scaling)
        added = self._is_real
        if position_bias is not None:
            added = position_bias if added is None else torch.where(added, position_bias, -torch.inf)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, added, scale=scaling).transpose(1, 2)


def _similar_lengths(encoder_inputs: list[EncoderInput], max_tokens: float) -> Iterator[list[EncoderInput]]:
    """Longest first."""
    batch: list[EncoderInput] = []
    for one in sorted(encoder_inputs, key=lambda one: -one.length):
        longest = batch[0].length if batch else 0
        if one.length < longest * (1 - MAX_PADDING) or longest * (len(batch) + 1) > max_tokens:
            yield batch
            batch = []
        batch.append(one)
    if batch:
        yield batch


def _fingerprint(module: torch.nn.Module) -> str:
    digest = xxhash.xxh3_128(repr(module).encode())
    for weight in module.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()

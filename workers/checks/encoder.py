"""Checks, at load, that texts which run together get the states that each has alone, in transformers and float32."""

import random

import torch
from transformers import PreTrainedModel

from workers.checkpoints.config import context_length
from workers.kernels.compare import MAX_INT16_ERROR, MismatchError, logit_tolerance, relative_error
from workers.models.reference import FIRST_ORDINARY_TOKEN, in_float32
from workers.models.runners.encoder import EncoderRunner, Text, padded_inputs, plain_forward

LENGTHS = (150, 37, 5)  # the first is longer than ModernBERT's window, and than a tile of keys


class EncoderProbe:
    """Holds the expected states. Build it before the model is adapted."""

    def __init__(self, model: PreTrainedModel, *, is_quantized: bool) -> None:
        config, draw = model.config, random.Random(0)
        vocabulary = range(FIRST_ORDINARY_TOKEN, config.vocab_size)
        ending = [config.eos_token_id] if config.is_encoder_decoder else []  # which BART's head looks for
        lengths = (min(length, context_length(config) - 1) for length in LENGTHS)
        self._texts = [Text(draw.choices(vocabulary, k=length) + ending) for length in lengths]

        def forward() -> torch.Tensor:
            alone = (plain_forward(model, padded_inputs(model, [text]))[0][0] for text in self._texts)
            return torch.cat(list(alone)).float().cpu()

        self._expected = rounded = forward()
        if model.dtype != torch.float32:
            with in_float32(model):
                self._expected = forward()
        noise = relative_error(rounded[None], self._expected[None])
        self._tolerance = logit_tolerance(model.dtype, noise, is_quantized=is_quantized)

    def check(self, runner: EncoderRunner, *, is_int16: bool) -> None:
        error = relative_error(runner.run(self._texts).states.cpu()[None], self._expected[None])
        if not error <= max(self._tolerance, MAX_INT16_ERROR if is_int16 else 0):
            raise MismatchError(f"its states differ from a plain forward's by {error:.1%}")

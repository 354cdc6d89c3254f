"""The uncached forward of a transformers model, which every faster way to run it must equal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedModel

from workers.models.encoders.seq2seq import Encoder
from workers.protocol.requests import EncoderInput

FIRST_ORDINARY_TOKEN = 4


def plain_logits(
    model: PreTrainedModel, tokens: Sequence[int], encoder: Encoder | None, source: EncoderInput | None
) -> torch.Tensor:
    """The oracle: an uncached forward of one sequence. Float32 [tokens, vocabulary]."""
    ids = torch.tensor([list(tokens)], device=model.device)
    inputs = {"decoder_input_ids": ids, **encoder.inputs([source])} if encoder and source else {"input_ids": ids}
    logits: torch.Tensor = model(**inputs, use_cache=False).logits
    return logits[0].float()


def sample_encoder_input(encoder: Encoder | None, tokens: Sequence[int]) -> EncoderInput | None:
    """Something for an encoder to read: these tokens, or noise seeded by them."""
    if encoder is None:
        return None
    if encoder.features is None:
        return EncoderInput.of_tokens(tokens)
    noise = np.random.default_rng(list(tokens)).normal(0, 0.1, 1000 * len(tokens)).astype(np.float32)
    return EncoderInput.of_speech(noise[: encoder.features.n_samples], encoder.speech_positions)


def image_inputs(
    model: PreTrainedModel, processor: Any, tokens: Sequence[int], images: Sequence[Image.Image], **options: Any
) -> dict[str, torch.Tensor]:
    """What the model's own forward takes besides `input_ids`, for one prompt."""
    inputs = processor(
        images=[list(images)], text=[processor.image_token * len(images)], return_tensors="pt", **options
    )
    is_image = (torch.tensor([list(tokens)]) == model.config.image_token_id).long()
    arguments = {}
    for name, value in inputs.items():
        if name.endswith("token_type_ids"):
            arguments[name] = is_image.to(model.device)
        elif name not in ("input_ids", "attention_mask"):
            arguments[name] = value.to(model.device, model.dtype if value.is_floating_point() else None)
    return arguments

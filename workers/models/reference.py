"""The uncached forward of a transformers model, which every faster way to run it must equal."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from workers.models.encoders.seq2seq import Encoder
from workers.protocol.requests import EncoderInput

FIRST_ORDINARY_TOKEN = 4
EAGER, FLOAT32_ATTENTION = "eager_attention_forward", "shardgen_float32"
HALF_DTYPES = (torch.bfloat16, torch.float16)
# These only look at a tensor, or pick from it, so a weight need not be copied whole for them.
READS_LITTLE = {"__get__", "__len__", "size", "dim", "numel", "stride", "__getitem__", "embedding"}
MAX_UPCAST_ENTRIES = 1 << 25  # of a linear layer's weights at a time


def use_float32_attention(model: PreTrainedModel) -> None:
    """A model keeps its own eager attention, since the others leave features out, but computes it in float32.

    Some models, such as Qwen2, have scores in the thousands, which 16 bits round by more than they differ.
    """
    has_eager = hasattr(inspect.getmodule(model.get_decoder()), EAGER)
    if model.dtype in HALF_DTYPES and has_eager and model._can_set_attn_implementation():
        model.set_attn_implementation(FLOAT32_ATTENTION)


def _attend_in_float32(module: Any, query: torch.Tensor, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    eager = inspect.unwrap(type(module).forward).__globals__[EAGER]
    with _Float32Mode():
        out = eager(module, query, *arguments, **options)[0]
    return out.to(query.dtype), None


AttentionInterface.register(FLOAT32_ATTENTION, _attend_in_float32)
AttentionMaskInterface.register(FLOAT32_ATTENTION, eager_mask)


@contextmanager
def in_float32(model: PreTrainedModel) -> Iterator[None]:
    """Within this, a 16-bit model computes what its float32 copy would, for which there may be no room."""
    if model.dtype not in HALF_DTYPES:
        yield
        return
    experts = model.get_experts_implementation()
    model.set_experts_implementation("eager")  # which reads one expert at a time
    try:
        with _Float32Mode():
            yield
    finally:
        model.set_experts_implementation(experts)


class _Float32Mode(TorchFunctionMode):
    """Upcasts each 16-bit tensor as it is used, and turns each cast to 16 bits into one to float32."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        if getattr(function, "__name__", "") in READS_LITTLE:
            result = function(*arguments, **options)
            return _upcast(result) if isinstance(result, torch.Tensor) else result
        if function is functional.linear and not options:
            return _linear_in_float32(*arguments)
        return function(*tree_map(_upcast, arguments), **tree_map(_upcast, options))


def _upcast(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


def _linear_in_float32(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    parts = weight.split(MAX_UPCAST_ENTRIES // max(weight.shape[1], 1))
    out = torch.cat([functional.linear(inputs.float(), part.float()) for part in parts], dim=-1)
    return out if bias is None else out + bias


def plain_logits(
    model: PreTrainedModel, tokens: Sequence[int], encoder: Encoder | None, encoder_input: EncoderInput | None
) -> torch.Tensor:
    """The oracle: an uncached forward of one sequence. Float32 [tokens, vocabulary]."""
    ids = torch.tensor([list(tokens)], device=model.device)
    inputs = (
        {"decoder_input_ids": ids, **encoder.inputs([encoder_input])}
        if encoder and encoder_input
        else {"input_ids": ids}
    )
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
) -> dict[str, Any]:
    """What the model's own forward takes besides `input_ids`, for one prompt."""
    inputs = processor(
        images=[list(images)], text=[processor.image_token * len(images)], return_tensors="pt", padding=False, **options
    )
    is_image = (torch.tensor([list(tokens)]) == model.config.image_token_id).long()
    arguments: dict[str, Any] = {}
    for name, value in inputs.items():
        if name.endswith("token_type_ids"):
            arguments[name] = is_image.to(model.device)
        elif name not in ("input_ids", "attention_mask"):
            arguments[name] = value.to(model.device, model.dtype if value.is_floating_point() else None)
    if model.config.model_type == "gemma4_unified":
        # Left to itself, its forward lets an image's tokens see each other in every layer, unlike these masks.
        blank, types = torch.empty(1, len(tokens), 0, device=model.device), arguments["mm_token_type_ids"]
        create_masks: Any = model.create_masks_for_generate
        arguments["attention_mask"] = create_masks(model.config, blank, None, None, None, types)
    return arguments

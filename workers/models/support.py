"""What a config alone says: whether the engine covers the model, and how long its context is."""

import math
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from workers.messages import SetupError

ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
UNSTATED_CONTEXT = 1 << 17


def unsupported(name: str, config: PreTrainedConfig, reason: str) -> SetupError:
    return SetupError(
        f"{name} (model type '{config.model_type}') is not supported: {reason}. Choose a decoder-only "
        "attention model, such as Llama, Qwen2, Qwen3, Mistral, Mixtral or GPT-2."
    )


def check_supported(name: str, config: PreTrainedConfig) -> None:
    if reason := _reason_to_refuse(config):
        raise unsupported(name, config, reason)


def context_length(config: PreTrainedConfig) -> int:
    """The most tokens a sequence may have."""
    text = config.get_text_config()
    limits = [getattr(text, "max_position_embeddings", None) or UNSTATED_CONTEXT]
    # Past this point LongRoPE picks frequencies by the batch's longest row, which would change its
    # neighbours. Dynamic NTK does so past `max_position_embeddings`, which is a limit already.
    limits += [rope["original_max_position_embeddings"] for rope in _ropes(text) if rope["rope_type"] == "longrope"]
    return int(min(limits))


def count_parameters(config: PreTrainedConfig) -> int:
    """An estimate from the usual sizes of a layer, good enough to tell how many copies fit a node."""
    text = config.get_text_config()
    width, depth = getattr(text, "hidden_size", 0), getattr(text, "num_hidden_layers", 0)
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * width
    experts = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None) or 1
    sizes = (size if isinstance(size, int) else max(size) for size in (inner, experts))  # some vary by layer
    return int(depth * (4 * width + 3 * math.prod(sizes)) * width + 2 * text.vocab_size * width)


def _ropes(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):  # one for the model, or one for each layer type
        if isinstance(rope, dict) and "rope_type" in rope:
            yield rope


def _reason_to_refuse(config: PreTrainedConfig) -> str | None:
    if config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if getattr(config, "quantization_config", None):
        return "its weights are quantized"
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - ATTENTION_LAYER_TYPES:
        return f"it has layers of type {', '.join(sorted(others))}"
    if getattr(text, "attn_temperature_tuning", False):
        return "it scales attention by a position that it does not take from position ids"
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        is_remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
        return None if is_remote else "it is not a causal language model"
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not model_class._can_set_attn_implementation():
        return "its attention does not go through transformers' attention interface"
    return None

"""Makes a published config small enough for a CPU, and builds a random model of it.

What decides which code runs is kept: the kinds of layers, head sizes, rotary settings and the context length. Widths,
counts and windows shrink, the last so that a short prompt passes them.
"""

from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

VOCABULARY, WIDTH, INNER_WIDTH, NUM_EXPERTS, WINDOW = 512, 64, 96, 8, 24
LARGEST = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("hidden_size", "out_hidden_size", "text_hidden_size", "q_lora_rank", "moe_latent_size"), WIDTH),
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim", "width"), WIDTH),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), NUM_EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_top_k", "n_group"), 2),
    **dict.fromkeys(("topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("sliding_window", "sliding_window_size", "attention_chunk_size", "floor_scale"), WINDOW),
    **dict.fromkeys(("num_attention_heads", "swa_num_attention_heads", "linear_num_value_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "swa_num_key_value_heads", "num_attention_groups"), 2),
    **dict.fromkeys(("linear_num_key_heads", "n_groups"), 2),
    "num_global_key_value_heads": 1,
}
LAYER_COUNTS = ("num_hidden_layers", "depth", "layers")
MIN_LAYERS, MAX_PARAMETERS = 2, 200_000_000
DROPPED = ("quantization_config", "auto_map", "_name_or_path", "transformers_version", "dtype", "torch_dtype")


def shrunken(settings: dict[str, Any], num_layers: int | None = None) -> dict[str, Any]:
    """`settings` are as in config.json, and `num_layers` is for its language model. The result is not quantized."""
    small = {key: _shrunken_value(key, value) for key, value in settings.items() if key not in DROPPED}
    if "text_config" in settings:
        if not small.setdefault("vision_config", {}).keys() & set(LAYER_COUNTS):  # or it has the default's many
            small["vision_config"]["num_hidden_layers"] = 1
        return small | {"text_config": shrunken(settings["text_config"], num_layers)}
    depth = settings.get("num_hidden_layers") or len(settings.get("layers_block_type") or ())
    kept = num_layers or 1
    for key, value in small.items():
        if key in LAYER_COUNTS:
            small[key] = kept
        elif isinstance(value, list | str) and num_layers and len(value) >= depth and _is_by_layer(key):
            small[key] = value[:kept]
    if "kv_lora_rank" in small:  # every head has keys of its own
        small["num_key_value_heads"] = small["num_attention_heads"]
    elif num_layers and not small.get("head_dim"):
        small["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
    return small


def layers_to_keep(config: PreTrainedConfig) -> int:
    """The fewest first layers that have one of every kind."""
    text = config.get_text_config()
    if getattr(text, "num_kv_shared_layers", None):  # they are the last
        return int(text.num_hidden_layers)
    lists = (getattr(text, key, None) or () for key in ("layer_types", "mlp_layer_types"))
    return max([MIN_LAYERS, *(kinds.index(kind) + 1 for kinds in lists for kind in kinds)])


def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Its matrices keep the size of their inputs, so that attention and positions decide the logits."""
    torch.manual_seed(0)
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader: Any = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        if (size := loader.from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters; add its keys for sizes to LARGEST")
    model: PreTrainedModel = loader.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=max(parameter.shape[-1], WIDTH) ** -0.5)
        else:  # norms start at one and biases at zero, which would hide a kernel that ignores them
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def _shrunken_value(key: str, value: Any) -> Any:
    if isinstance(value, dict) and key != "text_config":
        return shrunken(value)
    if key.endswith("_token_id") and value is not None:
        return 0 if key == "pad_token_id" else VOCABULARY - 1
    is_inner = "intermediate_size" in key or key == "share_expert_dim"
    largest = INNER_WIDTH if is_inner else LARGEST.get(key)
    return min(value, largest) if largest and isinstance(value, int) else value


def _is_by_layer(key: str) -> bool:
    return any(word in key for word in ("layer", "pattern", "rope_theta", "rotary_factors", "swiglu_limits"))

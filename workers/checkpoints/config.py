"""What a config alone says: whether the engine covers the model, its context length, and the size of its weights."""

import inspect
import math
import re
from typing import TYPE_CHECKING, Literal

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from workers.checkpoints.config_file import ONLY_LONG_FACTORS, longropes
from workers.checkpoints.images import takes_images
from workers.checkpoints.quantization import stored_format
from workers.protocol.engine import HeadName, SetupError

if TYPE_CHECKING:  # the driver uses this module, and modeling code takes seconds to import
    from torch import nn
    from transformers import PreTrainedModel

ModelKind = Literal["decoder", "text", "speech"]  # the last two by what their encoder reads
ModelPath = Literal["flat", "padded", "single"]

RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
WITHOUT_ATTENTION = {"linear_attention", "conv", "mlp", "moe"}
# A short probe cannot see what other types do at long range.
KNOWN_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe", *RECURRENT_LAYER_TYPES}
TEXT_ENCODER_DECODERS = {"t5", "mt5", "umt5", "bart", "mbart", "marian", "m2m_100", "pegasus", "plbart", "blenderbot"}
POSITIONS_AFTER_PADDING = {"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer"}
LANGUAGE_MODELS_WITHOUT_A_CLASS = {"glm4v_text", "step3p5"}  # they run inside their multimodal one
UNSTATED_CONTEXT = 1 << 17
RELATIVE_CONTEXT = 4096  # T5 states no limit, but its encoder's memory grows with the square
SCALE_BITS = 1  # for each quantized weight, at most: a float32 for each group of 32


def unsupported(name: str, config: PreTrainedConfig, reason: str) -> SetupError:
    return SetupError(
        f"{name} (model type '{config.model_type}') is not supported: {reason}. "
        "docs/models.md lists the families that are."
    )


def model_kind(config: PreTrainedConfig) -> ModelKind:
    return "speech" if config.model_type == "whisper" else "text" if config.is_encoder_decoder else "decoder"


def has_tower(config: PreTrainedConfig) -> bool:
    """Whether it is a language model that we run, beside a vision tower that we may not."""
    if takes_images(config):
        return True
    is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder
    if not is_multimodal or config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:  # which has a class of its own
        return False
    text_type = config.get_text_config().model_type
    return text_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or text_type in LANGUAGE_MODELS_WITHOUT_A_CLASS


def loader_kind(config: PreTrainedConfig, *, with_tower: bool = False) -> ModelKind | Literal["images"]:
    """Some families that take images have a class for their language model alone."""
    if has_tower(config) and (with_tower or config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        return "images"
    return model_kind(config)


def tower_modules(model: "PreTrainedModel") -> dict[str, "nn.Module"]:
    """The children of the base model that only images pass through."""
    if not has_tower(model.config):
        return {}
    return {name: child for name, child in model.base_model.named_children() if child is not model.get_decoder()}


def has_recurrent_layers(config: PreTrainedConfig) -> bool:
    return bool(_layer_types(config) & RECURRENT_LAYER_TYPES)


def has_attention_layers(config: PreTrainedConfig) -> bool:
    types = _layer_types(config)
    return not types or bool(types - WITHOUT_ATTENTION)


def names_cache_position(model_class: type["PreTrainedModel"]) -> bool:
    """Remote code written for transformers 4 takes its positions from that argument."""
    if model_class.__module__.startswith("transformers."):
        return False
    return "cache_position" in inspect.getsource(inspect.getmodule(model_class) or model_class)


def possible_paths(model_class: type["PreTrainedModel"], config: PreTrainedConfig) -> list[ModelPath]:
    """Fastest first. The probe decides among them."""
    if config.is_encoder_decoder or has_recurrent_layers(config):
        return ["flat"]
    if names_cache_position(model_class):  # which is one number for a batch
        return ["single"]
    # Their own code takes positions from the cache's length, which padding would change too far in for the probe.
    scales_queries = getattr(config.get_text_config(), "attn_temperature_tuning", False)
    if "chunked_attention" in _layer_types(config) or scales_queries:
        return ["flat", "single"]
    if getattr(config, "alibi", False) or not model_class._can_set_attn_implementation():
        return ["padded", "single"]
    return ["flat", "padded", "single"]


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether, for an embedding or a class, a text must run whole, since its tokens may see later ones."""
    text, is_remote = config.get_text_config(), "AutoModel" in (getattr(config, "auto_map", None) or {})
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or config.is_encoder_decoder or is_remote:
        return True
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and getattr(text, "is_causal", True)
    return is_bidirectional or not is_causal


def check_supported(
    name: str, config: PreTrainedConfig, head: HeadName | None = None, *, trusts_code: bool = False
) -> None:
    reason = _reason_to_refuse_head(config, head) if head else None
    if not reason and not (head and is_encoder(config)):
        reason = _reason_to_refuse(config, trusts_code=trusts_code)
    if reason:
        raise unsupported(name, config, reason)
    stored_format(name, config)  # raises for one that cannot be read


def context_length(config: PreTrainedConfig) -> int:
    """The most tokens a sequence may have."""
    text = config.get_text_config()
    stated = (getattr(text, key, None) for key in ("max_target_positions", "max_position_embeddings", "max_seq_len"))
    limits = [next(filter(None, stated), RELATIVE_CONTEXT if config.is_encoder_decoder else UNSTATED_CONTEXT)]
    # Past this point LongRoPE picks frequencies by the batch's longest row, which would change its
    # neighbours. Dynamic NTK does so past `max_position_embeddings`, which is a limit already.
    if not getattr(text, ONLY_LONG_FACTORS, False):
        limits += [rope["original_max_position_embeddings"] for rope in longropes(config)]
    return int(min(limits)) - (text.pad_token_id + 1 if text.model_type in POSITIONS_AFTER_PADDING else 0)


def cached_values_per_token(config: PreTrainedConfig) -> int:
    """In the KV cache of all layers, as if each saw every token."""
    text = config.get_text_config(decoder=True)
    kinds = getattr(text, "layer_types", None) or ["attention"] * text.num_hidden_layers
    num_values = 0
    for index, kind in enumerate(kinds[: len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)]):
        if kind in WITHOUT_ATTENTION:
            continue
        layer = text.per_layer_config[index] if text.is_heterogeneous else text
        if getattr(layer, "kv_lora_rank", None):
            num_values += layer.kv_lora_rank + layer.qk_rope_head_dim
            continue
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        if text.model_type == "mimo_v2_flash" and kind == "sliding_attention":  # only its modeling code says so
            heads *= 2
        key_dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        num_values += heads * (key_dim + (getattr(layer, "v_head_dim", None) or key_dim))
    return num_values


def count_parameters(config: PreTrainedConfig) -> int:
    """An estimate from the usual sizes of a layer, good enough to tell how many copies fit a node."""
    text = config.get_text_config()
    width, depth = getattr(text, "hidden_size", 0), getattr(text, "num_hidden_layers", 0)
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * width
    counts = (getattr(text, key, None) for key in ("num_local_experts", "num_experts", "n_routed_experts"))
    experts = next(filter(None, counts), 1)
    sizes = (size if isinstance(size, int) else max(size) for size in (inner, experts))  # some vary by layer
    return int(depth * (4 * width + 3 * math.prod(sizes)) * width + 2 * text.vocab_size * width)


def _layer_types(config: PreTrainedConfig) -> set[str]:
    return set(getattr(config.get_text_config(), "layer_types", None) or ())


def _reason_to_refuse(config: PreTrainedConfig, *, trusts_code: bool) -> str | None:
    if config.is_encoder_decoder:
        is_known = config.model_type in TEXT_ENCODER_DECODERS or model_kind(config) == "speech"
        return None if is_known else "it is an encoder-decoder model of a family other than T5, BART and Whisper"
    if config.model_type == "rwkv":  # on CUDA, merely building it fetches a kernel from the Hub
        return "it keeps its state outside transformers' cache"
    if others := _layer_types(config) - KNOWN_LAYER_TYPES:
        is_sparse = any(re.search("sparse|indexed|compressed", kind) for kind in others)
        return f"it has {'sparse attention, in ' * is_sparse}layers of type {', '.join(sorted(others))}"
    is_remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or has_tower(config) or (is_remote and trusts_code):
        return None
    if is_remote:
        return "only its own code runs it; set model.trust_remote_code to true if you trust that"
    if config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return "it is a multimodal model whose language model is not one that runs by itself"
    return "it is not a causal language model"


def _reason_to_refuse_head(config: PreTrainedConfig, head: HeadName) -> str | None:
    if not hasattr(config, "vocab_size") or model_kind(config) == "speech":
        return "it does not read text alone"
    known = MODEL_MAPPING_NAMES if head == "embed" else MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    has_class = config.model_type in known or getattr(config, "auto_map", None)
    return None if has_class else "transformers has no class for it"


def weight_bytes(config: PreTrainedConfig, value_bytes: int) -> int:
    """An estimate, for any checkpoint that is supported. `value_bytes` is the size of an unquantized weight."""
    num_parameters, stored = count_parameters(config), stored_format(str(config.name_or_path), config)
    if stored is None:
        return num_parameters * value_bytes
    text = config.get_text_config()
    num_unquantized: int = 2 * text.vocab_size * getattr(text, "hidden_size", 0)  # the embedding and the head
    return (num_parameters - num_unquantized) * (stored.bits + SCALE_BITS) // 8 + num_unquantized * value_bytes

"""Reads a checkpoint's config, and changes it as the job asks. Every model is built from the result."""

import json
import math
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from workers.checkpoints import hub
from workers.checkpoints.quantization import quantization_settings
from workers.protocol.engine import Checkpoint, SetupError

# Kimi's tokenizer is code of its own, so its jobs trust code. Its model still runs as the class that transformers has.
BUILT_IN_TYPES = {"kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25"}
ONLY_LONG_FACTORS = "has_only_long_factors"  # an attribute of the language model's config


def read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    config = _parse(checkpoint)
    # NVIDIA's Model Optimizer may state the format only in a file of its own.
    if not quantization_settings(config) and (file := hub.fetch(checkpoint, "hf_quant_config.json")):
        stated = json.loads(file.read_bytes())
        if (settings := stated.get("quantization") or stated).get("quant_algo"):
            config.quantization_config = settings
    # Nemotron 3 Ultra writes 1e308 for no limit, and torch refuses to clamp float32 to that.
    if (limits := getattr(config, "time_step_limit", None)) and limits[1] > torch.finfo(torch.float32).max:
        config.time_step_limit = limits[0], math.inf
    if checkpoint.long_context:
        _use_long_factors(config)
    return config


def longropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """Its rotary parameters that are LongRoPE's."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    ropes = parameters, *parameters.values()  # one for the model, or one for each layer type
    return [rope for rope in ropes if isinstance(rope, dict) and rope.get("rope_type") == "longrope"]


def _parse(checkpoint: Checkpoint) -> PreTrainedConfig:
    file = hub.fetch(checkpoint, "config.json")
    stored = PreTrainedConfig.get_config_dict(file.parent)[0] if file else {}
    model_type, own_classes = stored.get("model_type"), stored.pop("auto_map", None) or {}
    config: PreTrainedConfig
    if model_type in BUILT_IN_TYPES:
        config = AutoConfig.for_model(**stored | {"model_type": BUILT_IN_TYPES[model_type]})
        config.name_or_path = checkpoint.name
        return config
    if model_type and model_type not in CONFIG_MAPPING and "AutoConfig" not in own_classes:
        raise SetupError(
            f"its model type '{model_type}' is not supported, since transformers {transformers.__version__} lacks it. "
            "docs/models.md lists the families that are."
        )
    config = AutoConfig.from_pretrained(checkpoint.name, **checkpoint.options)
    is_flat = "text_config" in config.sub_configs and "text_config" not in stored
    if is_flat and stored.get("vocab_size") not in (None, config.get_text_config().vocab_size):
        raise SetupError(
            f"its config.json has no text_config, so transformers would build a '{model_type}' model of other sizes. "
            "Use a checkpoint that transformers saved."
        )
    return config


def _use_long_factors(config: PreTrainedConfig) -> None:
    """Whichever set the modeling code picks for a batch is then the long one."""
    for rope in longropes(config):
        rope["short_factor"] = rope["long_factor"]
        if "long_mscale" in rope:  # Phi-3.5-MoE
            rope["short_mscale"] = rope["long_mscale"]
    setattr(config.get_text_config(), ONLY_LONG_FACTORS, True)

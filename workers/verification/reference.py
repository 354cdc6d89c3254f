"""Loads the model that `verify` compares with, as a user of transformers and peft would.

It shares nothing with `workers.models.weights` or the merging of adapters, so that a fault there shows. Of a
quantized checkpoint, it shares the decoding of a layer's bytes, but not where layers go or how they are multiplied.
"""

import warnings
from typing import Any

import torch
import transformers
import xxhash
from transformers import AutoFeatureExtractor, PreTrainedConfig, PreTrainedModel

from workers.checkpoints import hub
from workers.checkpoints.config import model_kind
from workers.checkpoints.config_file import read_config
from workers.checkpoints.quantization import stored_format
from workers.models.encoders.seq2seq import Encoder
from workers.models.reference import use_float32_attention
from workers.models.weights.load import WeightConfig, model_class, use_tested_defaults
from workers.models.weights.quantized import load_dequantized
from workers.protocol.engine import Checkpoint, SetupError

AUTO_CLASSES = {
    "decoder": "AutoModelForCausalLM",
    "text": "AutoModelForSeq2SeqLM",
    "speech": "AutoModelForSpeechSeq2Seq",
}


def load_reference(checkpoint: Checkpoint, weights: WeightConfig) -> tuple[PreTrainedModel, Encoder | None]:
    use_tested_defaults()
    config = read_config(checkpoint)
    if stored_format(checkpoint.name, config):
        model = load_dequantized(
            model_class(checkpoint, config, with_tower=True),
            checkpoint,
            config,
            dtype=weights.dtype,
            device_map="auto" if weights.device.type == "cuda" else weights.device,  # the host takes what does not fit
            attn_implementation="eager",
        )
        use_float32_attention(model)
        return model, _encoder(model, checkpoint)
    for loader in _loaders(config):
        model = loader.from_pretrained(
            checkpoint.name,
            config=config,
            **checkpoint.options,
            dtype=weights.dtype,
            device_map="balanced" if weights.num_devices > 1 else weights.device,
            attn_implementation="eager",  # the others leave features out
        )
        use_float32_attention(model)
        if checkpoint.adapter is None or _attach_unmerged(model, checkpoint.adapter):
            return model.eval(), _encoder(model, checkpoint)
        del model  # a GPU may not hold two
    raise SetupError(f"peft cannot load the adapter onto any class of {checkpoint.name}, so there is no reference")


def _loaders(config: PreTrainedConfig) -> list[Any]:
    """An adapter may have been trained on the checkpoint's own class or on its language model alone."""
    loaders = [getattr(transformers, AUTO_CLASSES[model_kind(config)])]
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return [transformers.AutoModelForImageTextToText, *(loaders if is_causal else [])]
    return loaders


def _attach_unmerged(model: PreTrainedModel, adapter: Checkpoint) -> bool:
    """Whether every weight of the adapter found its place."""
    import peft

    file = hub.fetch_first(adapter, hub.ADAPTER_FILES)
    assert file
    embeddings = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    saved = peft.load_peft_weights(str(file.parent), "cpu")
    for key, weight in saved.items():
        is_table = f".{embeddings}." in key or ".lm_head." in key
        if is_table and key.endswith(".weight") and "lora_" not in key:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.PeftModel.from_pretrained(model, str(file.parent), torch_device="cpu")
            loaded = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    except (KeyError, ValueError, RuntimeError):
        return False
    # peft only warns of weights that have no place, so they are looked for by value.
    present = {_checksum(weight) for weight in loaded.values()}
    return all(_checksum(weight) in present for key, weight in saved.items() if "lora_" in key)


def _checksum(weight: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(weight.float().cpu().contiguous().numpy().tobytes())


def _encoder(model: PreTrainedModel, checkpoint: Checkpoint) -> Encoder | None:
    kind = model_kind(model.config)
    if kind == "speech":
        return Encoder(model, AutoFeatureExtractor.from_pretrained(checkpoint.name, **checkpoint.options))
    return Encoder(model) if kind == "text" else None

"""Reads a checkpoint, and merges its adapter, into a stock transformers model."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoFeatureExtractor,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    PreTrainedModel,
)

from workers.kernels.int8 import quantize_linears
from workers.messages import Checkpoint, SetupError
from workers.models.encoder import Encoder
from workers.models.support import check_supported, model_kind

LOADERS: dict[str, Any] = {
    "decoder": AutoModelForCausalLM,
    "text": AutoModelForSeq2SeqLM,
    "speech": AutoModelForSpeechSeq2Seq,
}


@dataclass(frozen=True)
class Form:
    """Where and how a model's weights are held."""

    device: torch.device
    dtype: torch.dtype
    is_int8: bool = False  # the linear layers; the rest stays in `dtype`
    num_devices: int = 1  # with more, the layers are shared out, from `device` on


def load_model(checkpoint: Checkpoint, form: Form) -> tuple[PreTrainedModel, Encoder | None]:
    try:
        config = AutoConfig.from_pretrained(checkpoint.name, **checkpoint.options)
        check_supported(checkpoint.name, config)
        kind = model_kind(config)
        model, report = LOADERS[kind].from_pretrained(
            checkpoint.name,
            **checkpoint.options,
            dtype=form.dtype,
            device_map="balanced" if form.num_devices > 1 else None,
            attn_implementation="eager",  # for the oracle: the others leave features out
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
        )
        features = (
            AutoFeatureExtractor.from_pretrained(checkpoint.name, **checkpoint.options) if kind == "speech" else None
        )
    except (OSError, SafetensorError) as error:
        raise SetupError(
            f"cannot load the weights of {checkpoint.name}: {error}\n"
            "Check that its files are whole, and that every node can reach them."
        ) from error
    # transformers would fill these with random numbers.
    if absent := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise SetupError(
            f"{checkpoint.name} lacks weights of the right shape for {len(absent)} parameters, such as "
            f"{absent[0]}. Use a checkpoint that was saved whole, with its language-model head."
        )
    if checkpoint.adapter:
        model = _merge(model, checkpoint.adapter, checkpoint.name)
    if form.num_devices == 1:
        model.to(form.device)
    elif any(weight.device.type != form.device.type for weight in model.parameters()):
        raise SetupError(f"{checkpoint.name} does not fit {form.num_devices} GPUs; raise cluster.gpus_per_actor")
    model.eval()
    encoder = None if kind == "decoder" else Encoder(model, features)
    if form.is_int8:
        quantize_linears(model)
    return model, encoder


def _merge(model: PreTrainedModel, adapter: Checkpoint, base: str) -> Any:
    import peft

    try:
        with warnings.catch_warnings(action="ignore"):  # peft only warns of weights that do not match
            adapted = peft.PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision, torch_device="cpu")
        saved = peft.load_peft_weights(adapter.name, "cpu", revision=adapter.revision)
        counts = [
            sum("lora_" in name for name in weights) for weights in (saved, peft.get_peft_model_state_dict(adapted))
        ]
        if counts[0] != counts[1]:
            raise ValueError(f"it has {counts[0]} LoRA weights, and the model has places for {counts[1]}")
        return adapted.merge_and_unload(safe_merge=True)
    except (OSError, SafetensorError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise SetupError(
            f"model.adapter: cannot merge {adapter.name} into {base}: {reason}\nUse the model that it was trained on."
        ) from error

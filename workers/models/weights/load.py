"""Reads a checkpoint, and merges its adapter, into a transformers model."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    MODEL_MAPPING,
    AutoFeatureExtractor,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
    modeling_utils,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from workers.checkpoints import hub
from workers.checkpoints.config import check_supported, is_encoder, loader_kind, model_kind, tower_modules
from workers.checkpoints.config_file import read_config
from workers.checkpoints.quantization import check_quantized, stored_format, unreadable
from workers.device import has_fp8_matmul, has_tensor_cores
from workers.kernels.linear import Quantization
from workers.models.encoders.seq2seq import Encoder
from workers.models.heads import StatesModel
from workers.models.modules import quantize_linears
from workers.models.reference import use_float32_attention
from workers.models.weights.half import HALF_DTYPES, place_half_layers
from workers.models.weights.quantized import Place, load_quantized, place_float_layers, place_stored_layers
from workers.protocol.engine import Checkpoint, SetupError

LOADERS: dict[str, tuple[Any, Any]] = {  # with the classes that each picks from, by that of the config
    "decoder": (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING),
    "images": (AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    "text": (AutoModelForSeq2SeqLM, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
    "speech": (AutoModelForSpeechSeq2Seq, MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING),
    "embed": (AutoModel, MODEL_MAPPING),
    "embed by its encoder": (AutoModelForTextEncoding, MODEL_FOR_TEXT_ENCODING_MAPPING),
    "classify": (AutoModelForSequenceClassification, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING),
}
# A model that has no use for such a tensor would run on codes without their scales, or the like.
QUANTIZATION_TENSOR = re.compile(
    r"\.(qweight|scales|SCB|absmax|weight_packed|weight_(global_)?scale\w*|pre_quant_scale)$"
)
# transformers hands recurrent layers to these on CUDA, if it can import them. They are not tested here.
OPTIONAL_KERNEL_PACKAGES = ("fla", "causal_conv1d", "mamba_ssm")


@dataclass(frozen=True)
class WeightConfig:
    """Where and how a model's weights are held."""

    device: torch.device
    dtype: torch.dtype
    quantization: Quantization | None = None  # of the linear layers; in a quantized checkpoint, only of their inputs
    num_devices: int = 1  # with more, the layers are shared out, from `device` on
    with_tower: bool = False  # for images
    is_auto: bool = False  # the job left the dtype open
    is_int16: bool = False  # of matmuls and attention, where the kernels can; `dtype` is then float32

    @property
    def name(self) -> str:
        return "int16" if self.is_int16 else self.quantization or str(self.dtype).removeprefix("torch.")


def use_tested_defaults() -> None:
    """For the whole process. Turns off what transformers and torch do differently on CUDA."""
    os.environ["USE_HUB_KERNELS"] = "0"  # which every way of loading reads, each time
    for package in OPTIONAL_KERNEL_PACKAGES:
        if package not in sys.modules and find_spec(package):
            sys.modules[package] = None  # type: ignore[assignment]
    # It puts all weights in one segment, where any that are joined or quantized later would leave holes.
    modeling_utils.caching_allocator_warmup = lambda *_, **__: None
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if matmul.allow_bf16_reduced_precision_reduction:  # setting it again would allow split-K again
        matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length of an encoder's input


def load_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    use_tested_defaults()  # every load starts here, before any modeling code is imported
    with _reading(checkpoint):
        config = read_config(checkpoint)
    check_supported(checkpoint.name, config, checkpoint.head, trusts_code=checkpoint.trust_remote_code)
    return config


def with_fastest_matmul(checkpoint: Checkpoint, weights: WeightConfig) -> WeightConfig:
    """`auto` means W8A8 matmuls for a checkpoint that was made for them, on a GPU that has them."""
    stored = stored_format(checkpoint.name, load_config(checkpoint))
    if not (stored and stored.inputs and weights.is_auto and weights.device.type == "cuda"):
        return weights
    has_matmul = has_fp8_matmul(weights.device) if stored.inputs == "fp8" else has_tensor_cores(weights.device)
    return replace(weights, quantization=stored.inputs) if has_matmul else weights


def format_name(checkpoint: Checkpoint, weights: WeightConfig) -> str:
    """Of the weights as they are held."""
    stored = stored_format(checkpoint.name, load_config(checkpoint))
    return stored.name if stored else weights.name


def model_class(checkpoint: Checkpoint, config: PreTrainedConfig, *, with_tower: bool = False) -> type[PreTrainedModel]:
    """The one that `load_model` will build."""
    loader, classes = _loader(checkpoint, config, with_tower=with_tower)
    remote = (getattr(config, "auto_map", None) or {}).get(loader.__name__)
    found: type[PreTrainedModel]
    if remote and checkpoint.trust_remote_code:
        with _reading(checkpoint):
            found = get_class_from_dynamic_module(remote, checkpoint.name, revision=checkpoint.revision)
    else:
        found = classes[type(config)]
    return found


def load_model(checkpoint: Checkpoint, weights: WeightConfig) -> tuple[PreTrainedModel, Encoder | None]:
    config = load_config(checkpoint)
    check_quantized(checkpoint.name, config, None, has_adapter=checkpoint.adapter is not None)
    kind, is_quantized = model_kind(config), stored_format(checkpoint.name, config) is not None
    options: dict[str, Any] = {
        "dtype": weights.dtype,
        "device_map": "balanced" if weights.num_devices > 1 else weights.device,
        "attn_implementation": "eager",  # for the oracle: the others leave features out
        "ignore_mismatched_sizes": True,  # reported below, by name
    }
    with _reading(checkpoint):
        hub.fetch_weights(checkpoint)
        hub.fetch_all(checkpoint, hub.FEATURE_FILES if kind == "speech" else ())
        if place := _placer(checkpoint, config, weights, is_quantized=is_quantized):
            built = model_class(checkpoint, config, with_tower=weights.with_tower)
            model, report = load_quantized(built, checkpoint, config, place, **options)
        else:
            loader, _ = _loader(checkpoint, config, with_tower=weights.with_tower)
            model, report = loader.from_pretrained(
                checkpoint.name, config=config, **checkpoint.options, **options, output_loading_info=True
            )
        features = (
            AutoFeatureExtractor.from_pretrained(checkpoint.name, **checkpoint.options) if kind == "speech" else None
        )
    if stray := min(filter(QUANTIZATION_TENSOR.search, report["unexpected_keys"]), default=None):
        raise unreadable(checkpoint.name, f"it has quantized weights that config.json does not describe ({stray})")
    # transformers would fill these with random numbers.
    missing = (
        name for name in report["missing_keys"] if not (checkpoint.head == "embed" and name.startswith("pooler"))
    )
    if absent := sorted([*missing, *(name for name, *_ in report["mismatched_keys"])]):
        raise SetupError(
            f"{checkpoint.name} lacks weights of the right shape for {len(absent)} parameters, such as "
            f"{absent[0]}. Use a checkpoint that was saved whole, with its head."
        )
    if any(weight.device.type != weights.device.type for weight in model.parameters()):
        raise SetupError(f"{checkpoint.name} does not fit {weights.num_devices} GPUs; raise cluster.gpus_per_actor")
    text_config = model.config.get_text_config()
    if not weights.with_tower and getattr(text_config, "use_bidirectional_attention", None) == "vision":
        # It changes nothing for text, but its mask can be asked only about as many positions as the input has.
        text_config.use_bidirectional_attention = None
    if checkpoint.head:
        return _with_head(model.eval(), None if is_quantized else weights.quantization), None
    use_float32_attention(model.eval())
    if checkpoint.adapter:
        # An encoder has a fingerprint of its weights, so the one that is kept is made after the merge.
        _merge(model, None if kind == "decoder" else Encoder(model, features), checkpoint.adapter, checkpoint.name)
    encoder = None if kind == "decoder" else Encoder(model, features)
    if weights.quantization and not is_quantized:
        quantize_linears(model, weights.quantization, _kept_in_floats(model, weights.quantization))
    return model, encoder


def _loader(checkpoint: Checkpoint, config: PreTrainedConfig, *, with_tower: bool) -> tuple[Any, Any]:
    if checkpoint.head == "embed" and type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING and "t5" in config.model_type:
        return LOADERS["embed by its encoder"]
    return LOADERS[checkpoint.head or loader_kind(config, with_tower=with_tower)]


def _with_head(model: PreTrainedModel, quantization: Quantization | None) -> PreTrainedModel:
    """The head itself is never quantized."""
    if quantization:
        quantize_linears(model.base_model, quantization)
    if is_encoder(model.config):
        return model
    decoder = StatesModel(model)
    use_float32_attention(decoder)
    return decoder


def _placer(
    checkpoint: Checkpoint, config: PreTrainedConfig, weights: WeightConfig, *, is_quantized: bool
) -> Place | None:
    """For a model whose layers are never all held in its dtype."""
    quantization = weights.quantization
    if is_quantized:
        return partial(place_stored_layers, inputs=quantization)
    # An adapter is merged into float weights.
    if (
        checkpoint.adapter
        or not (quantization or weights.is_int16)
        or not hub.fetch_first(checkpoint, hub.SAFETENSORS_FILES)
    ):
        return None
    if not quantization:
        return place_half_layers if config.dtype in HALF_DTYPES.values() else None
    if model_kind(config) != "decoder" or checkpoint.head:  # an encoder's fingerprint is taken from float weights
        return None
    return lambda model, state: place_float_layers(model, state, quantization, _kept_in_floats(model, quantization))


def _kept_in_floats(model: PreTrainedModel, quantization: Quantization) -> list[nn.Module | None]:
    # With three bits of mantissa, fp8 would blur the logits themselves.
    return [model.get_output_embeddings() if quantization == "fp8" else None, *tower_modules(model).values()]


@contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if hub.is_outage(error):
            raise hub.unavailable(f"the weights of {checkpoint.name}", error) from error
        raise SetupError(
            f"cannot load the weights of {checkpoint.name}: {error}\n"
            "Check that its files are whole, and that every node can reach them."
        ) from error


def _merge(model: PreTrainedModel, encoder: Encoder | None, adapter: Checkpoint, base: str) -> None:
    from workers.models.weights.lora import merge_adapter  # peft is an extra

    with _reading(adapter):
        hub.fetch(adapter, hub.ADAPTER_CONFIG)
        file = hub.fetch_first(adapter, hub.ADAPTER_FILES)
    if file is None:
        raise SetupError(f"model.adapter: {adapter.name} has no {hub.ADAPTER_FILES[0]}")
    merge_adapter(model, file.parent, encoder, (adapter.name, base))

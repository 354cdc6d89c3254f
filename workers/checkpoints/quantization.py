"""What a config says of how its checkpoint is quantized. The driver uses this module, so it reads no weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from transformers import PreTrainedConfig

from workers.protocol.engine import SetupError

Layout = Literal["scaled", "gptq", "gptq_v2", "awq", "mxfp4"]  # of a layer's tensors: see layouts.py
Settings = Mapping[str, Any]

READABLE = "FP8, NVFP4, MXFP4, compressed-tensors (W8A8, W8A16, W4A16), AWQ or GPTQ"
COMPRESSED_FORMATS = {"float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"}
COMPRESSED_FP4_FORMATS = {"nvfp4-pack-quantized", "mxfp4-pack-quantized"}
FP8_MATMUL_DEPTH = 128  # a W8A8 matmul can change its scale only after this many inputs


@dataclass(frozen=True)
class StoredFormat:
    """Which layers are quantized, and to how many bits, is read from their tensors."""

    name: str  # for the summary
    layout: Layout
    bits: int  # of the widest layers
    block_sizes: frozenset[int] = frozenset()  # how many rows or columns may share a scale, besides one and all
    inputs: Literal["int8", "fp8"] | None = None  # what it was made to multiply by, if a W8A8 matmul can
    has_zero_points: bool = False  # whether compressed-tensors saves them for every layer


MODELOPT_FORMATS = {  # by `quant_algo`. The others also scale or correct a layer's inputs, or pack it in another way.
    "FP8": StoredFormat("fp8", "scaled", 8, inputs="fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": StoredFormat("fp8", "scaled", 8, inputs="fp8"),
    "FP8_PB_WO": StoredFormat("fp8", "scaled", 8, frozenset({128})),
    "MXFP8": StoredFormat("mxfp8", "scaled", 8, frozenset({32})),
    "NVFP4": StoredFormat("nvfp4", "scaled", 4, frozenset({16})),
    "W4A16_NVFP4": StoredFormat("nvfp4", "scaled", 4, frozenset({16})),
}


class _UnreadableError(Exception):
    """Names the format."""


def stored_format(name: str, config: PreTrainedConfig) -> StoredFormat | None:
    """None for an ordinary checkpoint. Raises SetupError for a format that cannot be read."""
    settings = quantization_settings(config)
    if not settings:
        return None
    try:
        method = _method(settings)
        if method not in FORMATS:
            raise _UnreadableError(method)
        return FORMATS[method](settings)
    except _UnreadableError as error:
        raise unreadable(name, f"its weights are quantized as {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise unreadable(name, f"the quantization_config in its config.json is malformed ({error})") from None


def check_quantized(name: str, config: PreTrainedConfig, dtype: str | None, *, has_adapter: bool) -> None:
    """Raises SetupError for a format that cannot be read, or not with this `model.dtype` or with an adapter."""
    stored = stored_format(name, config)
    if stored is None:
        return
    if has_adapter:
        raise SetupError(
            f"{name} is quantized as {stored.name}, and an adapter cannot be merged into quantized weights. "
            "Use the unquantized model, or quantize it after merging the adapter."
        )
    if dtype in ("int8", "fp8") and dtype != stored.inputs:
        raise SetupError(
            f"{name} is already quantized as {stored.name}, which model.dtype {dtype} does not apply to. "
            "Remove model.dtype, or use the unquantized model."
        )


def quantization_settings(config: PreTrainedConfig) -> Settings | None:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return next(filter(None, found), None)


def unreadable(name: str, reason: str) -> SetupError:
    return SetupError(f"{name} is not supported: {reason}. Use an unquantized checkpoint, or one in {READABLE}.")


def _method(settings: Settings) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if settings.get("quant_algo") and str(settings.get("quant_method") or "modelopt").startswith("modelopt"):
        return "modelopt"
    if not settings.get("quant_method"):
        return "MLX" if {"bits", "group_size"} <= settings.keys() else "a format that its config does not name"
    method = str(settings["quant_method"]).lower()
    return f"{method} ({settings['quant_algo']})" if settings.get("quant_algo") else method


def _fp8(settings: Settings) -> StoredFormat:
    if (element := settings.get("fmt") or "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise _UnreadableError(f"FP8 {element}")
    if (element := settings.get("expert_dtype") or "fp8") != "fp8":
        raise _UnreadableError(f"FP8 with {element} experts")
    # The default is that of transformers. A layer with one scale, or one for each row, needs no size.
    block = settings.get("weight_block_size") or (128, 128)
    inputs: Literal["fp8"] | None = None if block[1] % FP8_MATMUL_DEPTH else "fp8"
    return StoredFormat(f"{_method(settings)}-w8a8", "scaled", 8, frozenset(block), inputs)


def _modelopt(settings: Settings) -> StoredFormat:
    if not settings.get("quant_algo"):
        raise _UnreadableError("modelopt without quantized weights")
    layers = settings["quantized_layers"].values() if settings["quant_algo"] == "MIXED_PRECISION" else [settings]
    algorithms = {layer["quant_algo"].upper() for layer in layers}
    if others := algorithms - MODELOPT_FORMATS.keys():
        raise _UnreadableError(f"modelopt ({min(others)})")
    formats = [MODELOPT_FORMATS[algorithm] for algorithm in algorithms]
    inputs = {part.inputs for part in formats if part.bits == 8}
    return StoredFormat(
        name="modelopt-" + "+".join(sorted({part.name for part in formats})),
        layout="scaled",
        bits=max((part.bits for part in formats), default=8),
        block_sizes=frozenset(size for part in formats for size in part.block_sizes),
        inputs=inputs.pop() if len(inputs) == 1 else None,
    )


def _compressed_tensors(settings: Settings) -> StoredFormat:
    if settings.get("transform_config"):
        raise _UnreadableError("compressed-tensors with transforms")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _UnreadableError(f"compressed-tensors {sparse}")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        raise _UnreadableError("compressed-tensors without quantized weights")
    sizes: set[int] = set()
    for group in groups:
        weights, packing = group["weights"], group.get("format") or settings["format"]
        if packing not in COMPRESSED_FORMATS | COMPRESSED_FP4_FORMATS:
            raise _UnreadableError(f"compressed-tensors {packing}")
        is_fp4 = _element(weights) == "fp4" and packing in {*COMPRESSED_FP4_FORMATS, "mixed-precision"}
        if not is_fp4 and (
            _element(weights) not in ("int4", "int8", "fp8") or weights.get("strategy") == "tensor_group"
        ):
            raise _UnreadableError(f"compressed-tensors {_element(weights)}, by {weights.get('strategy')}")
        sizes.update(weights.get("block_structure") or [weights.get("group_size") or -1])
    inputs = {_matmul_inputs(group) for group in groups if group["weights"]["num_bits"] == 8}
    return StoredFormat(
        name="compressed-tensors-" + "+".join(sorted(set(map(_scheme_name, groups)))),
        layout="scaled",
        bits=max(group["weights"]["num_bits"] for group in groups),
        block_sizes=frozenset(sizes - {-1}),
        inputs=inputs.pop() if len(inputs) == 1 else None,
        has_zero_points=not any(group["weights"].get("symmetric", True) for group in groups),
    )


def _element(arguments: Settings) -> str:
    kind = arguments.get("type", "int")
    return f"{'fp' if kind == 'float' else kind}{arguments['num_bits']}"


def _scheme_name(group: Settings) -> str:
    weights, inputs = group["weights"], group.get("input_activations")
    if _element(weights) == "fp4":  # whose inputs are never quantized here
        return "nvfp4" if weights.get("strategy") == "tensor_group" else "mxfp4"
    scheme = f"w{weights['num_bits']}a{inputs['num_bits'] if inputs else 16}"
    return f"fp8-{scheme}" if _element(weights) == "fp8" else scheme


def _matmul_inputs(group: Settings) -> Literal["int8", "fp8"] | None:
    weights, inputs = group["weights"], group.get("input_activations")
    if not inputs or _element(inputs) != _element(weights):
        return None
    if not weights.get("symmetric", True) or not inputs.get("symmetric", True):
        return None
    is_by_row = weights.get("strategy") in ("tensor", "channel")
    if _element(weights) == "int8":
        return "int8" if is_by_row else None
    is_by_block = weights.get("strategy") == "block" and weights["block_structure"][1] % FP8_MATMUL_DEPTH == 0
    return "fp8" if is_by_row or is_by_block else None


def _gptq(settings: Settings) -> StoredFormat:
    packing = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if packing not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise _UnreadableError(f"GPTQ in the {'marlin' if settings.get('is_marlin_format') else packing} layout")
    variants = _variants("GPTQ", settings, (4, 8))
    bits = max(variant["bits"] for variant in variants)
    return StoredFormat(
        f"gptq-w{settings['bits']}a16", "gptq" if packing == "gptq" else "gptq_v2", bits, _sizes(variants)
    )


def _awq(settings: Settings) -> StoredFormat:
    packing = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if settings.get("backend") == "llm-awq":
        packing = "llm-awq"
    if packing != "gemm":
        raise _UnreadableError(f"AWQ in the {packing} layout")
    return StoredFormat("awq-w4a16", "awq", 4, _sizes(_variants("AWQ", {"bits": 4, **settings}, (4,))))


def _variants(method: str, settings: Settings, readable_bits: tuple[int, ...]) -> list[Settings]:
    """The settings of most layers, and those that GPTQModel's `dynamic` gives to others."""
    variants = [settings, *({**settings, **(other or {})} for other in (settings.get("dynamic") or {}).values())]
    for variant in variants:
        if variant["bits"] not in readable_bits:
            raise _UnreadableError(f"{variant['bits']}-bit {method}")
        if (word := variant.get("pack_dtype") or "int32") != "int32":
            raise _UnreadableError(f"{method} packed into {word}")
        if extra := next(filter(variant.get, ("rotation", "adapter")), None):
            raise _UnreadableError(f"{method} with GPTQModel's {extra}")
    return variants


def _sizes(variants: list[Settings]) -> frozenset[int]:
    return frozenset(variant.get("group_size", 128) for variant in variants) - {-1}


FORMATS: dict[str, Callable[[Settings], StoredFormat]] = {  # by `quant_method`
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda _: StoredFormat("mxfp4", "mxfp4", 4),
}

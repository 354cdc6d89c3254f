"""Has transformers build a model around a quantized checkpoint, whose layers stay quantized.

transformers' own quantizers do not serve: each dequantizes the model, or needs a GPU and kernels of its own. Its
conversions say where a checkpoint's names go, and which are merged into a layer's experts. What has no quantized module
here (a router, an embedding, a subclass of Linear) stays in the state dict, and is dequantized at load.

A float checkpoint that is to be quantized loads the same way, a layer at a time, so it need not fit in 16 bits.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeGuard, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from workers.kernels.experts import torch_experts
from workers.kernels.linear import FloatWeights, Quantization
from workers.kernels.quantized import QuantizedMatrix, can_concatenate, concatenate, stack
from workers.memory import without_stranding
from workers.models.matching import llama4
from workers.models.matching.swap import QUANTIZED_PREFIX, read_experts
from workers.models.modules import READ_NOT_CALLED, CheckpointLinear, QuantizedLinear, QuantizedWeight, stand_in
from workers.models.weights.layouts import StoredLayer, open_checkpoint
from workers.protocol.engine import Checkpoint

METHOD = "shardgen"
FLOAT_DTYPES = ("F32", "F16", "BF16")  # by safetensors' names

Read = Callable[[torch.device], QuantizedMatrix | torch.Tensor]
Fill = Callable[[], None]
# Takes the layers that it places out of the state dict. The model has no weights yet; call the results once it has.
Place = Callable[[PreTrainedModel, dict[str, Any]], list[Fill]]
Weights = TypeVar("Weights", bound=QuantizedMatrix | torch.Tensor)


class _Preparation(QuantizationConfigMixin):
    def __init__(self, prepare: Callable[[PreTrainedModel], None]) -> None:
        self.quant_method, self.prepare = METHOD, prepare  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


@register_quantizer(METHOD)
class _Preparer(HfQuantizer):
    """A quantizer is transformers' one way to change a model's modules before they get devices and weights."""

    quantization_config: _Preparation

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        llama4.describe_experts(model)
        self.quantization_config.prepare(model)

    def update_weight_conversions(self, weight_conversions: list[Any], model: PreTrainedModel) -> list[Any]:
        return [*weight_conversions, *_merging_of_experts(model)]

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        """By this, the layers are shared out over devices."""
        module = model.get_submodule(param_name.rpartition(".")[0])
        return module.num_bytes if isinstance(module, QuantizedWeight) else param.element_size()

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False


def load_quantized(
    model_class: Any,
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    place: Place,
    *,
    dtype: torch.dtype,
    **options: Any,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """With the report of loading. `options` are those of `from_pretrained`."""
    fills: list[Fill] = []
    with open_checkpoint(checkpoint, config, dtype) as state:
        model, report = model_class.from_pretrained(
            None,
            config=_unquantized(config, model_class),
            state_dict=state,
            dtype=dtype,
            quantization_config=_Preparation(lambda model: fills.extend(place(model, state))),
            output_loading_info=True,
            **options,
        )
        while fills:
            fills.pop()()
    model.hf_quantizer.remove_quantization_config(model)
    return model, report


def load_dequantized(
    model_class: type[PreTrainedModel],
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    *,
    dtype: torch.dtype,
    **options: Any,
) -> PreTrainedModel:
    """The dequantized model, as plain transformers."""
    return load_quantized(model_class, checkpoint, config, lambda *_: [], dtype=dtype, **options)[0]


def _merging_of_experts(model: PreTrainedModel) -> list[WeightConverter]:
    """Quantizers save experts one by one, even where the model's own checkpoints hold them together.

    transformers has no rule for that in such a family. Where it has one, that comes first.
    """
    for path, module in model.named_modules():
        if path.endswith(".experts") and hasattr(module, "gate_up_proj") and not getattr(module, "has_bias", False):
            last = [Transpose(1, 2)] if getattr(module, "is_transposed", False) else []
            gate, up, down = (f"experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
            return [
                WeightConverter([gate, up], "experts.gate_up_proj", [MergeModulelist(0), Concatenate(1), *last]),
                WeightConverter(down, "experts.down_proj", [MergeModulelist(0), *last]),
            ]
    return []


def _unquantized(config: PreTrainedConfig, model_class: type[PreTrainedModel]) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True) if "text_config" in config.sub_configs else config
    for part in (config, text):
        vars(part).pop("quantization_config", None)
    return text if model_class.config_class is type(text) else config


@dataclass
class StoredKeys:
    """Of one parameter."""

    converter: WeightConverter | None
    keys: dict[str | None, list[str]] = field(default_factory=dict)  # by the converter's pattern; by expert

    @property
    def parts(self) -> list[list[str]]:
        """In the order in which the converter joins them."""
        patterns = self.converter.source_patterns if self.converter else [None]
        return [self.keys[pattern] for pattern in patterns if pattern in self.keys]


def place_stored_layers(model: PreTrainedModel, state: dict[str, Any], inputs: Quantization | None) -> list[Fill]:
    """`inputs` asks for W8A8 matmuls."""
    tied = tied_weights(model)
    fills = []
    for target, stored in find_keys(model, state).items():
        parts = [[state[key] for key in keys] for keys in stored.parts]
        if target in tied or not all(isinstance(layer, StoredLayer) for layers in parts for layer in layers):
            continue
        operations = stored.converter.operations if stored.converter else []
        if fill := _place(model, target, parts, operations, inputs):
            fills.append(fill)
            for keys in stored.parts:
                for key in keys:
                    del state[key]
    return fills


def place_float_layers(
    model: PreTrainedModel, state: dict[str, Any], quantization: Quantization, skipped: Collection[nn.Module | None]
) -> list[Fill]:
    """Those that are stored just as the model holds them. Any others are for `quantize_linears`."""
    tied = tied_weights(model)
    kept = {inner for module in skipped if module is not None for inner in module.modules()}
    fills: list[Fill] = []
    for target, stored in find_keys(model, state).items():
        path, _, name = target.rpartition(".")
        module, key = model.get_submodule(path), stored.parts[0][0]
        if name != "weight" or stored.converter or target in tied or module in kept or not is_called(module, path):
            continue
        if state[key].get_shape() == [*module.weight.shape] and state[key].get_dtype() in FLOAT_DTYPES:
            model.set_submodule(path, CheckpointLinear(module, QuantizedWeight(module.weight.numel()), None))
            fills.append(partial(_quantize_layer, model, path, state.pop(key), quantization))
    return fills


def _quantize_layer(model: PreTrainedModel, path: str, stored: Any, quantization: Quantization) -> None:
    placeholder: Any = model.get_submodule(path)
    bias = None if placeholder.bias is None else placeholder.bias.detach()
    weights = FloatWeights(stored[...].to(placeholder.weight.dtype), bias=bias)
    model.set_submodule(path, QuantizedLinear(weights, quantization, placeholder.quantized.marker.device))


def is_called(module: nn.Module, path: str) -> TypeGuard[nn.Linear]:
    """Whether it is a linear layer whose weights nothing else reads."""
    return type(module) is nn.Linear and path.rpartition(".")[2] not in READ_NOT_CALLED


def is_experts(module: nn.Module, name: str) -> bool:
    """transformers' `use_experts_implementation` gives a module these attributes, and vouches for what it computes."""
    return name in ("gate_up_proj", "up_proj", "down_proj") and not getattr(module, "has_post_expert_norm", True)


def tied_weights(model: PreTrainedModel) -> set[str]:
    return {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}


def find_keys(model: PreTrainedModel, state: dict[str, Any]) -> dict[str, StoredKeys]:
    conversions, parameters = [*get_model_conversion_mapping(model), *_merging_of_experts(model)], model.state_dict()
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, StoredKeys] = {}
    for key in sorted(state, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        if target not in parameters:
            target, pattern = key, None
        if target in parameters:
            stored = found.setdefault(target, StoredKeys(by_pattern[pattern] if pattern else None))
            stored.keys.setdefault(pattern, []).append(key)
    return found


def _place(
    model: PreTrainedModel,
    target: str,
    parts: list[list[StoredLayer]],
    operations: list[Any],
    inputs: Quantization | None,
) -> Fill | None:
    path, _, name = target.rpartition(".")
    module: Any = model.get_submodule(path)
    first, shape = parts[0][0], getattr(module, name).shape
    quantized = QuantizedWeight(sum(layer.num_bytes for layers in parts for layer in layers))
    if not operations and is_called(module, path):
        model.set_submodule(path, CheckpointLinear(module, quantized, inputs))
        return lambda: quantized.fill(_checked(_read_to(first.read, quantized.marker.device), shape, first))

    if not is_experts(module, name):
        return None
    read = _experts_reader(parts, operations, shape, is_transposed=module.is_transposed)
    if read is None:
        return None
    empty = stand_in(getattr(module, name))
    delattr(module, name)
    setattr(module, name, empty)
    module.add_module(QUANTIZED_PREFIX + name, quantized)
    module.forward = partial(_run_experts, module)
    if llama4.is_mixture(model.get_submodule(path.rpartition(".")[0])):
        module.forward = partial(llama4.run_every_expert, module.forward, shape[0])
    if module.is_transposed:
        shape = shape[0], shape[2], shape[1]
    return lambda: _fill_experts(module, name, _checked(_read_to(read, quantized.marker.device), shape, first))


def _experts_reader(
    parts: list[list[StoredLayer]], operations: list[Any], shape: torch.Size, *, is_transposed: bool
) -> Read | None:
    """What it reads is [experts, out, in]. `shape` and `is_transposed` are the parameter's."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in operations]
    last = [(Transpose, None)] if is_transposed else []
    if steps in ([(MergeModulelist, 0), *last], [(MergeModulelist, 0), (Concatenate, 1), *last]):
        return partial(_merge_experts, parts)
    layer = parts[0][0]
    transposed = is_transposed != layer.is_transposed
    if steps == [(Transpose, None)] and {operations[0].dim0, operations[0].dim1} == {1, 2}:
        is_skipped = operations[0].check_dims and layer.dequantized_shape == list(shape)
        transposed ^= not is_skipped
    elif steps:
        return None
    return None if transposed and not layer.dequantized_shape else partial(layer.read, transposed=transposed)


def _merge_experts(parts: list[list[StoredLayer]], device: torch.device) -> QuantizedMatrix | torch.Tensor:
    """Experts that were not all quantized alike can only be held dequantized."""
    if len({len(layers) for layers in parts}) > 1:
        raise parts[0][0].malformed("some of its layer's experts lack a projection")
    experts = [[layer.read(device) for layer in layers] for layers in zip(*parts, strict=True)]
    if any(matrix.groups is not None for matrices in experts for matrix in matrices):
        # An expert that saw no token in calibration has its groups in order.
        experts = [[replace(matrix, groups=matrix.group_of_inputs()) for matrix in matrices] for matrices in experts]
    if len({tuple(matrix.shape for matrix in matrices) for matrices in experts}) > 1:
        raise parts[0][0].malformed("its layer's experts differ in shape")
    if all(map(can_concatenate, experts)) and len({matrices[0].kind for matrices in experts}) == 1:
        for index, matrices in enumerate(experts):
            experts[index] = [concatenate(matrices)]
        return stack([matrix for (matrix,) in experts])
    return torch.stack([torch.cat([matrix.dequantize() for matrix in matrices]) for matrices in experts])


def _fill_experts(module: Any, name: str, weights: QuantizedMatrix | torch.Tensor) -> None:
    if isinstance(weights, QuantizedMatrix):
        module.get_submodule(QUANTIZED_PREFIX + name).fill(weights)
    else:
        delattr(module, QUANTIZED_PREFIX + name)
        module.register_buffer(name, weights.mT if module.is_transposed else weights)


def _run_experts(
    module: nn.Module, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    return torch_experts(read_experts(module), hidden_states, top_k_index, top_k_weights)


def _read_to(read: Callable[[torch.device], Weights], device: torch.device) -> Weights:
    return without_stranding(partial(read, device), device)


def _checked(weights: Weights, shape: tuple[int, ...], layer: StoredLayer) -> Weights:
    if tuple(weights.shape) != tuple(shape):
        raise layer.malformed(f"it gives weights of shape {[*weights.shape]}, and the model's are {[*shape]}")
    return weights

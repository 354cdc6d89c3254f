"""Has transformers build a model around a quantized checkpoint, and load all that is not packed.

transformers' own quantizers do not serve: each expands the model, or needs a GPU and kernels of its own.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from workers.kernels.linear import Quantization
from workers.messages import Checkpoint
from workers.models.quantized.files import open_checkpoint
from workers.models.quantized.modules import PackedWeight
from workers.models.quantized.placement import Fill, place_layers

METHOD = "shardgen"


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
        self.quantization_config.prepare(model)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        """By this, the layers are shared out over devices."""
        module = model.get_submodule(param_name.rpartition(".")[0])
        return module.num_bytes if isinstance(module, PackedWeight) else param.element_size()

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False


def load_packed(
    model_class: Any,
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    inputs: Quantization | None,
    *,
    dtype: torch.dtype,
    **options: Any,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """With the report of loading. `inputs` asks for 8-bit products, and `options` are those of `from_pretrained`."""
    fills: list[Fill] = []
    with open_checkpoint(checkpoint, config, dtype) as state:
        model, report = model_class.from_pretrained(
            None,
            config=_unquantized(config, model_class),
            state_dict=state,
            dtype=dtype,
            quantization_config=_Preparation(lambda model: fills.extend(place_layers(model, state, inputs))),
            use_kernels=False,  # one from the Hub would read the experts' parameters
            output_loading_info=True,
            **options,
        )
        while fills:
            fills.pop()()
    model.hf_quantizer.remove_quantization_config(model)
    return model, report


def load_expanded(
    model_class: type[PreTrainedModel],
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    *,
    dtype: torch.dtype,
    **options: Any,
) -> PreTrainedModel:
    """The dequantized model, as plain transformers."""
    with open_checkpoint(checkpoint, config, dtype) as state:
        config = _unquantized(config, model_class)
        return model_class.from_pretrained(None, config=config, state_dict=state, dtype=dtype, **options)


def _unquantized(config: PreTrainedConfig, model_class: type[PreTrainedModel]) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True) if "text_config" in config.sub_configs else config
    for part in (config, text):
        vars(part).pop("quantization_config", None)
    return text if model_class.config_class is type(text) else config

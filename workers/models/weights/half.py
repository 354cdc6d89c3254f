"""Keeps a float32 model's large weights in the 16 bits that they were stored in, until the kernels prepack them.

Its forward still computes what a float32 copy would, so it is the oracle as any other model is.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from workers.models.matching.swap import HALF_PREFIX
from workers.models.modules import HalfLinear, stand_in
from workers.models.weights.quantized import Fill, find_keys, is_called, is_experts, tied_weights

HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}  # by safetensors' names


def place_half_layers(model: PreTrainedModel, state: dict[str, Any]) -> list[Fill]:
    """transformers loads each parameter in the dtype that the empty model has for it."""
    tied, fills = tied_weights(model), list[Fill]()
    for target, stored in find_keys(model, state).items():
        path, _, name = target.rpartition(".")
        module: Any = model.get_submodule(path)
        dtypes = {HALF_DTYPES.get(state[key].get_dtype()) for keys in stored.parts for key in keys}
        is_weight = name == "weight" and is_called(module, path)
        if len(dtypes) > 1 or None in dtypes or target in tied or not (is_weight or is_experts(module, name)):
            continue
        setattr(module, name, nn.Parameter(getattr(module, name).to(dtypes.pop())))
        fills.append(partial(_hold_linear, model, path) if is_weight else partial(_hold_experts, module, name))
    return fills


def _hold_linear(model: PreTrainedModel, path: str) -> None:
    original: Any = model.get_submodule(path)
    model.set_submodule(path, HalfLinear(original))


def _hold_experts(module: nn.Module, name: str) -> None:
    values = getattr(module, name).detach()
    delattr(module, name)
    setattr(module, name, stand_in(values.new_empty(0, dtype=torch.float32)))
    module.register_buffer(HALF_PREFIX + name, values)
    module.forward = partial(_run_experts, module)


def _run_experts(module: nn.Module, *arguments: Any, **options: Any) -> Any:
    """The module's own forward, on a float32 copy of this one layer."""
    halves = {name: values for name, values in module.named_buffers(recurse=False) if name.startswith(HALF_PREFIX)}
    stand_ins = {name.removeprefix(HALF_PREFIX): getattr(module, name.removeprefix(HALF_PREFIX)) for name in halves}
    try:
        for name in stand_ins:
            setattr(module, name, halves[HALF_PREFIX + name].float())
        return type(module).forward(module, *arguments, **options)
    finally:
        for name, empty in stand_ins.items():
            setattr(module, name, empty)

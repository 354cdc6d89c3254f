"""Replaces the parts of a transformers model that the kernels compute faster.

On a GPU, transformers' grouped matmul for experts waits for the device in each layer, except in bfloat16 on the newest
large GPUs; and where it would, a graph gets code that copies an expert's weights for each token. Ours never waits, and
reads the weights where they are. On a CPU, ours prepacks them for the C matmuls.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from workers.kernels.compare import op_tolerance, relative_error, sample_routing
from workers.kernels.experts import Experts, swiglu, torch_experts
from workers.kernels.interface import Kernels, PostNormOp, ResidualNorm
from workers.kernels.linear import FloatWeights, Linear
from workers.kernels.quantized import QuantizedMatrix
from workers.memory import release_cached_memory
from workers.models.matching import llama4
from workers.models.matching.parts import (
    Inputs,
    is_spelled_out_gelu,
    match_gated_mlp,
    match_linear,
    match_plain_mlp,
    match_post_norm,
    match_rms_norm,
    or_none,
    require,
)
from workers.models.modules import READ_NOT_CALLED, QuantizedWeight, linear_weights

QUANTIZED_PREFIX = "quantized_"  # of the child that holds a parameter of a quantized checkpoint
HALF_PREFIX = "half_"  # of the buffer that holds a float32 model's parameter in the 16 bits that it was stored in


class KernelModule(nn.Module):
    """Applies a function of [tokens, features] to the last axis."""

    def __init__(self, function: Linear, like: torch.Tensor) -> None:
        super().__init__()
        self._function = function
        self.weight = like.new_empty(0)  # modeling code asks it for a dtype

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # The move stands in for any hook of accelerate's on the original.
        out = self._function(inputs.reshape(-1, inputs.shape[-1]).to(self.weight.device).contiguous())
        return out.reshape(*inputs.shape[:-1], out.shape[1])


class PostNormModule(nn.Module):
    def __init__(self, function: PostNormOp) -> None:
        super().__init__()
        self._function = function

    def forward(self, hidden_states: torch.Tensor, input_tensor: torch.Tensor) -> torch.Tensor:
        """The arguments have the names that transformers gives them."""
        inputs, residual = (tensor.flatten(0, -2).contiguous() for tensor in (hidden_states, input_tensor))
        return self._function(inputs, residual).view(input_tensor.shape)


def swap_modules(parent: nn.Module, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> None:
    if not kernels.replaces_modules:
        return
    # By name, so that each original is released before the next is prepacked.
    for name in [name for name, _ in parent.named_children() if name not in READ_NOT_CALLED]:
        if replacement := _replacement(parent.get_submodule(name), kernels, dtype, device):
            setattr(parent, name, replacement)
        else:
            swap_modules(parent.get_submodule(name), kernels, dtype, device)


def _replacement(module: Any, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> nn.Module | None:
    if weights := linear_weights(module):
        is_cublas = isinstance(weights, FloatWeights) and weights.values.is_cuda  # already the fastest matmul there
        return None if is_cublas else KernelModule(kernels.linear(weights), module.weight)
    if mlp := or_none(match_gated_mlp)(module):
        release_cached_memory()  # gate and up are joined
        return KernelModule(kernels.gated_mlp(mlp), module.down_proj.weight)
    if norm := or_none(match_rms_norm)(module):
        return KernelModule(partial(kernels.norm(ResidualNorm(norm)), None), module.weight)
    if fused := _plain_mlp(module, kernels) or _post_norm(module, kernels):
        return fused
    return nn.GELU(approximate="tanh") if is_spelled_out_gelu(module, dtype, device) else None


def _plain_mlp(module: nn.Module, kernels: Kernels) -> nn.Module | None:
    if not (matched := or_none(match_plain_mlp)(module)):
        return None
    first, activation, second = matched
    if not (up := kernels.activated_linear(match_linear(first), activation)):
        return None
    if second is None:
        return KernelModule(up, first.weight)
    down = kernels.linear(match_linear(second))
    return KernelModule(lambda inputs: down(up(inputs)), first.weight)


def _post_norm(module: nn.Module, kernels: Kernels) -> nn.Module | None:
    matched = or_none(match_post_norm)(module)
    function = matched and kernels.linear_post_norm(*matched)
    return PostNormModule(function) if function else None


def swap_experts(model: PreTrainedModel, kernels: Kernels) -> None:
    config = model.config.get_text_config()
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or Experts.top_k
    llama4.describe_experts(model)
    mixtures = {module.experts: module for module in model.modules() if llama4.is_mixture(module)}
    is_reproduced: dict[type, bool | None] = {}
    for module in list(model.modules()):
        if not (experts := _match(module, 1 if module in mixtures else top_k)):
            continue
        op = kernels.experts(experts)
        if mixture := mixtures.get(module):  # even the reference beats running every expert
            mixture.forward = partial(llama4.run_mixture, mixture, op or partial(torch_experts, experts))
        elif op:
            if type(module) not in is_reproduced:
                is_reproduced[type(module)] = _is_reproduced(module, experts)
            if not is_reproduced[type(module)]:
                continue
            module.forward = op
        if op and kernels.prepacks_weights:
            _release_weights(module)


def read_experts(module: Any) -> Experts:
    """Reads the attributes that transformers' `use_experts_implementation` gives a module."""
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = _matrices(module, up_name), _matrices(module, "down_proj")
    activation = module._apply_gate if module.has_gate else module.act_fn
    if not module.has_bias:
        return Experts(up, down, activation=activation)
    return Experts(up, down, getattr(module, f"{up_name}_bias").detach(), module.down_proj_bias.detach(), activation)


def _matrices(module: Any, name: str) -> torch.Tensor | QuantizedMatrix:
    quantized: QuantizedWeight | None = getattr(module, QUANTIZED_PREFIX + name, None)
    if quantized:
        return quantized.matrix
    half = getattr(module, HALF_PREFIX + name, None)
    weight: torch.Tensor = getattr(module, name).detach() if half is None else half.float()
    return weight.mT if module.is_transposed else weight


def _release_weights(module: torch.nn.Module) -> None:
    quantized = [child for name, child in module.named_children() if name.startswith(QUANTIZED_PREFIX)]
    for holder in (module, *quantized):
        holder.to_empty(device="meta", recurse=False)


@or_none
def _match(module: Any, top_k: int) -> Experts:
    require(not module.has_post_expert_norm)
    experts = replace(read_experts(module), top_k=top_k)
    is_swiglu = module.has_gate and _is_swiglu(module._apply_gate, experts.up)
    return replace(experts, activation=None) if is_swiglu else experts


@or_none
def _is_reproduced(module: nn.Module, experts: Experts) -> bool:
    inputs = sample_routing(experts)
    return relative_error(torch_experts(experts, *inputs), module(*inputs)) <= op_tolerance(experts.up.dtype)


def _is_swiglu(activation: Callable[[torch.Tensor], torch.Tensor], up: torch.Tensor | QuantizedMatrix) -> bool:
    inputs = Inputs(torch.float32, up.device)(up.shape[1])[0]  # of sizes that would show a clamp
    return torch.allclose(activation(inputs).float(), swiglu(inputs), rtol=1e-4, atol=1e-12)

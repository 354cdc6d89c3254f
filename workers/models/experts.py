"""Runs transformers' fused experts on our kernels.

On a GPU, transformers' grouped product waits for the device in each layer, except in bfloat16 on the newest large
cards; and where it would, a graph gets code that copies an expert's weights for each token. Ours never waits, and
reads the weights where they are. On a CPU, ours packs them for the C products.

A kind of module is taken over only if it is reproduced on test inputs, so no class name has to be trusted.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from workers.kernels.checked import compare, tolerance
from workers.kernels.cpu.experts import CpuExperts
from workers.kernels.experts import Experts, swiglu
from workers.kernels.packed import PackedMatrix
from workers.kernels.state_checks import EXPERT_KERNELS, sample_routing
from workers.models.matching.behaviour import Inputs, or_none, require
from workers.models.memory import is_out_of_memory
from workers.models.quantized.modules import PackedWeight

PACKED_PREFIX = "packed_"  # of the child that holds a parameter of a quantized checkpoint


def swap_experts(model: PreTrainedModel, backend: str, warn: Callable[[str], None]) -> None:
    """`backend` is the name of the model's kernels."""
    if backend not in EXPERT_KERNELS:
        return
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 2  # Triton compiles for it
    checked: set[object] = set()
    for module in list(model.modules()):
        if not (experts := _match(module)):
            continue
        kind = type(module), experts.up.device, experts.up.shape, type(experts.up), type(experts.down)
        try:
            kernel = EXPERT_KERNELS[backend](experts)
            if kind not in checked:
                inputs = sample_routing(experts, top_k)
                compare(kernel(*inputs), module(*inputs), tolerance(experts.up.dtype))
        except Exception as error:  # a compiler can fail in any way
            if is_out_of_memory(error):
                raise
            warn(f"experts run on transformers' code, because a faster way failed: {error}")
            return
        checked.add(kind)
        module.forward = kernel
        if isinstance(kernel, CpuExperts):
            _release_weights(module)


def read_experts(module: Any) -> Experts:
    """Reads the attributes that transformers' `use_experts_implementation` gives a module."""
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = _matrices(module, up_name), _matrices(module, "down_proj")
    activation = module._apply_gate if module.has_gate else module.act_fn
    if not module.has_bias:
        return Experts(up, down, activation=activation)
    return Experts(up, down, getattr(module, f"{up_name}_bias").detach(), module.down_proj_bias.detach(), activation)


def _matrices(module: Any, name: str) -> torch.Tensor | PackedMatrix:
    packed: PackedWeight | None = getattr(module, PACKED_PREFIX + name, None)
    if packed:
        return packed.matrix
    weight: torch.Tensor = getattr(module, name).detach()
    return weight.mT if module.is_transposed else weight


def _release_weights(module: torch.nn.Module) -> None:
    packed = [child for name, child in module.named_children() if name.startswith(PACKED_PREFIX)]
    for holder in (module, *packed):
        holder.to_empty(device="meta", recurse=False)


@or_none
def _match(module: Any) -> Experts:
    require(not module.has_post_expert_norm)
    experts = read_experts(module)
    is_swiglu = module.has_gate and _is_swiglu(module._apply_gate, experts.up)
    return replace(experts, activation=None) if is_swiglu else experts


def _is_swiglu(activation: Callable[[torch.Tensor], torch.Tensor], up: torch.Tensor | PackedMatrix) -> bool:
    inputs = Inputs(torch.float32, up.device)(up.shape[1])[0]  # of sizes that would show a clamp
    return torch.allclose(activation(inputs).float(), swiglu(inputs), rtol=1e-4, atol=1e-12)

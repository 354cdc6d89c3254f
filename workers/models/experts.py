"""Runs transformers' fused experts on a kernel that never waits for the device, so that graphs can record them.

transformers' own grouped product waits for the device in each layer, except in bfloat16 on the newest large cards; and
where it would, a graph gets code that copies an expert's weights for each token. A module is taken over only if it is
reproduced on test inputs, so no class name has to be trusted. Its weights are not copied.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from workers.kernels.checked import compare, tolerance
from workers.kernels.experts import Experts, swiglu
from workers.kernels.state_checks import EXPERT_KERNELS, sample_routing
from workers.models.matching.behaviour import Inputs, or_none, require
from workers.models.memory import is_out_of_memory


def swap_experts(model: PreTrainedModel, backend: str, warn: Callable[[str], None]) -> None:
    """`backend` is the name of the model's kernels."""
    if backend not in EXPERT_KERNELS:
        return
    matches = {module: experts for module in model.modules() if (experts := _match(module))}
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 2  # the kernel is compiled for it
    try:
        kernel = EXPERT_KERNELS[backend]()
        for module, experts in matches.items():
            inputs = sample_routing(experts, top_k)
            compare(kernel(experts, *inputs), module(*inputs), tolerance(experts.up.dtype))
    except Exception as error:  # a compiler can fail in any way
        if is_out_of_memory(error):
            raise
        warn(f"experts run on transformers' code, because a faster way failed: {error}")
        return
    for module, experts in matches.items():
        module.forward = partial(kernel, experts)


@or_none
def _match(module: Any) -> Experts:
    """Reads the attributes that transformers' `use_experts_implementation` gives a module."""
    require(not module.has_post_expert_norm)
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, up_name).detach(), module.down_proj.detach()
    if module.is_transposed:
        up, down = up.mT, down.mT
    activation = module._apply_gate if module.has_gate else module.act_fn
    if module.has_gate and _is_swiglu(activation, up):
        activation = None
    if not module.has_bias:
        return Experts(up, down, activation=activation)
    return Experts(up, down, getattr(module, f"{up_name}_bias").detach(), module.down_proj_bias.detach(), activation)


def _is_swiglu(activation: Callable[[torch.Tensor], torch.Tensor], up: torch.Tensor) -> bool:
    inputs = Inputs(torch.float32, up.device)(up.shape[1])[0]  # of sizes that would show a clamp
    return torch.allclose(activation(inputs).float(), swiglu(inputs), rtol=1e-4, atol=1e-12)

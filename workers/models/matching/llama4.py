"""The two parts of Llama 4 that do not suit a flat batch as transformers writes them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from workers.kernels.experts import MixExperts

QueryScales = Callable[[torch.Tensor], torch.Tensor]  # positions [tokens] -> float32 [tokens, 1]


def take_query_scales(module: Any) -> QueryScales | None:
    """A layer without rotary scales its queries by position, and would count positions from the batch's start."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return None
    module.attn_temperature_tuning = False
    return partial(_query_scales, module.floor_scale, module.attn_scale)


def _query_scales(interval: float, strength: float, positions: torch.Tensor) -> torch.Tensor:
    return 1 + strength * ((positions[:, None].float() + 1) / interval).floor().log1p()


def describe_experts(model: nn.Module) -> None:
    """Gives its experts the attributes that transformers gives other families', by which their weights are read."""
    layout = {"has_gate": True, "has_bias": False, "is_transposed": True, "has_post_expert_norm": False}
    for mixture in filter(is_mixture, model.modules()):
        experts = mixture.get_submodule("experts")
        vars(experts).update(layout, _apply_gate=partial(_gate, experts.get_submodule("act_fn")))


def is_mixture(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextMoe"


def _gate(activation: nn.Module, gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    gated: torch.Tensor = activation(gate) * up
    return gated


def run_every_expert(experts: MixExperts, num_experts: int, inputs: torch.Tensor) -> torch.Tensor:
    """As its own module of experts: `inputs` has equally many rows for each expert in turn."""
    chosen = torch.arange(len(inputs), device=inputs.device)[:, None] // (len(inputs) // num_experts)
    return experts(inputs, chosen, inputs.new_ones(len(inputs), 1))


def run_mixture(mixture: Any, experts: MixExperts, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A token's weight for an expert scales that expert's input. transformers runs every expert on every token."""
    hidden = hidden.flatten(0, -2)
    scores, logits = mixture.router(hidden)
    chosen = logits.topk(mixture.top_k).indices
    inputs = (hidden[:, None] * scores.gather(1, chosen)[:, :, None]).flatten(0, 1)  # [tokens * top_k, width]
    outputs = experts(inputs, chosen.view(-1, 1), inputs.new_ones(len(inputs), 1))
    return mixture.shared_expert(hidden) + outputs.unflatten(0, chosen.shape).sum(1), logits

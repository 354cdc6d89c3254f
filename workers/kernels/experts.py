"""The experts of one mixture, each a small MLP: the interface, and the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass(frozen=True, eq=False)
class Experts:
    """The weights may have any strides."""

    up: torch.Tensor  # [experts, out, width]; if it is gated, `out` is twice the inner width
    down: torch.Tensor  # [experts, width, inner]
    up_bias: torch.Tensor | None = None  # [experts, out]
    down_bias: torch.Tensor | None = None  # [experts, width]
    activation: Callable[[torch.Tensor], torch.Tensor] | None = None  # None for `swiglu`, which a kernel may fuse


# (experts, inputs [tokens, width], the experts chosen and their weights, both [tokens, top_k]) -> [tokens, width]
MixExperts = Callable[[Experts, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def swiglu(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def torch_experts(experts: Experts, inputs: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The reference. It loops in Python and waits for the device, so no job runs on it."""
    outputs = inputs.new_zeros(*chosen.shape, inputs.shape[1])
    activation = experts.activation or swiglu
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        inner = activation(_project(inputs[tokens], experts.up, experts.up_bias, expert))
        outputs[tokens, ranks] = _project(inner, experts.down, experts.down_bias, expert)
    return (outputs.float() * weights[:, :, None]).sum(1).to(inputs.dtype)


def _project(inputs: torch.Tensor, weights: torch.Tensor, biases: torch.Tensor | None, expert: int) -> torch.Tensor:
    return functional.linear(inputs, weights[expert], None if biases is None else biases[expert])

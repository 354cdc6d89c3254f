"""The experts of one mixture, each a small MLP: the interface, and the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from workers.kernels.linear import CheckpointWeights, FloatWeights, LinearWeights, torch_linear
from workers.kernels.quantized import QuantizedMatrix


@dataclass(frozen=True, eq=False)
class Experts:
    """Weights that are not quantized may have any strides."""

    up: torch.Tensor | QuantizedMatrix  # [experts, out, width]; if it is gated, `out` is twice the inner width
    down: torch.Tensor | QuantizedMatrix  # [experts, width, inner]
    up_bias: torch.Tensor | None = None  # [experts, out]
    down_bias: torch.Tensor | None = None  # [experts, width]
    activation: Callable[[torch.Tensor], torch.Tensor] | None = None  # None for `swiglu`, which a kernel may fuse
    top_k: int = 2  # experts for each token, as far as the config says: a check runs the kernel that is compiled for it


# (inputs [tokens, width], the experts chosen and their weights, both [tokens, top_k]) -> [tokens, width]
MixExperts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def swiglu(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def torch_experts(experts: Experts, inputs: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The reference. It loops in Python, and waits for the device."""
    outputs = inputs.new_zeros(*chosen.shape, inputs.shape[1])
    activation = experts.activation or swiglu
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        up = torch_linear(expert_layer(experts.up, experts.up_bias, expert))
        down = torch_linear(expert_layer(experts.down, experts.down_bias, expert))
        outputs[tokens, ranks] = down(activation(up(inputs[tokens])))
    return (outputs.float() * weights[:, :, None]).sum(1).to(inputs.dtype)


def expert_layer(matrices: torch.Tensor | QuantizedMatrix, biases: torch.Tensor | None, expert: int) -> LinearWeights:
    matrix, bias = matrices[expert], None if biases is None else biases[expert]
    return (
        CheckpointWeights(matrix, bias=bias) if isinstance(matrix, QuantizedMatrix) else FloatWeights(matrix, bias=bias)
    )

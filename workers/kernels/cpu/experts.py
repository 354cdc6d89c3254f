"""A mixture's experts as two grouped matmuls: tokens are sorted by expert, so each one's weights are read once."""

import ctypes
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from workers.kernels.cpu.linear import GroupedLinear, PanelLinear
from workers.kernels.experts import Experts, expert_layer
from workers.kernels.linear import LinearWeights


class CpuExperts:
    """Has its own copy of the weights."""

    def __init__(self, library: ctypes.CDLL, experts: Experts, *, is_int16: bool) -> None:
        prepack = partial(PanelLinear, library, is_int16=is_int16)
        self._num_experts, self._activation = len(experts.up), experts.activation
        ups = (expert_layer(experts.up, experts.up_bias, expert) for expert in range(self._num_experts))
        downs = (expert_layer(experts.down, experts.down_bias, expert) for expert in range(self._num_experts))
        if experts.activation:
            self._up = GroupedLinear(library, [prepack([up]) for up in ups])
        else:
            self._up = GroupedLinear(library, [prepack(_gate_and_up(up), "silu") for up in ups])
        self._down = GroupedLinear(library, [prepack([down]) for down in downs])

    def __call__(self, inputs: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        pairs = chosen.numpy().ravel()  # of a token and an expert
        order = pairs.argsort(kind="stable")
        counts = np.bincount(pairs, minlength=self._num_experts)
        if len(counts) > self._num_experts:
            raise ValueError(f"a token chose expert {len(counts) - 1} of {self._num_experts}")
        inner = self._up(inputs.contiguous(), counts, order // chosen.shape[1])
        if self._activation:
            inner = self._activation(inner).contiguous()
        places = torch.from_numpy(order.argsort()).view(chosen.shape)
        return functional.embedding_bag(places, self._down(inner, counts), mode="sum", per_sample_weights=weights)


def _gate_and_up(joined: LinearWeights) -> list[LinearWeights]:
    half = joined.out_features // 2
    return [joined.outputs(0, half), joined.outputs(half, 2 * half)]

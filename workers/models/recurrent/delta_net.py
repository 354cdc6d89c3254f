"""Runs the gated delta nets of Qwen3.5 and Qwen3-Next on kernels that take a flat batch.

A mixer is taken over only if it is reproduced on a test input, so no class name has to be trusted. Its projections
and its norm stay modules, and are looked up at each call, so faster ones may be swapped in at any time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from cachelib.batch import NO_PAGE, StatePages
from cachelib.layout import STATE_UNIT_FLOATS
from cachelib.storage import StatePool
from workers.kernels.compare import Noise, op_tolerance, relative_error
from workers.kernels.delta_net import MAX_HEAD_DIM, DeltaNet, DeltaRule, StateTables, torch_delta_rule, upload_tables
from workers.kernels.interface import Kernels
from workers.models.matching.parts import or_none, require
from workers.models.recurrent.mixers import TracedMixer

TEST_TOKENS = 9  # enough to fill the convolution, and for the state to matter
MIN_TOLERANCE = 2e-3  # transformers' module uses the chunked form, whose rounding differs


class DeltaMixer:
    def __init__(self, module: Any, layer: DeltaNet, rule: DeltaRule, first_unit: int) -> None:
        self._module, self._layer, self._rule, self._first_unit = module, layer, rule, first_unit
        self.end_unit = first_unit + layer.state_units

    def mix(self, hidden_states: torch.Tensor, pool: StatePool, tables: StateTables) -> torch.Tensor:
        """[tokens, width] -> [tokens, width]"""
        qkv, gate, a, b = _project(self._module, hidden_states)
        heads = self._rule(self._layer, pool, self._first_unit, tables, qkv, a, b)
        normed = self._module.norm(heads.flatten(0, 1), gate.reshape(-1, self._layer.value_dim))
        out: torch.Tensor = self._module.out_proj(normed.view(len(hidden_states), -1))
        return out


def load_delta_nets(mixers: list[TracedMixer], kernels: Kernels) -> dict[TracedMixer, tuple[DeltaNet, DeltaRule]]:
    """The mixers that this backend has a kernel for."""
    return {
        mixer: (layer, rule)
        for mixer in mixers
        if (layer := match_delta_net(mixer)) and (rule := kernels.delta_rule(layer, mixer.sample_input.dtype))
    }


@or_none
def match_delta_net(traced: TracedMixer) -> DeltaNet:
    module: Any = traced.module
    layer = DeltaNet(
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        taps=module.conv1d.weight.detach()[:, 0].T.float().contiguous(),
        decay_rate=module.A_log.detach().float().exp(),
        decay_bias=module.dt_bias.detach().float(),
    )
    require(max(layer.key_dim, layer.value_dim) <= MAX_HEAD_DIM and _is_reproduced(traced, layer))
    return layer


def _project(module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """qkv, the output's gate, a and b, each with a row for a token."""
    if hasattr(module, "in_proj_qkv"):
        return module.in_proj_qkv(hidden), module.in_proj_z(hidden), module.in_proj_a(hidden), module.in_proj_b(hidden)
    # Qwen3-Next's two projections are ordered by key head.
    projections = module.in_proj_qkvz(hidden)[None], module.in_proj_ba(hidden)[None]
    query, key, value, gate, b, a = (part[0] for part in module.fix_query_key_value_ordering(*projections))
    return torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], dim=1), gate, a, b


def _is_reproduced(traced: TracedMixer, layer: DeltaNet) -> bool:
    """Compares what enters the norm, which would magnify a small head's rounding. The rest must be the same calls."""
    module: Any = traced.module
    device, dtype = traced.sample_input.device, traced.sample_input.dtype
    inputs = Noise(device)(TEST_TOKENS, traced.sample_input.shape[-1], dtype=dtype)
    pool = StatePool(torch.empty(layer.state_units, STATE_UNIT_FLOATS, device=device), layer.state_units)
    from_the_start = StatePages(before=np.array([[NO_PAGE]]), num_after=np.array([1]), after=np.array([[0]]))
    tables = upload_tables(np.array([TEST_TOKENS]), from_the_start, device)

    with _watch(module.norm) as norms, _watch(module.out_proj) as projections:
        DeltaMixer(module, layer, torch_delta_rule, 0).mix(inputs, pool, tables)
        their_output = module(inputs[None])
    (heads, gate, _), (their_heads, their_gate, normed) = norms
    projected, output = projections[-1]
    links = (gate, their_gate), (normed, projected), (output, their_output)
    if not all(torch.equal(first.flatten(), second.flatten()) for first, second in links):
        return False
    allowed = max(op_tolerance(dtype), MIN_TOLERANCE)
    return relative_error(heads.view(TEST_TOKENS, -1), their_heads.reshape(TEST_TOKENS, -1)) <= allowed


@contextmanager
def _watch(module: nn.Module) -> Iterator[list[tuple[torch.Tensor, ...]]]:
    """Each call's arguments, and then its result."""
    calls: list[tuple[torch.Tensor, ...]] = []
    with module.register_forward_hook(lambda _, arguments, result: calls.append((*arguments, result))):
        yield calls

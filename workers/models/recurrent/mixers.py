"""Finds a model's recurrent mixers (gated delta nets, Mamba, short convolutions), and serves any from the paged cache.

transformers' mixers cannot take a flat batch, since state would leak between sequences, nor padding, which would enter
the state. So one is called once for each group of runs of equal length, with a small stand-in for transformers' cache
that holds those runs' states.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel

from cachelib.arrays import offsets_of
from cachelib.batch import Batch
from cachelib.layout import STATE_UNIT_FLOATS, units_for
from cachelib.storage import StatePool
from cachelib.transfer import upload
from workers.checkpoints.config import has_recurrent_layers
from workers.device import device_number
from workers.kernels.delta_net import StateTables

StateName = tuple[str, int]  # "conv" or "recurrent", and transformers' `state_idx`


@dataclass(frozen=True, eq=False)
class TracedMixer:
    module: torch.nn.Module
    sample_input: torch.Tensor  # [1, tokens, width]
    device: int
    shapes: dict[StateName, torch.Size] = field(default_factory=dict)  # of transformers' states, for one sequence


def trace_mixers(model: PreTrainedModel) -> list[TracedMixer]:
    """A mixer is whichever module is running when transformers' own cache is given a state."""
    if not has_recurrent_layers(model.config):
        return []
    running: list[tuple[torch.nn.Module, Any]] = []
    mixers: dict[torch.nn.Module, TracedMixer] = {}
    cache: Any = DynamicCache(config=model.config)

    def watch(kind: str, update: Callable[..., Any], new: Any, layer_idx: int, state_idx: int = 0, **rest: Any) -> Any:
        result = update(new, layer_idx, state_idx, **rest)
        module, hidden_states = running[-1]
        stored = getattr(cache.layers[layer_idx], f"{kind}_states")[state_idx]
        if module not in mixers:
            mixers[module] = TracedMixer(module, hidden_states, device_number(hidden_states))
        mixers[module].shapes[kind, state_idx] = stored.shape[1:]
        return result

    def enter(module: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        running.append((module, arguments[0] if arguments else options.get("hidden_states")))

    def leave(*_: object) -> None:
        running.pop()

    cache.update_conv_state = partial(watch, "conv", cache.update_conv_state)
    cache.update_recurrent_state = partial(watch, "recurrent", cache.update_recurrent_state)
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        model(input_ids=torch.arange(4, 7, device=model.device)[None], cache=cache, use_cache=True)
    return list(mixers.values())


@dataclass(frozen=True)
class RunGroup:
    tokens: torch.Tensor  # [runs, length], indices into the flat batch
    before: torch.Tensor | None  # [runs, units]; None for sequences at their start
    after: torch.Tensor  # [runs, states, units]


def group_runs(batch: Batch, pool: StatePool) -> list[RunGroup]:
    assert batch.states
    states, device = batch.states, pool.units.device
    first_after = offsets_of(states.num_after)
    kinds = np.stack([batch.counts, states.num_after, batch.starts == 0], axis=1)
    groups = []
    for length, num_after, is_first in np.unique(kinds, axis=0).tolist():
        members = np.flatnonzero((kinds == (length, num_after, is_first)).all(1))
        tokens = upload(batch.offsets[members, None] + np.arange(length), device)
        before = None if is_first else pool.locate(upload(states.before[members], device))
        after = pool.locate(upload(states.after[first_after[members, None] + np.arange(num_after)], device))
        groups.append(RunGroup(tokens, before, after))
    return groups


def is_plain_decoding(batch: Batch) -> bool:
    return bool((batch.counts == 1).all() and (batch.starts > 0).all())


def decoding_group(tables: StateTables, pool: StatePool) -> RunGroup:
    """The one group of a step of plain decoding, made on the device. Spare runs are given the spare page."""
    runs = torch.arange(len(tables.runs), device=pool.units.device)[:, None]
    is_spare = runs >= tables.num_runs
    before, after = (pages.masked_fill(is_spare, pool.spare_page) for pages in (tables.before, tables.after))
    return RunGroup(runs, pool.locate(before), pool.locate(after)[:, None])


class GroupedMixer:
    def __init__(self, traced: TracedMixer, first_unit: int) -> None:
        self._forward, self._shapes = traced.module.forward, traced.shapes
        self._needs_token_loop = _ignores_state_in_chunks(traced)
        self._units: dict[StateName, slice] = {}
        self.end_unit = first_unit
        for name, shape in traced.shapes.items():
            self._units[name] = slice(self.end_unit, self.end_unit + units_for(shape.numel()))
            self.end_unit = self._units[name].stop

    def mix(self, hidden_states: torch.Tensor, pool: StatePool, groups: list[RunGroup]) -> torch.Tensor:
        """[tokens, width] -> [tokens, width]"""
        outputs = []
        for group in groups:
            length, num_after = group.tokens.shape[1], group.after.shape[1]
            before = {name: self._read(name, pool, group) for name in self._shapes}
            view = _StateView(before, num_after, length if self._needs_token_loop else num_after - 1)
            outputs.append(self._forward(hidden_states[group.tokens], cache=view).flatten(0, 1))
            for name, units in self._units.items():
                for state_units, state in zip(group.after.unbind(1), view.after[name], strict=True):
                    _write(pool, state_units[:, units], state)
        mixed, tokens = torch.cat(outputs), torch.cat([group.tokens.flatten() for group in groups])
        return mixed.new_zeros(len(hidden_states), mixed.shape[1]).index_copy_(0, tokens, mixed)

    def _read(self, name: StateName, pool: StatePool, group: RunGroup) -> torch.Tensor:
        shape = self._shapes[name]
        if group.before is None:
            return pool.units.new_zeros(len(group.tokens), *shape)
        units = group.before[:, self._units[name]]
        return pool.units.index_select(0, units.flatten()).view(len(units), -1)[:, : shape.numel()].view(-1, *shape)


def _write(pool: StatePool, units: torch.Tensor, state: torch.Tensor) -> None:
    floats = state.flatten(1).float()
    if padding := -floats.shape[1] % STATE_UNIT_FLOATS:
        floats = torch.nn.functional.pad(floats, (0, padding))
    pool.units.index_copy_(0, units.flatten(), floats.reshape(-1, STATE_UNIT_FLOATS))


class _StateView:
    """The methods of transformers' cache that mixers call."""

    def __init__(self, before: dict[StateName, torch.Tensor], num_after: int, num_stepwise: int) -> None:
        self._before, self._num_after, self._num_stepwise = before, num_after, num_stepwise
        self.after: dict[StateName, list[torch.Tensor]] = {}  # after each of the last `num_after` tokens

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # so that mixers hand new states over, and never update in place

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return self._num_stepwise

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        return self._before["conv", state_idx]

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        return self._before["recurrent", state_idx]

    def update_conv_state(self, new: torch.Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> torch.Tensor:
        past = self._before["conv", state_idx]  # [runs, channels, kernel]
        inputs = torch.cat([past.to(new.dtype), new], dim=-1)
        self.after["conv", state_idx] = list(inputs.unfold(-1, past.shape[-1], 1).unbind(-2)[-self._num_after :])
        return inputs

    def update_recurrent_state(self, new: Any, layer_idx: int, state_idx: int = 0, **_: Any) -> torch.Tensor:
        states = [new] if isinstance(new, torch.Tensor) else new[-self._num_after :]
        self.after["recurrent", state_idx] = states
        return states[-1]


def _ignores_state_in_chunks(traced: TracedMixer) -> bool:
    """Mamba-1 starts a run of several tokens from zero, unless asked for the state after each."""
    if all(kind == "conv" for kind, _ in traced.shapes):
        return False

    def output(recurrent_state: float) -> torch.Tensor:
        states = {
            name: torch.full((1, *shape), recurrent_state if name[0] == "recurrent" else 0.0, device=device)
            for name, shape in traced.shapes.items()
        }
        result: torch.Tensor = traced.module(traced.sample_input, cache=_StateView(states, 1, 0))
        return result

    device = traced.sample_input.device
    return torch.equal(output(0.0), output(1.0))

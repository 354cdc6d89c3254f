"""Serves recurrent mixers (gated delta nets, Mamba, short convolutions) from the paged cache.

A mixer cannot take a flat batch, since its state would leak between sequences, nor padding, which
would enter its state. So it is called once for each group of segments of equal length, with a
small stand-in for transformers' cache that reads and writes those segments' pages.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel

from cachelib.arrays import offsets_of, ranges
from cachelib.batch import Batch
from cachelib.layout import STATE_UNIT_BYTES
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.models.support import has_recurrent_layers

UNIT_FLOATS = STATE_UNIT_BYTES // 4
StateName = tuple[str, int]  # "conv" or "recurrent", and transformers' `state_idx`
States = dict[StateName, torch.Tensor]


@dataclass
class _Mixer:
    module: torch.nn.Module
    sample_input: torch.Tensor
    shapes: dict[StateName, torch.Size] = field(default_factory=dict)  # for one sequence
    units: dict[StateName, slice] = field(default_factory=dict)
    needs_token_loop: bool = False


@dataclass(frozen=True)
class _Group:
    tokens: torch.Tensor  # [segments, length], indices into the flat batch
    before: torch.Tensor | None  # [segments, units]; None for sequences at their start
    after: torch.Tensor  # [segments, states, units]


class _StateView:
    """The methods of transformers' cache that mixers call."""

    def __init__(self, before: States, num_kept: int, num_stepwise: int) -> None:
        self._before, self._num_kept, self._num_stepwise = before, num_kept, num_stepwise
        self.after: dict[StateName, list[torch.Tensor]] = {}  # after each of the last `num_kept` tokens

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # so that mixers hand new states over, and never update in place

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return self._num_stepwise

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        return self._before["conv", state_idx]

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        return self._before["recurrent", state_idx]

    def update_conv_state(self, new: torch.Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> torch.Tensor:
        past = self._before["conv", state_idx]  # [segments, channels, kernel]
        inputs = torch.cat([past.to(new.dtype), new], dim=-1)
        self.after["conv", state_idx] = list(inputs.unfold(-1, past.shape[-1], 1).unbind(-2)[-self._num_kept :])
        return inputs

    def update_recurrent_state(self, new: Any, layer_idx: int, state_idx: int = 0, **_: Any) -> torch.Tensor:
        states = self.after["recurrent", state_idx] = [new] if isinstance(new, torch.Tensor) else new[-self._num_kept :]
        return states[-1]


class RecurrentLayers:
    def __init__(self, model: PreTrainedModel) -> None:
        self._mixers = _find_mixers(model) if has_recurrent_layers(model.config) else []
        self.state_units = 0
        for mixer in self._mixers:
            mixer.needs_token_loop = _ignores_state_in_chunks(mixer)
            for name, shape in mixer.shapes.items():
                start, self.state_units = self.state_units, self.state_units + math.ceil(shape.numel() / UNIT_FLOATS)
                mixer.units[name] = slice(start, self.state_units)
        # For the pass in progress.
        self._pool: torch.Tensor
        self._groups: list[_Group] = []

    def wrap(self) -> None:
        for mixer in self._mixers:
            mixer.module.forward = partial(self._mix, mixer, mixer.module.forward)

    def prepare(self, storage: PagedStorage, batch: Batch) -> None:
        if not self._mixers:
            return
        assert batch.states
        states, first_after = batch.states, offsets_of(batch.states.num_after)
        kinds = np.stack([batch.counts, states.num_after, batch.starts == 0], axis=1)
        self._pool, self._groups = storage.state_units, []
        for length, num_kept, is_first in np.unique(kinds, axis=0).tolist():
            members = np.flatnonzero((kinds == (length, num_kept, is_first)).all(1))
            after = storage.locate_states(states.after[ranges(first_after[members], states.num_after[members])])
            self._groups.append(
                _Group(
                    upload(batch.offsets[members, None] + np.arange(length), after.device),
                    None if is_first else storage.locate_states(states.before[members]),
                    after.view(len(members), num_kept, -1),
                )
            )

    def _mix(
        self, mixer: _Mixer, forward: Callable[..., torch.Tensor], hidden_states: torch.Tensor, *_: Any, **flat: Any
    ) -> torch.Tensor:
        """`hidden_states` is [1, tokens, width]. The other arguments describe the flat batch, and are dropped."""
        outputs = []
        for group in self._groups:
            length, num_kept = group.tokens.shape[1], group.after.shape[1]
            before = {name: self._read(mixer, name, group) for name in mixer.shapes}
            view = _StateView(before, num_kept, length if mixer.needs_token_loop else num_kept - 1)
            outputs.append(forward(hidden_states[0, group.tokens], cache=view).flatten(0, 1))
            for name in mixer.shapes:
                for units, state in zip(group.after.unbind(1), view.after[name], strict=True):
                    self._write(units[:, mixer.units[name]], state)
        out = torch.empty_like(mixed := torch.cat(outputs))
        out[torch.cat([group.tokens.flatten() for group in self._groups])] = mixed
        return out[None]

    def _read(self, mixer: _Mixer, name: StateName, group: _Group) -> torch.Tensor:
        shape = mixer.shapes[name]
        if group.before is None:
            return self._pool.new_zeros(len(group.tokens), *shape)
        units = group.before[:, mixer.units[name]]
        return self._pool.index_select(0, units.flatten()).view(len(units), -1)[:, : shape.numel()].view(-1, *shape)

    def _write(self, units: torch.Tensor, state: torch.Tensor) -> None:
        flat = state.flatten(1).float()
        if spare := -flat.shape[1] % UNIT_FLOATS:
            flat = torch.nn.functional.pad(flat, (0, spare))
        self._pool.index_copy_(0, units.flatten(), flat.reshape(-1, UNIT_FLOATS))


def _find_mixers(model: PreTrainedModel) -> list[_Mixer]:
    """A mixer is whichever module is running when transformers' own cache is given a state."""
    running: list[tuple[torch.nn.Module, Any]] = []
    mixers: dict[torch.nn.Module, _Mixer] = {}
    cache: Any = DynamicCache(config=model.config)

    def watch(kind: str, update: Callable[..., Any], new: Any, layer_idx: int, state_idx: int = 0, **rest: Any) -> Any:
        result = update(new, layer_idx, state_idx, **rest)
        module, hidden_states = running[-1]
        stored = getattr(cache.layers[layer_idx], f"{kind}_states")[state_idx]
        mixers.setdefault(module, _Mixer(module, hidden_states)).shapes[kind, state_idx] = stored.shape[1:]
        return result

    def enter(module: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        running.append((module, arguments[0] if arguments else options.get("hidden_states")))

    def leave(*_: object) -> None:
        running.pop()

    cache.update_conv_state = partial(watch, "conv", cache.update_conv_state)
    cache.update_recurrent_state = partial(watch, "recurrent", cache.update_recurrent_state)
    hooks = [module.register_forward_pre_hook(enter, with_kwargs=True) for module in model.modules()]
    hooks += [module.register_forward_hook(leave) for module in model.modules()]
    model(input_ids=torch.arange(4, 7, device=model.device)[None], cache=cache, use_cache=True)
    for hook in hooks:
        hook.remove()
    return list(mixers.values())


def _ignores_state_in_chunks(mixer: _Mixer) -> bool:
    """Mamba-1 starts a run of several tokens from zero, unless asked for the state after each."""
    if all(kind == "conv" for kind, _ in mixer.shapes):
        return False

    def output(fill: float) -> torch.Tensor:
        states = {
            name: torch.full((1, *shape), fill * (name[0] == "recurrent"), device=mixer.sample_input.device)
            for name, shape in mixer.shapes.items()
        }
        result: torch.Tensor = mixer.module(mixer.sample_input, cache=_StateView(states, 1, 0))
        return result

    return torch.equal(output(0.0), output(1.0))

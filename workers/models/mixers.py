"""Finds a model's recurrent mixers (gated delta nets, Mamba, short convolutions) by watching one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from workers.models.memory import device_number
from workers.models.support import has_recurrent_layers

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
    hooks = [module.register_forward_pre_hook(enter, with_kwargs=True) for module in model.modules()]
    hooks += [module.register_forward_hook(leave) for module in model.modules()]
    model(input_ids=torch.arange(4, 7, device=model.device)[None], cache=cache, use_cache=True)
    for hook in hooks:
        hook.remove()
    return list(mixers.values())

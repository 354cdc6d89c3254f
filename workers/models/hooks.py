"""Routes a model's attention calls, or those of any of its modules, to a function of ours.

The function hangs on the model's modules, not in a global or a keyword argument: two models live
in one actor, and some modeling code drops arguments that it does not know.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

WITHOUT_MASKS = "shardgen"  # no mask function has this name, so transformers builds none
WITH_MASK_RULES = "shardgen_masked"

# (module, query, key, value, mask, **options) -> [batch, tokens, heads, value_dim]
Attend = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class MaskRule:
    """Stands in for a mask: the function that would have filled it."""

    is_visible: Callable[..., torch.Tensor]  # (batch, head, query position, key position)


def route_attention(model: PreTrainedModel, attend: Attend, implementation: str = WITHOUT_MASKS) -> None:
    model.set_attn_implementation(implementation)
    bind_attention(model, attend)
    for module in model.modules():
        # Before its layers that share a KV cache, Gemma 4 slices its masks and states. Here it keeps every token.
        if hasattr(module, "_maybe_slice_kv_shared_inputs"):
            vars(module)["_maybe_slice_kv_shared_inputs"] = lambda *inputs, **_: inputs[:4]


def bind_attention(root: torch.nn.Module, attend: Attend) -> None:
    for module in root.modules():
        vars(module)["shardgen_attend"] = attend


def attend_to_nothing(
    module: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: object, **options: Any
) -> torch.Tensor:
    """For a pass that is only watched."""
    batch, heads, tokens, _ = query.shape
    return query.new_zeros(batch, tokens, heads, value.shape[-1])


@contextmanager
def replaced_forwards(forwards: Mapping[torch.nn.Module, Callable[..., Any]]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in forwards}  # accelerate sets one too
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, restored in earlier.items():
            del vars(module)["forward"]
            if restored:
                vars(module)["forward"] = restored


def _dispatch(module: Any, *tensors: Any, **options: Any) -> tuple[torch.Tensor, None]:
    return module.shardgen_attend(module, *tensors, **options), None


AttentionInterface.register(WITHOUT_MASKS, _dispatch)
AttentionInterface.register(WITH_MASK_RULES, _dispatch)
AttentionMaskInterface.register(WITH_MASK_RULES, lambda mask_function, **_: MaskRule(mask_function))

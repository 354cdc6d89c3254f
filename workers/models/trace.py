"""Learns a model's attention layers by watching one forward pass.

Shapes, scales and windows are what the modeling code really hands to attention, so no config
key has to be interpreted, and a window is seen although the traced input is short.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from cachelib.layout import LayerShape
from workers.kernels.interface import AttentionLayer
from workers.models.hook import WITH_MASK_RULES, MaskRule, route_attention

TRACE_TOKENS = 3
# Arguments that need nothing from an attention function; the mask already holds the window.
HARMLESS_ARGUMENTS = {"dropout", "position_ids", "sliding_window", "use_cache", "logits_to_keep", "return_dict"}
FEATURE_NAMES = {"softcap": "soft-capped attention scores", "s_aux": "attention sinks"}


class UnsupportedAttentionError(Exception):
    pass


@dataclass(frozen=True)
class _Call:
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: object
    arguments: dict[str, Any]


def trace_attention(model: PreTrainedModel, context_length: int) -> list[AttentionLayer]:
    """One entry for each call of attention, in order."""
    calls: list[_Call] = []

    def record(
        _: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: object, **options: Any
    ) -> torch.Tensor:
        calls.append(_Call(query, key, value, attention_mask, options))
        batch, heads, tokens, _ = query.shape
        return query.new_zeros(batch, tokens, heads, value.shape[-1])

    route_attention(model, record, WITH_MASK_RULES)
    model(input_ids=torch.zeros(1, TRACE_TOKENS, dtype=torch.long, device=model.device), use_cache=False)
    if not calls:
        raise UnsupportedAttentionError("its attention does not go through transformers' attention interface")
    return [_describe(call, context_length) for call in calls]


def _describe(call: _Call, context_length: int) -> AttentionLayer:
    scale = call.arguments.pop("scaling", None) or call.query.shape[-1] ** -0.5
    call.arguments.pop("is_causal", None)  # the mask says so too
    for name, value in call.arguments.items():
        if name not in HARMLESS_ARGUMENTS and value is not None and value is not False:
            raise UnsupportedAttentionError(f"it uses {FEATURE_NAMES.get(name, f'the attention option {name}')}")
    if not isinstance(call.mask, MaskRule):
        raise UnsupportedAttentionError("it builds its own attention mask")
    if call.key.shape[2] != TRACE_TOKENS:
        raise UnsupportedAttentionError("it attends to more than its own tokens")
    return AttentionLayer(
        shape=LayerShape(call.key.shape[1], call.key.shape[3], call.value.shape[3]),
        heads=call.query.shape[1],
        scale=float(scale),
        window=_window(call.mask, context_length, call.query.device),
    )


def _window(mask: MaskRule, context_length: int, device: torch.device) -> int | None:
    keys = torch.arange(context_length, device=device)
    queries = torch.tensor([0, context_length // 2, context_length - 2, context_length - 1], device=device)[:, None]
    zero = torch.zeros((), dtype=torch.long, device=device)
    visible = mask.is_visible(zero, zero, queries, keys).expand(len(queries), context_length)
    window = int(visible[-1].sum())
    if not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
        raise UnsupportedAttentionError("its attention is neither causal nor a sliding window")
    return window if window < context_length else None

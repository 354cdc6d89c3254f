"""Learns a model's attention layers by watching one forward pass.

Shapes, scales and windows are what the modeling code really hands to attention, so no config
key has to be interpreted, and a window is seen although the traced input is short.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from cachelib.layout import AttentionType, LayerShape
from workers.device import device_number
from workers.kernels.interface import AttentionLayer
from workers.models.hooks import WITH_MASK_RULES, MaskRule, attend_to_nothing, route_attention

TRACE_TOKENS, TRACE_ENCODER_TOKENS = 3, 5  # unequal, which tells cross-attention from self-attention
# Arguments that need nothing from an attention function; the mask already holds window and causality.
HARMLESS_ARGUMENTS = {"dropout", "position_ids", "sliding_window", "is_causal", "use_cache", "return_dict"}


class TracedLayer(NamedTuple):
    layer: AttentionLayer
    pool: int  # which layer of the cache it reads
    stores: bool  # false if it reads the keys and values of an earlier layer
    module: Any
    is_chunked: bool  # its window does not slide: a query sees the earlier keys of its own chunk


@dataclass(frozen=True)
class _Call:
    module: Any
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: object
    arguments: dict[str, Any]


def trace_attention(
    model: PreTrainedModel, context_length: int, encoder_output: torch.Tensor | None = None
) -> list[TracedLayer]:
    """One entry for each call of attention, in order. Raises NotImplementedError for what no kernel does.

    An encoder-decoder needs an `encoder_output` of TRACE_ENCODER_TOKENS positions.
    """
    calls: list[_Call] = []

    def record(
        module: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: object, **rest: Any
    ) -> torch.Tensor:
        calls.append(_Call(module, query, key, value, attention_mask, rest))
        return attend_to_nothing(module, query, key, value)

    route_attention(model, record, WITH_MASK_RULES)
    tokens = torch.zeros(1, TRACE_TOKENS, dtype=torch.long, device=model.device)
    if encoder_output is not None:
        model(decoder_input_ids=tokens, encoder_outputs=(encoder_output,), use_cache=False)
    else:
        model(input_ids=tokens, use_cache=False)

    traced: list[TracedLayer] = []
    pools: dict[tuple[int, int, AttentionType], int] = {}
    bias = None
    reach = cache(partial(_reach, context_length=context_length))  # layers share their masks, and a context can be long
    for call in calls:
        if getattr(call.module, "has_relative_attention_bias", False):  # T5's later layers reuse the first's
            bias = _bias_by_distance(call.module, context_length)
        is_cross = call.key.shape[2] == TRACE_ENCODER_TOKENS
        window, is_chunked = (None, False) if is_cross else reach(_mask_rule(call), call.query.device)
        layer = _describe(call, window, bias)
        # `calls` keeps every tensor alive, so equal addresses mean that a layer was handed another's.
        identity = call.key.data_ptr(), call.value.data_ptr(), layer.shape.attention_type
        stores = identity not in pools
        traced.append(TracedLayer(layer, pools.setdefault(identity, len(pools)), stores, call.module, is_chunked))
    return traced


def _describe(call: _Call, window: int | None, bias: torch.Tensor | None) -> AttentionLayer:
    arguments, is_cross = dict(call.arguments), call.key.shape[2] == TRACE_ENCODER_TOKENS
    scale = arguments.pop("scaling", None) or call.query.shape[-1] ** -0.5
    softcap, sinks = arguments.pop("softcap", None), arguments.pop("s_aux", None)
    if bias is not None:
        arguments.pop("position_bias", None)
    for name, value in arguments.items():
        if name not in HARMLESS_ARGUMENTS and value is not None and value is not False:
            raise NotImplementedError(f"it uses the attention option {name}")
    kind: AttentionType = "cross" if is_cross else "window" if window else "full"
    return AttentionLayer(
        shape=LayerShape(call.key.shape[1], call.key.shape[3], call.value.shape[3], kind, device_number(call.key)),
        heads=call.query.shape[1],
        scale=float(scale),
        window=window,
        softcap=softcap,
        sinks=None if sinks is None else sinks.detach().float().flatten().contiguous(),
        bias=None if is_cross else bias,
    )


def _mask_rule(call: _Call) -> MaskRule:
    if not isinstance(call.mask, MaskRule):
        raise NotImplementedError("it builds its own attention mask")
    if call.key.shape[2] != TRACE_TOKENS:
        raise NotImplementedError("it attends to more than its own tokens")
    return call.mask


def _reach(mask: MaskRule, device: torch.device, context_length: int) -> tuple[int | None, bool]:
    """The most keys that a query sees, if not all; and whether they are a chunk's."""
    keys = torch.arange(context_length, device=device)
    queries = keys[[0, context_length // 2, -2, -1], None]
    visible = mask.is_visible(keys[0], keys[0], queries, keys).expand(len(queries), context_length)
    window = int(mask.is_visible(keys[0], keys[0], keys, keys[0]).sum())  # the queries that see the first key
    if torch.equal(visible, (keys <= queries) & (keys > queries - window)):
        return window if window < context_length else None, False
    if torch.equal(visible, (keys <= queries) & (keys >= queries // window * window)):
        return window, True
    raise NotImplementedError("its attention is neither causal, nor a sliding window, nor chunked")


def _bias_by_distance(module: Any, context_length: int) -> torch.Tensor:
    """The bias that T5 passes is for a flat batch taken as one sequence. This is the last position's."""
    bias: torch.Tensor = module.compute_bias(1, context_length, past_seen_tokens=context_length - 1)
    return bias[0, :, 0].flip(-1).float().contiguous()

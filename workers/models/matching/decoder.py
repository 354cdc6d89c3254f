"""Llama's kind of decoder, with the variations of Qwen, Mistral, Gemma and Phi-3."""

import inspect
import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from workers.checkpoints.config import context_length, has_recurrent_layers
from workers.kernels.interface import AttentionLayer, GatedMlp, RmsNorm, Rotary
from workers.kernels.linear import LinearWeights, can_join
from workers.kernels.reference import rotated_heads
from workers.models.hooks import bind_attention
from workers.models.matching.parts import (
    Call,
    Inputs,
    answering,
    is_close,
    is_equal,
    match_gated_mlp,
    match_linear,
    match_rms_norm,
    or_none,
    require,
)
from workers.models.matching.trace import trace_attention
from workers.models.modules import StatesHead


@dataclass(frozen=True)
class MatchedAttention:
    layer: AttentionLayer
    qkv: list[LinearWeights]  # not yet joined, which would copy them
    rotary: Rotary
    output: LinearWeights


@dataclass(frozen=True)
class MatchedLayer:
    attention_norm: RmsNorm
    attention: MatchedAttention
    attention_output_norm: RmsNorm | None  # Gemma 2 and 3 norm what they add to the residual
    mlp_norm: RmsNorm
    mlp: GatedMlp | nn.Module  # any other kind, such as a mixture of experts, stays a module
    mlp_output_norm: RmsNorm | None


@dataclass(frozen=True)
class MatchedDecoder:
    embedding: nn.Module
    layers: list[MatchedLayer]
    norm: RmsNorm
    head: LinearWeights | None  # None for a model that gives its final states
    logit_cap: float | None  # a logit becomes cap * tanh(logit / cap)


class _RotaryTables:
    """The model's own cosines and sines at every position, made once for each type of layer and device."""

    def __init__(self, module: nn.Module, context: int) -> None:
        self._module, self._context = module, context
        self._takes_layer_type = "layer_type" in inspect.signature(module.forward).parameters
        self._tables: dict[tuple[str | None, torch.device], Rotary] = {}

    def get(self, layer_type: str | None, device: torch.device) -> Rotary:
        options = {"layer_type": layer_type} if self._takes_layer_type else {}
        key = options.get("layer_type"), device
        if key not in self._tables:
            positions = torch.arange(self._context, device=device)[None]
            tables = self._module(positions.float(), positions, **options)  # the first only gives dtype and device
            cos, sin = (table[0].chunk(2, dim=1)[0].to(device).contiguous() for table in tables)
            self._tables[key] = Rotary(cos, sin)
        return self._tables[key]


@or_none
def match_decoder(model: PreTrainedModel) -> MatchedDecoder:
    require(not model.config.is_encoder_decoder and not has_recurrent_layers(model.config))
    decoder, head, config = model.get_decoder(), model.get_output_embeddings(), model.config.get_text_config()
    context, logit_cap = context_length(model.config), getattr(config, "final_logit_softcapping", None)
    norm, head_weights = match_rms_norm(decoder.norm), None if isinstance(head, StatesHead) else match_linear(head)
    tables = _RotaryTables(decoder.rotary_emb, context)

    # The last position too: some families scale their queries only far into the context.
    positions = torch.tensor([[0, 1, context // 2, context - 1]], device=model.device)
    draw, chain = Inputs(model.dtype, model.device), [decoder.embed_tokens, *decoder.layers, decoder.norm, head]
    replies = {module: draw(len(norm.weight)) for module in chain[:-1]}
    replies[head] = draw(len(head.weight))
    traced = trace_attention(model, context)
    with answering(replies) as calls:
        logits = model(input_ids=positions % 2, position_ids=positions, use_cache=False).logits
    require(calls[decoder.embed_tokens].is_just(positions % 2))
    require(all(is_equal(calls[module].input, replies[before]) for before, module in itertools.pairwise(chain)))
    require(is_equal(logits, cap_logits(replies[head], logit_cap)))

    layer_types = getattr(config, "layer_types", None) or [None] * len(traced)
    layers = []
    for module, layer_type, attention in zip(decoder.layers, layer_types, traced, strict=True):
        require(attention.stores and not attention.is_chunked)
        rotary = tables.get(layer_type, module.input_layernorm.weight.device)
        layers.append(_match_layer(module, calls[module], attention.layer, rotary, positions[0]))
    return MatchedDecoder(decoder.embed_tokens, layers, norm, head_weights, logit_cap)


def cap_logits(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    """In place."""
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _match_layer(
    module: Any, call: Call, attention: AttentionLayer, rotary: Rotary, positions: torch.Tensor
) -> MatchedLayer:
    """Each half is a chain from a norm to what is added to the residual."""
    attention_half = [module.input_layernorm, module.self_attn]
    mlp_half = [module.post_attention_layernorm, module.mlp]
    if has_output_norms := hasattr(module, "pre_feedforward_layernorm"):
        attention_half.append(module.post_attention_layernorm)
        mlp_half = [module.pre_feedforward_layernorm, module.mlp, module.post_feedforward_layernorm]

    device = module.input_layernorm.weight.device
    draw = Inputs(call.input.dtype, device)
    outputs = {part: draw(call.input.shape[-1]) for part in attention_half + mlp_half}
    with answering(outputs | {module.self_attn: (outputs[module.self_attn], None)}) as calls:
        found = module(*call.arguments, **call.options)
    residual = call.input.to(device)
    for half in (attention_half, mlp_half):
        expected = residual
        for part in half:
            require(
                is_equal(calls[part].input, expected) if part is module.self_attn else calls[part].is_just(expected)
            )
            expected = outputs[part]
        residual = residual + expected
    require(is_equal(found, residual))

    return MatchedLayer(
        attention_norm=match_rms_norm(attention_half[0]),
        attention=_match_attention(module.self_attn, calls[module.self_attn], attention, rotary, positions.to(device)),
        attention_output_norm=match_rms_norm(attention_half[2]) if has_output_norms else None,
        mlp_norm=match_rms_norm(mlp_half[0]),
        mlp=or_none(match_gated_mlp)(module.mlp) or module.mlp,
        mlp_output_norm=match_rms_norm(mlp_half[2]) if has_output_norms else None,
    )


def _match_attention(
    module: Any, call: Call, layer: AttentionLayer, rotary: Rotary, positions: torch.Tensor
) -> MatchedAttention:
    projections = [module.qkv_proj] if hasattr(module, "qkv_proj") else [module.q_proj, module.k_proj, module.v_proj]
    qkv, output = [match_linear(projection) for projection in projections], match_linear(module.o_proj)
    require(can_join(qkv))
    if hasattr(module, "q_norm"):
        rotary = replace(rotary, query_norm=match_rms_norm(module.q_norm), key_norm=match_rms_norm(module.k_norm))

    draw = Inputs(call.input.dtype, call.input.device)
    handed: list[torch.Tensor] = []  # to attention
    projected = [draw(weights.out_features) for weights in qkv]
    attended, reply = draw(output.in_features), draw(output.out_features)

    def attend(_: object, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
        handed.extend(heads[0] for heads in tensors[:3])
        return attended.view(1, len(positions), layer.heads, -1).clone()

    bind_attention(module, attend)
    with answering({**dict(zip(projections, projected, strict=True)), module.o_proj: reply}) as calls:
        require(is_equal(module(*call.arguments, **call.options)[0], reply))
    require(all(calls[projection].is_just(call.input) for projection in projections))
    require(calls[module.o_proj].is_just(attended))

    def explains(candidate: Rotary) -> bool:
        expected = rotated_heads(layer, torch.cat(projected, dim=-1)[0], candidate, positions)
        return all(is_close(*pair) for pair in zip(handed, expected, strict=True))

    if not explains(rotary):  # some of SmolLM3's layers have no positions
        rotary = replace(rotary, cos=rotary.cos[:, :0], sin=rotary.sin[:, :0])
        require(explains(rotary))
    return MatchedAttention(layer, qkv, rotary, output)

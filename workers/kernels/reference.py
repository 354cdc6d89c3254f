"""Every kernel in plain torch: for any device, and the reference for the other backends.

As in those, the arithmetic between two matmuls is float32, and its result is rounded once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from cachelib.layout import BLOCK_SIZE
from cachelib.storage import LayerPool
from cachelib.transfer import upload
from workers.kernels.delta_net import DeltaNet, DeltaRule
from workers.kernels.experts import Experts, MixExperts
from workers.kernels.interface import (
    Activation,
    AttentionLayer,
    GatedMlp,
    LayerNorm,
    PostNormOp,
    ResidualNorm,
    ResidualOp,
    RmsNorm,
    Rotary,
    StepAttention,
    after_norm,
)
from workers.kernels.linear import Linear, LinearWeights, join, torch_linear
from workers.kernels.plan import FIRST_PARTIAL, AttentionPlan, Tiling

# Bounds on one batch of spans, which keep its scratch memory to some hundreds of megabytes.
MAX_GATHERED_KEYS = 1 << 15
MAX_SCORES_PER_HEAD = 1 << 20

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Span(NamedTuple):
    query_start: int
    query_end: int
    table_start: int
    key_start: int
    key_end: int


@dataclass(frozen=True)
class _SpanBatch:
    """Spans with equally many queries, padded to the longest run of keys."""

    queries: torch.Tensor  # [spans, queries], indices into the flat batch
    pages: torch.Tensor  # [spans, keys]; the padding repeats the last key, since stale slots may hold NaN
    offsets: torch.Tensor
    key_positions: torch.Tensor  # [spans, keys]
    padding: torch.Tensor  # [spans, keys], true past a span's last key


class ReferenceStep:
    def __init__(self, plan: AttentionPlan, device: torch.device) -> None:
        slots = upload(plan.slots, device, torch.long)
        self._pages, self._offsets = slots // BLOCK_SIZE, slots % BLOCK_SIZE
        self._positions = upload(plan.positions, device, torch.long)
        self._last_keys = upload(plan.last_keys, device, torch.long)
        tables = upload(plan.block_tables, device, torch.long)
        self._batches = [
            _pad(batch, tables, device)
            for spans in plan.passes
            for batch in _similar([Span(*span) for span in spans[:, :FIRST_PARTIAL].tolist()])
        ]

    def __call__(
        self,
        layer: AttentionLayer,
        pool: LayerPool,
        query: torch.Tensor,
        new: tuple[torch.Tensor, torch.Tensor] | None,
    ) -> torch.Tensor:
        if new:
            pool.write(self._pages, self._offsets, *new)

        heads, num_tokens, _ = query.shape
        grouped = query.transpose(0, 1).unflatten(1, (layer.shape.num_kv_heads, -1))
        out = query.new_zeros((*grouped.shape[:3], layer.shape.value_dim), dtype=torch.float32)
        log_total = torch.full_like(out[..., :1], -torch.inf)
        for batch in self._batches:
            part, log_part = self._attend(layer, pool, grouped, batch)
            log_before = log_total[batch.queries]
            log_after = torch.logaddexp(log_before, log_part)
            out[batch.queries] = (
                out[batch.queries] * (log_before - log_after).exp() + part * (log_part - log_after).exp()
            )
            log_total[batch.queries] = log_after
        if layer.sinks is not None:
            out *= torch.sigmoid(log_total - layer.sinks.view(log_total.shape[1:]))
        return out.view(num_tokens, heads, -1).to(query.dtype)

    def attend_fused(self, layer: AttentionLayer, pool: LayerPool, qkv: torch.Tensor, rotary: Rotary) -> torch.Tensor:
        query, key, value = rotated_heads(layer, qkv, rotary, self._positions)
        return self(layer, pool, query, (key, value)).flatten(1)

    def _attend(
        self, layer: AttentionLayer, pool: LayerPool, grouped: torch.Tensor, batch: _SpanBatch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the output and the logsumexp of the scores: [spans, queries, num_kv_heads, group, _]."""
        # [spans, keys, num_kv_heads, dim]
        keys, values = (slots.read(batch.pages, batch.offsets) for slots in (pool.keys, pool.values))
        if layer.is_latent:
            keys = torch.cat([keys, values], dim=-1)

        distance = self._positions[batch.queries][:, :, None] - batch.key_positions[:, None, :]
        hidden = self._last_keys[batch.queries][:, :, None] < batch.key_positions[:, None, :]  # [spans, queries, keys]
        hidden |= batch.padding[:, None, :]
        if layer.window is not None:
            hidden |= distance >= layer.window

        # In float32, since 16 bits would round large scores by more than they differ.
        queries = grouped[batch.queries].float() * layer.scale
        scores = torch.einsum("sqhgd,skhd->sqhgk", queries, keys.float())
        if layer.softcap is not None:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        if layer.bias is not None:
            bias = layer.bias[:, distance.clamp(0, layer.bias.shape[1] - 1)]  # [heads, spans, queries, keys]
            scores += bias.permute(1, 2, 0, 3).unflatten(2, (layer.shape.num_kv_heads, -1))
        # Finite, so that a query whose window misses this span gets a weight of zero, not NaN.
        scores.masked_fill_(hidden[:, :, None, None, :], torch.finfo(scores.dtype).min)
        part = torch.einsum("sqhgk,skhd->sqhgd", scores.softmax(-1).to(values.dtype), values)
        return part.float(), scores.logsumexp(-1, keepdim=True)


def _similar(spans: list[Span]) -> Iterator[list[Span]]:
    """Batches of spans that are worth padding to one shape."""

    def shape(span: Span) -> tuple[int, int]:
        return span.query_end - span.query_start, span.key_end - span.key_start

    batch: list[Span] = []
    for span in sorted(spans, key=shape, reverse=True):
        if batch:
            (queries, keys), size = shape(batch[0]), len(batch) + 1
            alike = shape(span)[0] == queries and 4 * shape(span)[1] >= keys
            if not alike or size * keys > min(MAX_GATHERED_KEYS, MAX_SCORES_PER_HEAD // queries):
                yield batch
                batch = []
        batch.append(span)
    yield batch


def _pad(spans: list[Span], tables: torch.Tensor, device: torch.device) -> _SpanBatch:
    longest = spans[0]
    query_start, _, table_start, key_start, key_end = upload(spans, device).split(1, dim=1)
    key_positions = key_start + torch.arange(longest.key_end - longest.key_start, device=device)
    stored = torch.minimum(key_positions, key_end - 1)
    # Blocks that have left a window are masked, but their slots must hold numbers too.
    stored = torch.where(tables[table_start + stored // BLOCK_SIZE] < 0, key_end - 1, stored)
    return _SpanBatch(
        queries=query_start + torch.arange(longest.query_end - longest.query_start, device=device),
        pages=tables[table_start + stored // BLOCK_SIZE],
        offsets=stored % BLOCK_SIZE,
        key_positions=key_positions,
        padding=key_positions >= key_end,
    )


class ReferenceKernels:
    name = "torch"
    tiling = Tiling()
    is_batch_invariant = supports_graphs = prepacks_weights = replaces_modules = has_encoder_attention = False
    has_int16_matmul = has_int16_cache = False

    def check_attention(self, layer: AttentionLayer) -> None:
        """They handle every layer."""

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        return ReferenceStep(plan, device)

    def linear(self, weights: LinearWeights) -> Linear:
        return torch_linear(weights)

    def norm(self, norm: ResidualNorm) -> ResidualOp:
        return partial(_add_and_normalize, norm)

    def norm_linear(self, norm: ResidualNorm, weights: LinearWeights) -> ResidualOp:
        return after_norm(self.norm(norm), self.linear(weights))

    def gated_mlp(self, mlp: GatedMlp) -> Linear:
        gate_and_up, down = self.linear(join([mlp.gate, mlp.up])), self.linear(mlp.down)
        activation = ACTIVATIONS[mlp.activation]

        def gated_mlp(inputs: torch.Tensor) -> torch.Tensor:
            gate, up = gate_and_up(inputs).chunk(2, dim=1)
            return down((activation(gate.float()) * up).to(inputs.dtype))

        return gated_mlp

    def norm_mlp(self, norm: ResidualNorm, mlp: GatedMlp) -> ResidualOp:
        return after_norm(self.norm(norm), self.gated_mlp(mlp))

    def activated_linear(self, weights: LinearWeights, activation: Activation) -> Linear | None:
        return None

    def linear_post_norm(self, weights: LinearWeights, norm: LayerNorm) -> PostNormOp | None:
        return None

    def delta_rule(self, layer: DeltaNet, dtype: torch.dtype) -> DeltaRule | None:
        return None

    def experts(self, experts: Experts) -> MixExperts | None:
        return None


def rms_norm(norm: RmsNorm, inputs: torch.Tensor) -> torch.Tensor:
    """Over the last axis. The result is float32."""
    return functional.rms_norm(inputs.float(), norm.weight.shape, norm.weight, norm.epsilon)


def rotated_heads(
    layer: AttentionLayer, qkv: torch.Tensor, rotary: Rotary, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Queries, keys and values as attention takes them: [heads, tokens, dim]."""
    heads = qkv.unflatten(1, (-1, layer.shape.key_dim)).transpose(0, 1)
    query, key, value = heads.split([layer.heads, layer.shape.num_kv_heads, layer.shape.num_kv_heads])
    cos, sin = (table if rotary.is_by_token else table[positions] for table in (rotary.cos, rotary.sin))
    half = cos.shape[1]

    def rotate(vectors: torch.Tensor, norm: RmsNorm | None) -> torch.Tensor:
        normed = rms_norm(norm, vectors) if norm else vectors
        low, high, rest = normed.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(qkv.dtype)

    return rotate(query, rotary.query_norm), rotate(key, rotary.key_norm), value


def _add_and_normalize(norm: ResidualNorm, update: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
    if update is not None:
        residual += rms_norm(norm.update_norm, update) if norm.update_norm else update
    return rms_norm(norm.norm, residual).to(residual.dtype)

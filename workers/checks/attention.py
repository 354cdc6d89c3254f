"""Checks a backend's attention against the reference kernels, where a short forward pass cannot.

A forward pass thousands of tokens long would take minutes on a CPU, so the long context is random numbers, written
straight to the KV cache. A quantized KV cache is meant to move the logits, and in some models it moves them far.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from cachelib.layout import BLOCK_SIZE, CacheLayout
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from cachelib.transfer import upload
from workers.kernels.compare import QUANTIZED, MismatchError, Noise, compare, op_tolerance
from workers.kernels.interface import AttentionLayer, Kernels, RmsNorm, Rotary
from workers.kernels.plan import plan_attention, slots_of
from workers.kernels.reference import ReferenceKernels
from workers.models.runners.flat import FlatRunner
from workers.models.runners.fused import FusedRunner

PREFIX_TOKENS, BRANCH_TOKENS = 140, (1, 5, 2)  # so that the branches get cascade attention
FIRST_CHUNK = 37
MAX_CONTEXT = 4400  # beyond the widest usual window
COUNTS = [1, 3]  # new tokens of two sequences that share the long context
# Repeated, since drawing numbers would take longer than the check. A prime, so that no two tiles are alike.
NOISE_TOKENS = 509


@dataclass(frozen=True)
class AttentionCase:
    layer: AttentionLayer
    dtype: torch.dtype
    device: torch.device  # the first, where a model has several
    is_fused: bool = True  # which of the two entries is used
    head_norm: RmsNorm | None = None
    is_int16: bool = False  # of the KV cache

    @property
    def tolerance(self) -> float:
        return op_tolerance(torch.int16 if self.is_int16 else self.dtype)

    def cache(self, num_tokens: int, bits: int | None = None) -> CacheManager:
        layout = CacheLayout((self.layer.shape,), self.dtype, self.layer.window or 0, bits=bits, is_int16=self.is_int16)
        storage = PagedStorage(layout, layout.pages_for(num_tokens) + 2 * len(BRANCH_TOKENS), self.device)
        return CacheManager(storage, TokenTable(), prefix_sharing=False)

    def draw(self, noise: Noise, num_tokens: int) -> list[torch.Tensor]:
        """Queries, keys and values: [tokens, heads, dim]."""
        layer, shape = self.layer, self.layer.shape
        sizes = [
            (layer.heads, layer.query_dim),
            *((shape.num_kv_heads, dim) for dim in (shape.key_dim, shape.value_dim)),
        ]
        return [noise(num_tokens, *size, dtype=self.dtype) for size in sizes]


def cases_of(runner: FlatRunner) -> list[AttentionCase]:
    """One for each kind of layer. Cross-attention reads its pages with the same code."""
    layers = {
        # The model's own scale suits its own queries.
        (layer.heads, layer.window, replace(layer.shape, device=0)): replace(layer, scale=layer.query_dim**-0.5)
        for layer in reversed(runner.attention_layers)
        if layer.shape.attention_type != "cross"
    }
    is_fused, layout = isinstance(runner, FusedRunner), runner.layout
    return [
        AttentionCase(layer, layout.dtype, runner.device, is_fused, is_int16=layout.is_int16)
        for layer in layers.values()
    ]


def check_attention(kernels: Kernels, case: AttentionCase, bits: int | None = None) -> None:
    found, expected = (_attend(each, case, bits) for each in (kernels, ReferenceKernels()))
    subject = f"attention's outputs over an int{bits} KV cache" if bits else "attention's outputs"
    compare(found, expected, QUANTIZED.op if bits else case.tolerance, subject)


def check_batch_invariance(kernels: Kernels, case: AttentionCase) -> None:
    if not torch.equal(_attend(kernels, case), _attend(kernels, case, is_alone=True)):
        raise MismatchError("a token's output depends on the other tokens of its step")


def check_long_context(kernels: Kernels, case: AttentionCase, context_length: int = MAX_CONTEXT + max(COUNTS)) -> bool:
    """Returns whether the kernels were batch invariant there too."""
    length = min(MAX_CONTEXT, context_length - max(COUNTS))
    context = _LongContext(case, length)
    found, expected = context.attend(kernels, [0, 1]), context.attend(ReferenceKernels(), [0, 1])
    compare(found, expected, case.tolerance, f"attention's outputs over {length:,} keys")
    return torch.equal(found, torch.cat([context.attend(kernels, [place]) for place in (0, 1)]))


def _attend(kernels: Kernels, case: AttentionCase, bits: int | None = None, *, is_alone: bool = False) -> torch.Tensor:
    """A prefix, and then its branches in one step; or the prefix in two chunks, and each branch alone."""
    layer, num_tokens = case.layer, PREFIX_TOKENS + sum(BRANCH_TOKENS)
    kernels.check_attention(layer)
    cache = case.cache(num_tokens, bits)
    pool = cache.storage.layers[0]
    noise = Noise(pool.device)
    angles = noise(num_tokens, layer.shape.key_dim // (4 if case.head_norm else 2))
    vectors = case.draw(noise, num_tokens)
    rotary = Rotary(angles.cos(), angles.sin(), case.head_norm, case.head_norm)
    outputs: list[torch.Tensor] = []

    def run(sequences: list[int], counts: list[int]) -> None:
        step = kernels.prepare(plan_attention(cache.reserve(sequences, counts), 0, kernels.tiling), pool.device)
        new = [heads[sum(map(len, outputs)) :][: sum(counts)] for heads in vectors]
        if case.is_fused:
            outputs.append(step.attend_fused(layer, pool, torch.cat(new, dim=1).flatten(1), rotary))
        else:
            query, key, value = (heads.transpose(0, 1) for heads in new)
            outputs.append(step(layer, pool, query, (key, value)))
        cache.commit(sequences, counts)

    cache.open(stem := cache.tokens.add([0] * num_tokens))
    for count in (FIRST_CHUNK, PREFIX_TOKENS - FIRST_CHUNK) if is_alone else (PREFIX_TOKENS,):
        run([stem], [count])
    branches = [cache.tokens.copy(stem) for _ in BRANCH_TOKENS]
    for branch, count in zip(branches, BRANCH_TOKENS, strict=True):
        cache.fork(stem, branch)
        if is_alone:
            run([branch], [count])
    if not is_alone:
        run(branches, list(BRANCH_TOKENS))
    return torch.cat(outputs)


class _LongContext:
    def __init__(self, case: AttentionCase, length: int) -> None:
        self._cache = cache = case.cache(length)
        self._layer, self._pool = case.layer, cache.storage.layers[0]
        self._sequences = np.array([cache.tokens.add([0] * (length + count)) for count in COUNTS])
        first, second = self._sequences.tolist()

        cache.open(first)
        batch, noise, device = cache.reserve([first], [length]), Noise(self._pool.device), self._pool.device
        slots = upload(slots_of(batch.block_tables[:, 0], batch.owners, batch.positions), device)
        repeating = upload(batch.positions % NOISE_TOKENS, device)
        _, *stored = case.draw(noise, min(length, NOISE_TOKENS))
        self._pool.write(slots // BLOCK_SIZE, slots % BLOCK_SIZE, *(each[repeating].transpose(0, 1) for each in stored))
        cache.commit([first], [length])
        cache.fork(first, second)
        self._new = [case.draw(noise, count) for count in COUNTS]

    def attend(self, kernels: Kernels, places: list[int]) -> torch.Tensor:
        """Runs the new tokens of these sequences, and rolls them back."""
        sequences, new = self._sequences[places], [self._new[place] for place in places]
        batch = self._cache.reserve(sequences, [COUNTS[place] for place in places])
        query, key, value = (torch.cat(parts).transpose(0, 1) for parts in zip(*new, strict=True))
        step = kernels.prepare(plan_attention(batch, 0, kernels.tiling), self._pool.device)
        out = step(self._layer, self._pool, query, (key, value))
        self._cache.commit(sequences, np.zeros_like(sequences))
        return out

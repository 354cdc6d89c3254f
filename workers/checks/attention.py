"""Checks the model's attention layers against the reference kernels, where a short forward pass cannot.

A forward pass thousands of tokens long would take minutes on a CPU, so the long context is random numbers, written
straight to the KV cache. A quantized KV cache is meant to move the logits, and in some models it moves them far.
"""

from dataclasses import replace

import numpy as np
import torch

from cachelib.layout import BLOCK_SIZE, CacheLayout
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from cachelib.transfer import upload
from workers.checks.model import QUANTIZED_TOLERANCE
from workers.kernels.compare import TOLERANCE, MismatchError, Noise, relative_error
from workers.kernels.interface import AttentionLayer, Kernels, Rotary
from workers.kernels.plan import plan_attention, slots_of
from workers.kernels.reference import ReferenceKernels
from workers.models.runners.flat import FlatRunner
from workers.models.runners.fused import FusedRunner

MAX_PAST = 4400  # beyond the widest usual window
COUNTS = [1, 3]  # new tokens of two sequences that share the past
# Repeated, since drawing numbers would take longer than the check. A prime, so that no two tiles are alike.
NOISE_TOKENS = 509


CHUNKS = (70, 1)  # tokens of one sequence in each step: more than a tile of keys, and a decode


def check_long_contexts(runner: FlatRunner) -> bool:
    """Raises MismatchError, or returns whether the two sequences got the same bits together and alone."""
    layers = {
        (layer.heads, layer.window, replace(layer.shape, device=0)): layer
        for layer in reversed(runner.attention_layers)
        if layer.shape.attention_type != "cross"
    }
    length, is_batch_invariant = min(MAX_PAST, runner.context_length - max(COUNTS)), True
    for layer in layers.values():
        past = _Past(runner, replace(layer, scale=layer.shape.key_dim**-0.5), length)
        found, expected = past.attend(runner.kernels, [0, 1]), past.attend(ReferenceKernels(), [0, 1])
        if not (error := relative_error(found, expected)) <= TOLERANCE[runner.layout.dtype]:
            raise MismatchError(f"their attention over {length:,} keys differs from torch's by {error:.1%}")
        alone = torch.cat([past.attend(runner.kernels, [place]) for place in (0, 1)])
        is_batch_invariant &= torch.equal(found, alone)
    return is_batch_invariant


class _Past:
    def __init__(self, runner: FlatRunner, layer: AttentionLayer, length: int) -> None:
        shape, dtype = layer.shape, runner.layout.dtype
        layout = CacheLayout((shape,), dtype, layer.window or 0)
        storage = PagedStorage(layout, layout.pages_for(length) + 2 * len(COUNTS), runner.device)
        self._layer, self._pool = layer, storage.layers[0]
        self._cache = cache = CacheManager(storage, TokenTable(), prefix_sharing=False)
        self._sequences = np.array([cache.tokens.add([0] * (length + count)) for count in COUNTS])
        first, second = self._sequences.tolist()

        cache.open(first)
        batch, noise, device = cache.reserve([first], [length]), Noise(self._pool.device), self._pool.device
        slots = upload(slots_of(batch.block_tables[:, 0], batch.owners, batch.positions), device)
        repeating = upload(batch.positions % NOISE_TOKENS, device)
        dims = shape.key_dim, shape.value_dim
        stored = (noise(shape.num_kv_heads, min(length, NOISE_TOKENS), dim, dtype=dtype)[:, repeating] for dim in dims)
        self._pool.write(slots // BLOCK_SIZE, slots % BLOCK_SIZE, *stored)
        cache.commit([first], [length])
        cache.fork(first, second)

        sizes = (layer.heads, shape.key_dim), (shape.num_kv_heads, shape.key_dim), (shape.num_kv_heads, shape.value_dim)
        self._new = [[noise(heads, count, dim, dtype=dtype) for heads, dim in sizes] for count in COUNTS]

    def attend(self, kernels: Kernels, places: list[int]) -> torch.Tensor:
        """Runs the new tokens of these sequences, and rolls them back."""
        sequences = self._sequences[places]
        batch = self._cache.reserve(sequences, [COUNTS[place] for place in places])
        query, key, value = (torch.cat(parts, dim=1) for parts in zip(*(self._new[p] for p in places), strict=True))
        step = kernels.prepare(plan_attention(batch, 0, kernels.tiling), self._pool.device)
        out = step(self._layer, self._pool, query, (key, value))
        self._cache.commit(sequences, np.zeros_like(sequences))
        return out


def check_quantized_cache(runner: FlatRunner, bits: int) -> None:
    layers = {
        (layer.heads, replace(layer.shape, device=0)): layer
        for layer in reversed(runner.attention_layers)
        if layer.shape.attention_type != "cross"  # which reads its pages with the same code
    }
    for layer in layers.values():
        found, expected = (_attend(runner, kernels, layer, bits) for kernels in (runner.kernels, ReferenceKernels()))
        if not (error := relative_error(found, expected)) <= QUANTIZED_TOLERANCE:
            raise MismatchError(f"their attention over an int{bits} cache differs from torch's by {error:.1%}")


def _attend(runner: FlatRunner, kernels: Kernels, layer: AttentionLayer, bits: int) -> torch.Tensor:
    """To random queries, keys and values, through the entry that the runner uses."""
    shape, dtype, length = layer.shape, runner.layout.dtype, sum(CHUNKS)
    layer = replace(layer, scale=shape.key_dim**-0.5)  # the model's own suits its own queries
    layout = CacheLayout((shape,), dtype, layer.window or 0, bits=bits)
    cache = CacheManager(PagedStorage(layout, layout.pages_for(length), runner.device), TokenTable())
    cache.open(sequence := cache.tokens.add([0] * length))
    pool = cache.storage.layers[0]
    noise = Noise(pool.device)
    angles = noise(length, shape.key_dim // 2)
    sizes = (layer.heads, shape.key_dim), (shape.num_kv_heads, shape.key_dim), (shape.num_kv_heads, shape.value_dim)

    outputs = []
    for count in CHUNKS:
        step = kernels.prepare(plan_attention(cache.reserve([sequence], [count]), 0, kernels.tiling), pool.device)
        heads = [noise(count, *size, dtype=dtype) for size in sizes]
        if isinstance(runner, FusedRunner):
            out = step.attend_fused(layer, pool, torch.cat(heads, dim=1).flatten(1), Rotary(angles.cos(), angles.sin()))
        else:
            query, key, value = (vectors.transpose(0, 1) for vectors in heads)
            out = step(layer, pool, query, (key, value))
        outputs.append(torch.nn.functional.normalize(out.flatten(1).float()))  # so that late tokens count as much
        cache.commit([sequence], [count])
    return torch.cat(outputs)

"""Checks the model's attention layers thousands of keys into a context, against the torch kernels.

A forward pass that long would take minutes on a CPU, so the past is random numbers, written straight to the cache.
"""

from dataclasses import replace

import numpy as np
import torch

from cachelib.layout import BLOCK_SIZE, CacheLayout
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from cachelib.transfer import upload
from workers.kernels.checked import Noise
from workers.kernels.interface import AttentionLayer, Kernels
from workers.kernels.plan import plan_attention, slots_of
from workers.kernels.portable import PortableKernels
from workers.models.flat import FlatRunner
from workers.models.probe import TOLERANCE, MismatchError, relative_error

MAX_PAST = 4400  # beyond the widest usual window
COUNTS = [1, 3]  # new tokens of two sequences that share the past
# Repeated, since drawing numbers would take longer than the check. A prime, so that no two tiles are alike.
NOISE_TOKENS = 509


def check_long_contexts(runner: FlatRunner) -> bool:
    """Raises MismatchError, or returns whether the two sequences got the same bits together and alone."""
    layers = {
        (layer.heads, layer.window, replace(layer.shape, device=0)): layer
        for layer in reversed(runner.attention_layers)
        if layer.shape.attention_type != "source"
    }
    length, has_same_bits = min(MAX_PAST, runner.context_length - max(COUNTS)), True
    for layer in layers.values():
        past = _Past(runner, replace(layer, scale=layer.shape.key_dim**-0.5), length)
        found, expected = past.attend(runner.kernels, [0, 1]), past.attend(PortableKernels(), [0, 1])
        if not (error := relative_error(found, expected)) <= TOLERANCE[runner.layout.dtype]:
            raise MismatchError(f"their attention over {length:,} keys differs from torch's by {error:.1%}")
        alone = torch.cat([past.attend(runner.kernels, [place]) for place in (0, 1)])
        has_same_bits &= torch.equal(found, alone)
    return has_same_bits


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
        stored = (noise(shape.key_heads, min(length, NOISE_TOKENS), dim, dtype=dtype)[:, repeating] for dim in dims)
        self._pool.write(slots // BLOCK_SIZE, slots % BLOCK_SIZE, *stored)
        cache.commit([first], [length])
        cache.fork(first, second)

        sizes = (layer.heads, shape.key_dim), (shape.key_heads, shape.key_dim), (shape.key_heads, shape.value_dim)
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

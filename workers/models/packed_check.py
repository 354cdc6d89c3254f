"""Checks a set of kernels on a quantized cache, against the torch kernels.

The probe cannot: a quantized cache is meant to move the logits, and in some models it moves them far.
"""

from dataclasses import replace

import torch

from cachelib.layout import CacheLayout
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.kernels.checked import Noise
from workers.kernels.interface import AttentionLayer, Kernels, Rotary
from workers.kernels.plan import plan_attention
from workers.kernels.portable import PortableKernels
from workers.models.flat import FlatRunner
from workers.models.fused import FusedRunner
from workers.models.probe import QUANTIZED_TOLERANCE, MismatchError, relative_error

CHUNKS = (70, 1)  # tokens of one sequence in each step: more than a tile of keys, and a decode


def check_packed_attention(runner: FlatRunner, bits: int) -> None:
    layers = {
        (layer.heads, replace(layer.shape, device=0)): layer
        for layer in reversed(runner.attention_layers)
        if layer.shape.attention_type != "source"  # which reads its pages with the same code
    }
    for layer in layers.values():
        found, expected = (_attend(runner, kernels, layer, bits) for kernels in (runner.kernels, PortableKernels()))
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
    sizes = (layer.heads, shape.key_dim), (shape.key_heads, shape.key_dim), (shape.key_heads, shape.value_dim)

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

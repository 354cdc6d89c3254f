import random

import pytest
import torch

from cachelib.layout import CacheLayout, LayerShape
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from workers.kernels.cpu import CpuKernels
from workers.kernels.interface import AttentionLayer
from workers.kernels.plan import plan_attention
from workers.kernels.portable import PortableKernels

LAYERS = [
    AttentionLayer(LayerShape(3, 64, 64), 9, 0.125),
    AttentionLayer(LayerShape(2, 80, 48), 2, 0.3, window=37),
    AttentionLayer(LayerShape(1, 12, 20), 7, 0.5, window=5),
    AttentionLayer(LayerShape(1, 32, 32), 20, 1.0, window=300),
]


def dense_attention(layer, query, keys, values):
    """The queries are the last of the keys' positions."""
    group = layer.heads // layer.shape.key_heads
    scores = query.double() @ keys.double().repeat_interleave(group, 0).mT * layer.scale
    distance = torch.arange(keys.shape[1])[-query.shape[1] :, None] - torch.arange(keys.shape[1])
    scores = scores.masked_fill((distance < 0) | (distance >= (layer.window or 10**9)), -torch.inf)
    return (scores.softmax(-1) @ values.double().repeat_interleave(group, 0)).transpose(0, 1).float()


def check_against_dense(kernels, layer, device="cpu"):
    """Chunks, decodes and drafts over a tree of forks, in a pool whose unused slots are NaN."""
    torch.manual_seed(0)
    draw, shape = random.Random(0), layer.shape
    storage = PagedStorage(CacheLayout((shape,), torch.float32), 400, torch.device(device))
    (pool,) = storage.layers
    pool.keys.fill_(torch.nan)
    pool.values.fill_(torch.nan)
    cache = CacheManager(storage, prefix_sharing=False)
    empty = torch.empty(shape.key_heads, 0, shape.key_dim), torch.empty(shape.key_heads, 0, shape.value_dim)
    past = {cache.open(): empty}
    levels = 0
    for sizes in ([530], [150, 170], [1, 2, 5, 70], [1], [1, 1, 4, 17]):
        sequences = list(past)
        segments = [cache.reserve(sequence, [0] * draw.choice(sizes)) for sequence in sequences]
        plan = plan_attention(segments)
        levels = max(levels, len(plan.passes))
        query, key, value = (
            torch.randn(len(plan.tokens), heads, dim).transpose(0, 1)
            for heads, dim in [
                (layer.heads, shape.key_dim),
                (shape.key_heads, shape.key_dim),
                (shape.key_heads, shape.value_dim),
            ]
        )
        out = kernels.prepare(plan)(layer, pool, query.to(device), key.to(device), value.to(device)).cpu()
        for sequence, segment, end in zip(sequences, segments, plan.segment_ends, strict=True):
            own = slice(end - len(segment.tokens), end)
            past[sequence] = [
                torch.cat([old, new[:, own]], 1) for old, new in zip(past[sequence], (key, value), strict=True)
            ]
            torch.testing.assert_close(
                out[own], dense_attention(layer, query[:, own], *past[sequence]), atol=3e-5, rtol=1e-4
            )
            cache.commit(sequence, len(segment.tokens))
            past[cache.fork(sequence)] = past[sequence]
        past[cache.open()] = empty
    assert levels >= 3, "nested shared prefixes were not exercised"


@pytest.mark.parametrize("layer", LAYERS)
def test_cpu_kernel_equals_dense_attention(layer, target_flags):
    check_against_dense(CpuKernels(target_flags), layer)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layer", LAYERS)
def test_portable_kernel_equals_dense_attention(layer, device):
    check_against_dense(PortableKernels(torch.device(device)), layer, device)


def test_a_shared_prefix_is_read_once_for_all_its_rows():
    cache = CacheManager(PagedStorage(CacheLayout((LayerShape(1, 4, 4),), torch.float32), 64, torch.device("cpu")))
    first = cache.open()
    cache.reserve(first, [1] * 160)
    cache.commit(first, 160)
    plan = plan_attention([cache.reserve(cache.fork(first), [token]) for token in range(20)])
    assert sum(span.key_end - span.key_start for spans in plan.passes for span in spans) == 160 + 20

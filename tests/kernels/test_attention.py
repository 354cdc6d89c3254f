import random
from dataclasses import replace

import pytest
import torch

from cachelib.layout import CacheLayout, LayerShape
from tests.support.caches import forked, make_cache, opened
from workers.kernels.cpu import CpuKernels
from workers.kernels.interface import AttentionLayer
from workers.kernels.plan import Tiling, plan_attention
from workers.kernels.portable import PortableKernels

SEEDED = {"generator": torch.Generator().manual_seed(0)}
LAYERS = [
    AttentionLayer(LayerShape(3, 64, 64), 9, 0.125),
    AttentionLayer(LayerShape(2, 80, 48, "window"), 2, 0.3, window=37, softcap=3.0),
    AttentionLayer(LayerShape(1, 12, 20, "window"), 7, 0.5, window=5, sinks=torch.randn(7, **SEEDED)),
    AttentionLayer(LayerShape(1, 32, 32), 20, 1.0, window=300),
    AttentionLayer(LayerShape(2, 16, 128), 4, 0.2, bias=torch.randn(4, 1000, **SEEDED), sinks=torch.randn(4, **SEEDED)),
]


def dense_attention(layer, query, keys, values):
    """The queries are the last of the keys' positions."""
    group = layer.heads // layer.shape.key_heads
    scores = query.double() @ keys.double().repeat_interleave(group, 0).mT * layer.scale
    distance = torch.arange(keys.shape[1])[-query.shape[1] :, None] - torch.arange(keys.shape[1])
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    if layer.bias is not None:
        scores += layer.bias[:, distance.abs()]
    scores = scores.masked_fill((distance < 0) | (distance >= (layer.window or 10**9)), -torch.inf)
    sinks = torch.full((layer.heads,), -torch.inf) if layer.sinks is None else layer.sinks
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], -1).softmax(-1)[..., :-1]
    return (weights @ values.double().repeat_interleave(group, 0)).transpose(0, 1).float()


def check_against_dense(kernels, layer, bits, device="cpu"):
    """Chunks, decodes and drafts over a tree of forks, in a pool whose unused slots are NaN."""
    torch.manual_seed(0)
    draw, shape = random.Random(0), layer.shape
    layout = CacheLayout(
        (shape,), torch.float32, window=layer.window if shape.attention_type == "window" else 0, bits=bits
    )
    cache = make_cache(400, layout, device, prefix_sharing=False)
    cache.storage.pages.fill_(255)
    (pool,) = cache.storage.layers
    on_device = replace(
        layer,
        **{name: getattr(layer, name).to(device) for name in ("sinks", "bias") if getattr(layer, name) is not None},
    )
    empty = torch.empty(shape.key_heads, 0, shape.key_dim), torch.empty(shape.key_heads, 0, shape.value_dim)
    past = {opened(cache, [0] * 1000): empty}
    levels = 0
    for sizes in ([530], [150, 170], [1, 2, 5, 70], [1], [1, 1, 4, 17]):
        sequences = sorted(past, key=lambda sequence: past[sequence][0][0, :, 0].tolist())  # kin side by side
        batch = cache.reserve(sequences, [draw.choice(sizes) for _ in sequences])
        plan = plan_attention(batch, 0, Tiling())
        levels = max(levels, len(plan.passes))
        query = torch.randn(len(batch.tokens), layer.heads, shape.key_dim).transpose(0, 1)
        new = [torch.randn(len(batch.tokens), shape.key_heads, each.shape[2]).transpose(0, 1) for each in empty]
        out = kernels.prepare(plan, pool.device)(
            on_device, pool, query.to(device), [each.to(device) for each in new]
        ).cpu()
        if bits:
            forms = zip(layout.packings(shape), new, strict=True)
            new = [packing.unpack(packing.pack(each.transpose(0, 1))).transpose(0, 1) for packing, each in forms]
        for sequence, count, end in zip(sequences, batch.counts, batch.offsets[1:], strict=True):
            own = slice(end - count, end)
            past[sequence] = [torch.cat([old, each[:, own]], 1) for old, each in zip(past[sequence], new, strict=True)]
            torch.testing.assert_close(
                out[own], dense_attention(layer, query[:, own], *past[sequence]), atol=3e-5, rtol=1e-4
            )
            cache.commit([sequence], [count])
            past[forked(cache, sequence)] = past[sequence]
        past[opened(cache, [0] * 1000)] = empty
    assert levels >= 3 or layout.window, "nested shared prefixes were not exercised"


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("layer", LAYERS)
def test_cpu_kernel_equals_dense_attention(layer, bits, target_flags):
    check_against_dense(CpuKernels(target_flags), layer, bits)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layer", LAYERS)
def test_portable_kernel_equals_dense_attention(layer, bits, device):
    check_against_dense(PortableKernels(), layer, bits, device)

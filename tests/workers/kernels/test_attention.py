import random
from dataclasses import replace

import pytest
import torch

from cachelib.layout import BLOCK_SIZE, CacheLayout, LayerShape
from tests.support.caches import forked, make_cache, opened
from workers.kernels.cpu import CpuKernels
from workers.kernels.interface import AttentionLayer, RmsNorm, Rotary
from workers.kernels.plan import plan_attention
from workers.kernels.reference import ReferenceKernels

SEEDED = {"generator": torch.Generator().manual_seed(0)}
LAYERS = [
    AttentionLayer(LayerShape(3, 64, 64), 9, 0.125),
    AttentionLayer(LayerShape(2, 80, 48, "window"), 2, 0.3, window=37, softcap=3.0),
    AttentionLayer(LayerShape(1, 12, 20, "window"), 7, 0.5, window=5, sinks=torch.randn(7, **SEEDED)),
    AttentionLayer(LayerShape(1, 32, 32), 20, 1.0, window=300),
    AttentionLayer(LayerShape(2, 16, 128), 4, 0.2, bias=torch.randn(4, 1000, **SEEDED), sinks=torch.randn(4, **SEEDED)),
    AttentionLayer(LayerShape(1, 8, 80), 7, 0.1, is_latent=True),
]


def dense_attention(layer, query, keys, values):
    """The queries are the last of the keys' positions."""
    group = layer.heads // layer.shape.num_kv_heads
    if layer.is_latent:
        keys = torch.cat([keys, values], -1)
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


def stale_cache(layer, bits=None, device="cpu", is_int16=False):
    """For one layer. Its unused slots are NaN."""
    window = layer.window if layer.shape.attention_type == "window" else 0
    layout = CacheLayout((layer.shape,), torch.float32, window=window, bits=bits, is_int16=is_int16)
    cache = make_cache(400, layout, device, prefix_sharing=False)
    cache.storage.pages.fill_(255)
    return cache


def stored_rows(slots, numbers, written):
    """What a quantized pool holds. Rounding may move a rare code or scale away from the torch reference's."""
    numbers = torch.from_numpy(numbers).to(slots.rows.device)
    stored = slots.read(numbers // BLOCK_SIZE, numbers % BLOCK_SIZE).transpose(0, 1).cpu()
    expected = slots.quantizer.dequantize(slots.quantizer.quantize(written))
    assert ((stored - expected).abs().amax(-1) > 1e-5).sum() <= 1 + 0.01 * stored[..., 0].numel()
    assert (stored - written).norm() < 1.1 * (expected - written).norm()
    return stored


def check_against_dense(kernels, layer, bits, device="cpu"):
    """Chunks, decodes and drafts over a tree of forks."""
    torch.manual_seed(0)
    draw, shape = random.Random(0), layer.shape
    cache = stale_cache(layer, bits, device)
    (pool,) = cache.storage.layers
    on_device = replace(
        layer,
        **{name: getattr(layer, name).to(device) for name in ("sinks", "bias") if getattr(layer, name) is not None},
    )
    empty = torch.empty(shape.num_kv_heads, 0, shape.key_dim), torch.empty(shape.num_kv_heads, 0, shape.value_dim)
    past = {opened(cache, [0] * 1000): empty}
    levels = 0
    for sizes in ([530], [150, 170], [1, 2, 5, 70], [1], [1, 1, 4, 17]):
        sequences = sorted(past, key=lambda sequence: past[sequence][0][0, :, 0].tolist())  # kin side by side
        batch = cache.reserve(sequences, [draw.choice(sizes) for _ in sequences])
        plan = plan_attention(batch, 0, kernels.tiling)
        levels = max(levels, len(plan.passes))
        query = torch.randn(len(batch.tokens), layer.heads, layer.query_dim).transpose(0, 1)
        new = [torch.randn(len(batch.tokens), shape.num_kv_heads, part.shape[2]).transpose(0, 1) for part in empty]
        out = kernels.prepare(plan, pool.device)(
            on_device, pool, query.to(device), [part.to(device) for part in new]
        ).cpu()
        if bits:
            new = [stored_rows(pool.keys, plan.slots, new[0]), stored_rows(pool.values, plan.slots, new[1])]
        for sequence, count, end in zip(sequences, batch.counts, batch.offsets[1:], strict=True):
            span = slice(end - count, end)
            past[sequence] = [torch.cat([old, part[:, span]], 1) for old, part in zip(past[sequence], new, strict=True)]
            torch.testing.assert_close(
                out[span], dense_attention(layer, query[:, span], *past[sequence]), atol=3e-5, rtol=1e-4
            )
            cache.commit([sequence], [count])
            past[forked(cache, sequence)] = past[sequence]
        past[opened(cache, [0] * 1000)] = empty
    assert levels >= 3 or cache.storage.layout.window, "nested shared prefixes were not exercised"


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("layer", LAYERS)
def test_cpu_kernel_equals_dense_attention(layer, bits, target_flags):
    check_against_dense(CpuKernels(target_flags), layer, bits)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_reference_kernel_equals_dense_attention(layer, bits, device):
    check_against_dense(ReferenceKernels(), layer, bits, device)


def attend_to_own_tokens(kernels, layer, cache, sequences, counts, heads):
    """`heads` has queries, keys and values by token id. Returns the bits of each (token id, position)."""
    batch = cache.reserve(sequences, counts)
    plan, (pool,) = plan_attention(batch, 0, kernels.tiling), cache.storage.layers
    query, *new = (table[:, batch.tokens] for table in heads)
    out = kernels.prepare(plan, pool.device)(layer, pool, query, new)
    cache.commit(sequences, counts)
    return dict(zip(batch.tokens.tolist(), out.view(torch.int32), strict=True)), len(plan.passes)


def random_heads(layer, num_tokens):
    shape = layer.shape
    sizes = (layer.heads, layer.query_dim), (shape.num_kv_heads, shape.key_dim), (shape.num_kv_heads, shape.value_dim)
    return [torch.randn(count, num_tokens, dim) for count, dim in sizes]


def attend_in_chunks(kernels, layer, cache, prefix, endings, steps, heads):
    """A prefix of 213 tokens, and then a fork for each ending. A step has a number of tokens for each fork."""
    found, max_passes, parent = {}, 0, opened(cache, prefix)
    for count in (1, 1, 17, 2, 130, 62):
        found |= attend_to_own_tokens(kernels, layer, cache, [parent], [count], heads)[0]
    children = [forked(cache, parent) for _ in endings]
    for child, ending in zip(children, endings, strict=True):
        cache.tokens.extend(child, ending)
    for counts in steps:
        outputs, passes = attend_to_own_tokens(kernels, layer, cache, children, counts, heads)
        found, max_passes = found | outputs, max(max_passes, passes)
    assert max_passes > 1 or layer.shape.attention_type == "window"
    return found


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_query_gets_equal_bits_however_it_is_batched(layer, bits, target_flags):
    torch.manual_seed(0)
    kernels, draw, heads = CpuKernels(target_flags), random.Random(0), random_heads(layer, 600)
    heads[1][:, 40] *= 300  # for many queries, earlier sums now fade to a signed zero
    heads[2][:, 40] = -0.0
    prefix = list(range(213))
    endings = [list(range(start, start + 90)) for start in (300, 400, 500)]

    steps = zip(*(draw.sample([1, 1, 1, 1, 2, 3, 5, 9, 67], 9) for _ in endings), strict=True)
    found = attend_in_chunks(kernels, layer, stale_cache(layer, bits), prefix, endings, steps, heads)

    torch.set_num_threads(1)
    for tokens in (prefix + ending for ending in endings):
        cache = stale_cache(layer, bits)
        alone, _ = attend_to_own_tokens(kernels, layer, cache, [opened(cache, tokens)], [len(tokens)], heads)
        assert torch.equal(*(torch.stack([outputs[token] for token in tokens]) for outputs in (found, alone)))


@pytest.mark.parametrize("bits", [8, 4])
def test_an_overflow_survives_a_quantized_cache(bits):
    layer, heads = LAYERS[0], [torch.ones(count, 2, 64) for count in (9, 3, 3)]
    heads[2][0, 0, 5] = torch.inf
    cache = stale_cache(layer, bits)
    outputs, _ = attend_to_own_tokens(CpuKernels(), layer, cache, [opened(cache, [0, 1])], [2], heads)
    assert outputs[1].view(torch.float32).isfinite().all(-1).tolist() == [False] * 3 + [True] * 6


def attend_fused(kernels, layer, rotary, qkv, counts):
    cache, outputs = stale_cache(layer, None), []
    sequence, (pool,) = opened(cache, [0] * len(qkv)), cache.storage.layers
    for rows in qkv.clone().split(counts):
        plan = plan_attention(cache.reserve([sequence], [len(rows)]), 0, kernels.tiling)
        outputs.append(kernels.prepare(plan, pool.device).attend_fused(layer, pool, rows, rotary))
        cache.commit([sequence], [len(rows)])
    return torch.cat(outputs)


@pytest.mark.parametrize(("dim", "pairs", "has_norms"), [(64, 32, False), (20, 7, True), (32, 0, True)])
def test_fused_attention_equals_its_reference(dim, pairs, has_norms, target_flags):
    torch.manual_seed(0)
    layer, angles = AttentionLayer(LayerShape(2, dim, dim), 6, 0.2), torch.randn(100, pairs)
    norms = [RmsNorm(torch.randn(dim), epsilon) for epsilon in (0.1, 0.5)] if has_norms else []
    rotary, qkv = Rotary(angles.cos(), angles.sin(), *norms), torch.randn(100, 10 * dim)
    found = attend_fused(CpuKernels(target_flags), layer, rotary, qkv, [100])
    torch.testing.assert_close(found, attend_fused(ReferenceKernels(), layer, rotary, qkv, [100]))
    assert torch.equal(found, attend_fused(CpuKernels(target_flags), layer, rotary, qkv, [1, 90, 9]))
    with pytest.raises(ValueError, match="rotary tables"):
        attend_fused(CpuKernels(target_flags), layer, rotary, torch.randn(101, 10 * dim), [101])

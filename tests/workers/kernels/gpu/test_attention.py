from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cachelib.batch import NO_PAGE
from cachelib.layout import BLOCK_SIZE, CacheLayout, LayerShape
from tests.support.caches import forked, make_cache, opened
from tests.support.triton_runs import DEVICE, HALF
from tests.workers.kernels.test_attention import dense_attention
from tests.workers.kernels.test_plan import extended
from workers.kernels.compare import Noise, compare, op_tolerance
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import AttentionLayer, KernelsUnavailableError, RmsNorm, Rotary
from workers.kernels.plan import FIRST_PARTIAL, plan_attention, plan_cross_attention
from workers.kernels.reference import ReferenceKernels

LAYERS = {
    "plain": AttentionLayer(LayerShape(2, 16, 16), 6, 0.25),
    "window": AttentionLayer(
        LayerShape(1, 12, 20, "window"), 3, 0.5, window=37, softcap=2.0, sinks=torch.tensor([-1.0, 0.5, 3.0])
    ),
    "sinks": AttentionLayer(LayerShape(1, 16, 16), 2, 0.25, sinks=torch.tensor([-1.0, 3.0])),
    # Its window drops no page, so it has cascade passes.
    "bias": AttentionLayer(LayerShape(1, 24, 8), 2, 0.3, window=150, bias=Noise(torch.device("cpu"))(2, 210)),
    "latent": AttentionLayer(LayerShape(1, 8, 48), 2, 0.2, is_latent=True),
}
# (parent, tokens): a stem, two boughs, and twigs. The last six can run in one step, with two cascade passes.
TREE = [(None, 130), (0, 66), (0, 3), (1, 1), (1, 4), (1, 1), (2, 2), (2, 1), (None, 5)]
TOGETHER, ALONE = [[0], [1, 2], [3, 4, 5, 6, 7, 8]], [[node] for node in range(len(TREE))]


def stale_cache(shape, dtype, window=0, bits=None):
    """Every slot that is not written holds NaN."""
    cache = make_cache(40, CacheLayout((shape,), dtype, window=window, bits=bits), DEVICE, prefix_sharing=False)
    cache.storage.pages.fill_(255)
    return cache


def tree_heads(layer, dtype):
    """For each node its queries, keys and values: [heads, tokens, dim]."""
    noise, shape = Noise(torch.device("cpu")), layer.shape
    sizes = (layer.heads, layer.query_dim), (shape.num_kv_heads, shape.key_dim), (shape.num_kv_heads, shape.value_dim)
    return [[noise(heads, count, dim, dtype=dtype) for heads, dim in sizes] for _, count in TREE]


def attend_over_tree(layer, steps, dtype, bits=None, chunk=1000, **tiling):
    """Each node's outputs, and the plans."""
    kernels, heads = TritonKernels(), tree_heads(layer, dtype)
    kernels.check_attention(layer)
    kernels.tiling = replace(kernels.tiling, **tiling)
    cache = stale_cache(layer.shape, dtype, layer.window if layer.shape.attention_type == "window" else 0, bits)
    tensors = {name: getattr(layer, name) for name in ("sinks", "bias")}
    layer = replace(layer, **{name: tensor.to(DEVICE) for name, tensor in tensors.items() if tensor is not None})
    sequences, outputs, plans = {}, [[] for _ in TREE], []
    for nodes in steps:
        for node in nodes:
            parent = TREE[node][0]
            sequences[node] = opened(cache, [0] * 210) if parent is None else forked(cache, sequences[parent])
        for start in range(0, max(TREE[node][1] for node in nodes), chunk):
            running = [node for node in nodes if TREE[node][1] > start]
            parts = [[vectors[:, start : start + chunk] for vectors in heads[node]] for node in running]
            ids, counts = [sequences[node] for node in running], [part[0].shape[1] for part in parts]
            plans.append(plan_attention(cache.reserve(ids, counts), 0, kernels.tiling))
            query, *new = (torch.cat(vectors, 1).to(DEVICE) for vectors in zip(*parts, strict=True))
            out = kernels.prepare(plans[-1], DEVICE)(layer, cache.storage.layers[0], query, new)
            cache.commit(ids, counts)
            for node, rows in zip(running, out.cpu().split(counts), strict=True):
                outputs[node].append(rows)
    return [torch.cat(rows) for rows in outputs], plans


def dense_over_tree(layer, bits):
    heads, pasts, outputs = tree_heads(layer, torch.float32), [], []
    quantizers = CacheLayout((layer.shape,), torch.float32, bits=bits).quantizers(layer.shape)
    for (parent, _), (query, *new) in zip(TREE, heads, strict=True):
        if bits:
            new = [
                quantizer.dequantize(quantizer.quantize(vectors))
                for quantizer, vectors in zip(quantizers, new, strict=True)
            ]
        pasts.append(new if parent is None else [torch.cat(pair, 1) for pair in zip(pasts[parent], new, strict=True)])
        outputs.append(dense_attention(layer, query, *pasts[-1]))
    return outputs


@pytest.mark.parametrize(
    ("name", "bits"), [*((name, None) for name in LAYERS), ("window", 4), ("bias", 8), ("latent", 4)]
)
def test_it_equals_dense_attention(name, bits):
    layer = LAYERS[name]
    found, plans = attend_over_tree(layer, TOGETHER, torch.float32, bits)
    torch.testing.assert_close(found, dense_over_tree(layer, bits), atol=3e-5, rtol=1e-4)
    if layer.shape.attention_type == "window":
        assert NO_PAGE in plans[-1].block_tables
    else:
        assert len(plans[-1].passes) == 3


@pytest.mark.parametrize(("name", "dtype"), [("plain", HALF), ("window", torch.float32), ("bias", torch.float32)])
def test_chunks_neighbours_and_cascade_passes_leave_a_querys_bits_alone(name, dtype):
    together, _ = attend_over_tree(LAYERS[name], TOGETHER, dtype)
    alone, plans = attend_over_tree(LAYERS[name], ALONE, dtype, chunk=47)
    assert {len(plan.passes) for plan in plans} == {1}
    assert all(map(torch.equal, together, alone))


@pytest.mark.parametrize(("name", "dtype", "bits"), [("plain", HALF, None), ("sinks", torch.float32, 8)])
def test_split_kv_attention_is_right_and_batch_invariant(name, dtype, bits):
    layer = LAYERS[name]
    unsplit, plans = attend_over_tree(layer, ALONE, dtype, bits, chunk=47, split_keys=64, parallel_spans=0)
    assert not any(len(plan.splits) for plan in plans)
    if dtype == torch.float32:
        torch.testing.assert_close(unsplit, dense_over_tree(layer, bits), atol=3e-5, rtol=1e-4)
    for steps in (ALONE, TOGETHER):
        split, plans = attend_over_tree(layer, steps, dtype, bits, split_keys=64, parallel_spans=99)
        assert any(len(plan.splits) for plan in plans)
        assert all(map(torch.equal, split, unsplit))


@pytest.mark.parametrize(("num_shared", "num_splits"), [(192, [0, 2]), (256, [0, 2]), (448, [1, 0])])
def test_segments_are_split_before_and_after_a_cascade_pass_that_ends_anywhere(num_shared, num_splits):
    """Two sequences of 530 tokens share their first ones. Segments have 128 keys."""
    layer, kernels, noise = LAYERS["plain"], TritonKernels(), Noise(DEVICE)
    kernels.tiling = replace(kernels.tiling, split_keys=128, parallel_spans=99)
    cache = make_cache(80, CacheLayout((layer.shape,), torch.float32), DEVICE, prefix_sharing=False)
    cache.storage.pages.view(torch.float32).copy_(noise(*cache.storage.pages.view(torch.float32).shape))
    first = extended(cache, opened(cache, [0] * 540), num_shared)
    sequences = [extended(cache, sequence, 530 - num_shared) for sequence in (first, forked(cache, first))]
    batch, query, pool = cache.reserve(sequences, [1, 2]), noise(6, 3, 16), cache.storage.layers[0]
    plan = plan_attention(batch, 0, kernels.tiling)
    assert [np.count_nonzero(spans[:, FIRST_PARTIAL] >= 0) for spans in plan.passes] == num_splits
    found = kernels.prepare(plan, DEVICE)(layer, pool, query, None)
    torch.testing.assert_close(found, ReferenceKernels().prepare(plan, DEVICE)(layer, pool, query, None))
    plain = plan_attention(batch, 0, replace(kernels.tiling, max_cascade_passes=0, parallel_spans=0))
    assert torch.equal(found, kernels.prepare(plain, DEVICE)(layer, pool, query, None))


def test_cross_attention_sees_each_sequences_whole_source():
    layer, kernels, noise = AttentionLayer(LayerShape(2, 8, 8, "cross"), 2, 0.4), TritonKernels(), Noise(DEVICE)
    cache = make_cache(30, CacheLayout((LayerShape(2, 8, 8), layer.shape), torch.float32), DEVICE)
    cache.storage.pages.fill_(255)
    pool, lengths = cache.storage.layers[1], [70, 5]
    sources = [SimpleNamespace(key=length, length=length, data=None) for length in lengths]
    sequences = [opened(cache, [0] * 9, 0, encoder_input=source) for source in sources]
    keys, values = noise(2, 2, sum(lengths), 8)
    for new in ((keys, values), None):
        plan = plan_cross_attention(cache.reserve(sequences, [3, 3]), pool.group, kernels.tiling)
        query = noise(2, 6, 8)
        found = kernels.prepare(plan, DEVICE)(layer, pool, query, new)
        cache.commit(sequences, [3, 3])
        rows = zip(query.split(3, 1), keys.split(lengths, 1), values.split(lengths, 1), strict=True)
        expected = [(part @ key.mT * layer.scale).softmax(-1) @ value for part, key, value in rows]
        torch.testing.assert_close(found, torch.cat(expected, 1).transpose(0, 1))


@pytest.mark.parametrize(
    ("dim", "rotated", "has_norms", "bits"),
    [
        (64, 64, False, None),
        (80, 32, True, None),
        (16, 0, True, None),
        (128, 128, True, 4),
        (72, 24, False, 4),
        (160, 160, False, 8),
        (512, 128, True, None),
    ],
)
def test_a_fused_step_stores_and_attends_as_the_reference_does(dim, rotated, has_norms, bits):
    layer, noise = AttentionLayer(LayerShape(3, dim, dim), 6, dim**-0.5), Noise(DEVICE)
    norms = [RmsNorm(1 + noise(dim) / 4, 0.1) for _ in range(2)] if has_norms else []
    angles, qkv = noise(20, rotated // 2), noise(5, 12 * dim)
    rotary, results = Rotary(angles.cos(), angles.sin(), *norms), []
    for kernels in (TritonKernels(), ReferenceKernels()):
        cache = stale_cache(layer.shape, torch.float32, bits=bits)
        plan = plan_attention(
            cache.reserve([opened(cache, [0] * 3), opened(cache, [0] * 2)], [3, 2]), 0, kernels.tiling
        )
        (pool,) = cache.storage.layers
        out = kernels.prepare(plan, DEVICE).attend_fused(layer, pool, qkv.clone(), rotary)
        places = torch.tensor(plan.slots // BLOCK_SIZE), torch.tensor(plan.slots % BLOCK_SIZE)
        is_written = (cache.storage.pages != 255).any(1)
        results.append([out, pool.keys.read(*places), pool.values.read(*places), is_written])
    # On a GPU, a rare value near the middle of two codes gets the other.
    allowed = 0.1 if bits and DEVICE.type == "cuda" else 2e-5
    torch.testing.assert_close(*results, atol=allowed, rtol=0)


def test_spans_are_as_long_as_one_tile_holds():
    kernels = TritonKernels()
    for heads in (8, 28, 4):
        kernels.check_attention(AttentionLayer(LayerShape(4, 128, 128), heads, 1.0))
    assert kernels.tiling.span_queries == 9  # of 7 rows each


@pytest.mark.parametrize("dim", [640, 10])
def test_head_sizes_that_they_cannot_handle_are_refused(dim):
    with pytest.raises(KernelsUnavailableError, match=f"size {dim}"):
        TritonKernels().check_attention(AttentionLayer(LayerShape(1, 64, dim), 1, 1.0))


@pytest.mark.gpu
@pytest.mark.parametrize(("num_kv_heads", "dim"), [(8, 128), (4, 256), (2, 512)])
def test_a_long_context_has_equal_bits_in_prefill_and_in_split_decoding(num_kv_heads, dim):
    layer, kernels = AttentionLayer(LayerShape(num_kv_heads, dim, dim), 16, dim**-0.5), TritonKernels()
    kernels.check_attention(layer)
    cache = make_cache(2100, CacheLayout((layer.shape,), HALF), DEVICE, prefix_sharing=False)
    cache.storage.pages.view(HALF).normal_()
    sequence, pool = extended(cache, opened(cache, [0] * 33_000), 32_000), cache.storage.layers[0]
    query, prefill = 3 * Noise(DEVICE)(16, 900, dim, dtype=HALF), cache.reserve([sequence], [900])
    whole = kernels.prepare(plan_attention(prefill, 0, replace(kernels.tiling, parallel_spans=0)), DEVICE)(
        layer, pool, query, None
    )
    cache.commit([sequence], [899])
    plan = plan_attention(cache.reserve([sequence], [1]), 0, kernels.tiling)
    found, expected = (
        one.prepare(plan, DEVICE)(layer, pool, query[:, -1:], None) for one in (kernels, ReferenceKernels())
    )
    assert len(plan.splits) * num_kv_heads >= 128
    assert torch.equal(found, whole[-1:])
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.02)


@pytest.mark.parametrize("bits", [None, 8])
def test_programs_share_out_the_heads_of_deepseeks_latent_attention(bits):
    """Two queries after 140 keys, of which whole segments are split off."""
    layer, kernels = AttentionLayer(LayerShape(1, 64, 512), 128, 576**-0.5, is_latent=True), TritonKernels()
    kernels.check_attention(layer)
    kernels.tiling, noise = replace(kernels.tiling, split_keys=64), Noise(DEVICE)
    cache = stale_cache(layer.shape, HALF, bits=bits)
    sequence, (pool,) = opened(cache, [0] * 200), cache.storage.layers
    slots = torch.from_numpy(plan_attention(cache.reserve([sequence], [140]), 0, kernels.tiling).slots).to(DEVICE)
    pool.write(slots // BLOCK_SIZE, slots % BLOCK_SIZE, noise(1, 140, 64), noise(1, 140, 512))
    cache.commit([sequence], [140])

    plan = plan_attention(cache.reserve([sequence], [2]), 0, kernels.tiling)
    query, *new = (noise(heads, 2, dim, dtype=HALF) for heads, dim in [(128, 576), (1, 64), (1, 512)])
    found = kernels.prepare(plan, DEVICE)(layer, pool, query, new)
    assert len(plan.splits) == 4
    compare(found, ReferenceKernels().prepare(plan, DEVICE)(layer, pool, query, None), op_tolerance(HALF))

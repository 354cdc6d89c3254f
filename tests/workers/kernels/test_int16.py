"""The C kernels' int16 matmuls and attention."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cachelib.layout import BLOCK_SIZE, LayerShape
from tests.support.caches import opened
from tests.workers.kernels.test_attention import (
    LAYERS,
    attend_in_chunks,
    attend_to_own_tokens,
    dense_attention,
    random_heads,
    stale_cache,
)
from workers.checks.kernels import check_experts
from workers.kernels.compare import Noise, relative_error, sample_quantized
from workers.kernels.cpu import CpuKernels
from workers.kernels.experts import Experts
from workers.kernels.interface import AttentionLayer, GatedMlp
from workers.kernels.linear import CheckpointWeights, FloatWeights
from workers.kernels.reference import ReferenceKernels

CPU, GROUP = torch.device("cpu"), 1024


@pytest.fixture
def kernels(target_flags):
    torch.manual_seed(0)
    return CpuKernels(target_flags, has_int16_matmul=True, has_int16_cache=True)


def quantized(rows):
    """The format, in NumPy's float32. Squares are summed in 16 lanes, and those by halves."""
    squares = np.zeros((len(rows), 16), np.float32)
    for run in np.pad(rows, [(0, 0), (0, -rows.shape[1] % 16)]).reshape(len(rows), -1, 16).swapaxes(0, 1):
        squares += run * run
    while squares.shape[1] > 1:
        squares = np.add(*np.split(squares, 2, axis=1))
    scales = np.maximum(np.sqrt(squares) / 46000, np.abs(rows).max(1, keepdims=True) / 32767).clip(min=1e-20)
    return np.rint(rows * (1 / scales)).astype(np.int64), scales


def int16_matmul(inputs, weights):
    """With sums in int64, which cannot overflow."""
    out = np.zeros((len(inputs), weights.out_features), np.float32)
    for start in range(0, weights.in_features, GROUP):
        (a, a_scales), (b, b_scales) = (
            quantized(x[:, start : start + GROUP].numpy()) for x in (inputs, weights.values)
        )
        out += (a @ b.T).astype(np.float32) * a_scales * b_scales.T
    return torch.from_numpy(out) + weights.bias


@pytest.mark.parametrize(("depth", "width"), [(64, 96), (37, 45), (2500, 33)])
def test_a_matmul_has_the_same_bits_on_every_instruction_set_and_in_every_batch(kernels, depth, width):
    weights, inputs = FloatWeights(torch.randn(width, depth), bias=torch.randn(width)), torch.randn(60, depth)
    inputs[:, 5] *= 30
    # The largest sums that there are, the largest codes, and no codes at all.
    weights.values[0], weights.values[1], weights.values[2, :2] = 1, inputs[3], 1e6
    inputs[0], inputs[1], inputs[2, :2], inputs[4] = 1, -1, -1e6, 0
    linear, expected = kernels.linear(weights), int16_matmul(inputs, weights)
    for rows in (*range(15), 60):
        assert torch.equal(linear(inputs[:rows]), expected[:rows])
    assert relative_error(expected, ReferenceKernels().linear(weights)(inputs)) < 1e-3


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_reaches_its_rows_outputs(kernels, value):
    inputs = torch.ones(3, 1100)
    inputs[1, 1099] = value
    found = kernels.linear(FloatWeights(torch.randn(20, 1100)))(inputs)
    assert found.isfinite().sum(1).tolist() == [20, 0, 20]


def test_a_layer_that_needs_float32_gets_it(kernels, target_flags):
    gate, up, down = (FloatWeights(torch.randn(40, 40), needs_float32=needs) for needs in (False, True, True))
    mlp, inputs = GatedMlp(gate, up, down, "silu"), torch.randn(9, 40)
    exact = CpuKernels(target_flags).gated_mlp(mlp)(inputs)
    assert torch.equal(kernels.gated_mlp(mlp)(inputs), exact)
    assert (
        0
        < relative_error(
            kernels.gated_mlp(replace(mlp, up=gate, down=gate))(inputs),
            ReferenceKernels().gated_mlp(replace(mlp, up=gate, down=gate))(inputs),
        )
        < 1e-3
    )


@pytest.mark.parametrize(("element", "depth"), [("int4", 1090), ("fp8", 37)])
def test_a_quantized_checkpoints_matmul_is_in_int16_too(kernels, element, depth):
    weights = CheckpointWeights(sample_quantized(Noise(CPU), (45, depth), torch.float32, element, 32))
    linear, inputs = kernels.linear(weights), torch.randn(30, depth)
    assert 1e-5 < relative_error(linear(inputs), ReferenceKernels().linear(weights)(inputs)) < 1e-3
    assert torch.equal(linear(inputs[7:8]), CpuKernels(has_int16_matmul=True).linear(weights)(inputs)[7:8])


def test_experts_are_in_int16_too(kernels):
    experts = Experts(torch.randn(5, 160, 96) / 10, torch.randn(5, 96, 80) / 10)
    check_experts(kernels.experts(experts), experts, is_int16=True)
    with pytest.raises(Exception, match="differ from the reference"):
        check_experts(kernels.experts(experts), experts)


def attend_alone(kernels, layer, tokens, heads):
    cache = stale_cache(layer, is_int16=True)
    outputs, _ = attend_to_own_tokens(kernels, layer, cache, [opened(cache, tokens)], [len(tokens)], heads)
    return torch.stack([outputs[token] for token in tokens]).view(torch.float32)


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_is_near_the_dense_one_and_has_equal_bits_however_it_is_batched(kernels, layer):
    heads, prefix = random_heads(layer, 400), list(range(213))
    heads[2] *= torch.rand(400, 1) * 10  # values of unlike scales
    endings = [list(range(start, start + 80)) for start in (220, 320)]

    steps = [(1, 67), (1, 1), (9, 2), (67, 1), (2, 9)]
    found = attend_in_chunks(kernels, layer, stale_cache(layer, is_int16=True), prefix, endings, steps, heads)

    for tokens in (prefix + ending for ending in endings):
        alone = attend_alone(kernels, layer, tokens, heads)
        assert torch.equal(torch.stack([found[token] for token in tokens]), alone.view(torch.int32))
        assert relative_error(alone, dense_attention(layer, *(table[:, tokens] for table in heads))) < 1e-3


def test_equal_weights_and_the_largest_codes_do_not_overflow(kernels):
    layer = AttentionLayer(LayerShape(1, 64, 64), 1, 0.125)
    found = attend_alone(
        kernels, layer, list(range(200)), [torch.full((1, 200, 64), value) for value in (1.0, 1.0, -3.0)]
    )
    torch.testing.assert_close(found, torch.full_like(found, -3), atol=1e-3, rtol=0)


def test_the_scores_of_a_latent_with_the_largest_codes_do_not_overflow(kernels):
    layer, signs = AttentionLayer(LayerShape(1, 64, 512), 2, 0.01, is_latent=True), torch.tensor([1.0, -1.0] * 40)
    heads = [torch.ones(2, 80, 576), torch.ones(1, 80, 64), signs[None, :, None].expand(1, 80, 512)]
    found = attend_alone(kernels, layer, list(range(80)), heads)
    assert relative_error(found, dense_attention(layer, *heads)) < 1e-3


@pytest.mark.parametrize("part", [0, 1, 2])
def test_an_overflow_survives_the_cache(kernels, part):
    heads = [torch.ones(count, 2, 64) for count in (9, 3, 3)]
    heads[part][0, 1, 5] = torch.inf
    is_finite = attend_alone(kernels, LAYERS[0], [0, 1], heads).isfinite().all(-1)
    assert (~is_finite).nonzero().tolist() == [[1, head] for head in range(3 if part else 1)]


def test_torch_reads_what_the_kernels_write_and_writes_the_same(kernels):
    layer, cache = LAYERS[1], stale_cache(LAYERS[1], is_int16=True)
    heads, sequence = random_heads(layer, 20), opened(cache, list(range(20)))
    table = torch.from_numpy(cache.reserve([sequence], [20]).block_tables[0, 0].copy()).long()
    cache.commit([sequence], [0])
    attend_to_own_tokens(kernels, layer, cache, [sequence], [20], heads)
    (pool,), slots = cache.storage.layers, (table[torch.arange(20) // BLOCK_SIZE], torch.arange(20) % BLOCK_SIZE)
    for stored, written in zip((pool.keys, pool.values), heads[1:], strict=True):
        by_kernel = stored.read(*slots)
        assert relative_error(by_kernel, written.transpose(0, 1)) < 2e-4
        stored.write(*slots, -written.transpose(0, 1))
        assert relative_error(-stored.read(*slots), by_kernel) < 5e-5

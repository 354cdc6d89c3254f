"""Matmuls with a quantized checkpoint's weights, on each set of kernels."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.triton_runs import DEVICE, HALF
from workers.kernels import fp8
from workers.kernels.compare import Noise, sample_quantized, sample_routing
from workers.kernels.cpu import CpuKernels
from workers.kernels.experts import Experts, torch_experts
from workers.kernels.gpu import TritonKernels
from workers.kernels.gpu.dequantize import dequantize
from workers.kernels.gpu.experts import triton_experts
from workers.kernels.interface import GatedMlp
from workers.kernels.linear import CheckpointWeights, FloatWeights, torch_linear
from workers.kernels.quantized import BITS, QuantizedMatrix, group_order, in_group_order

CPU = torch.device("cpu")
WIDTH, DEPTH = 37, 300  # no multiple of any tile, word or group
LAYOUTS = {
    "int4": {"element": "int4", "group_size": 32},
    "int4 with zeros": {"element": "int4", "group_size": 24, "has_zeros": True},
    "int4 in act-order": {"element": "int4", "group_size": 64, "has_zeros": True, "is_shuffled": True},
    "int8": {"element": "int8", "group_size": DEPTH, "has_zeros": True},
    "fp4": {"element": "fp4", "group_size": 32},
    "nvfp4": {"element": "fp4", "group_size": 16, "has_row_scales": True},
    "fp8": {"element": "fp8", "group_size": 128},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def layer(noise, shape, dtype=torch.float32, activation_dtype=None, **layout):
    matrix = sample_quantized(noise, shape, dtype, **layout)
    return CheckpointWeights(matrix, activation_dtype, bias=noise(shape[0], dtype=dtype))


def dequantized(weights):
    return FloatWeights(weights.matrix.dequantize(), bias=weights.bias)


@pytest.mark.parametrize("element", BITS)
def test_every_code_has_the_same_value_everywhere(element, target_flags):
    codes = torch.arange(256, dtype=torch.uint8)[None]
    if element == "fp8":
        codes = codes[:, ~codes.view(fp8.DTYPE)[0].float().isnan()]
    depth = codes.numel() * 8 // BITS[element]
    matrix = QuantizedMatrix(codes, torch.ones(1, 1), None, None, element, depth, depth, torch.float32)
    in_c = CpuKernels(target_flags).linear(CheckpointWeights(matrix))
    assert torch.equal(in_c(torch.eye(depth)).T, matrix.dequantize())
    assert torch.equal(dequantize(matrix.to(DEVICE)).cpu(), matrix.dequantize())


@each_layout
def test_the_c_matmul_has_the_bits_of_the_dequantized_weights(layout, target_flags):
    kernels, noise = CpuKernels(target_flags), Noise(CPU)
    gate, down = layer(noise, (WIDTH, DEPTH), **layout), layer(noise, (70, WIDTH), **layout)
    up = layer(noise, (WIDTH, DEPTH), **layout)
    up = replace(up, matrix=replace(up.matrix, groups=gate.matrix.groups))
    found = kernels.gated_mlp(GatedMlp(gate, up, down, "silu"))
    expected = kernels.gated_mlp(GatedMlp(*map(dequantized, (gate, up, down)), "silu"))
    for inputs in (noise(count, DEPTH) for count in (0, 1, 29)):
        assert torch.equal(found(inputs), expected(inputs))


@each_layout
@pytest.mark.parametrize("depth", [DEPTH, 33])
def test_triton_dequantizes_to_the_bits_that_torch_does(layout, depth):
    matrix = sample_quantized(Noise(DEVICE), (WIDTH, depth), HALF, **layout)
    assert torch.equal(dequantize(matrix), matrix.dequantize())


@each_layout
@pytest.mark.parametrize("depth", [DEPTH, 512])
def test_tritons_matmul_is_right_and_batch_invariant_in_every_tile_and_beyond(layout, depth, monkeypatch):
    monkeypatch.setattr("workers.kernels.gpu.dequantize.MAX_FUSED_ROWS", 70)
    monkeypatch.setattr("workers.kernels.gpu.dequantize.MIN_LARGE_TILES", 2)
    noise = Noise(DEVICE)
    weights, inputs = layer(noise, (WIDTH, depth), HALF, **layout), noise(71, depth, dtype=HALF)
    linear = TritonKernels().linear(weights)
    whole, expected = linear(inputs), inputs.double() @ weights.matrix.dequantize().double().T + weights.bias
    torch.testing.assert_close(whole, expected.to(HALF), atol=1e-3, rtol=1e-2)
    assert [count for count in (1, 17, 70) if not torch.equal(linear(inputs[-count:].clone()), whole[-count:])] == []


@pytest.mark.parametrize("element", ["int4", "int8"])
def test_act_order_is_undone_unless_groups_differ_in_size(element):
    noise = Noise(DEVICE)
    matrix = sample_quantized(noise, (WIDTH, 75), torch.float32, element, 16, has_zeros=True, is_shuffled=True)
    order = group_order(matrix)
    in_order = in_group_order(matrix, order)
    assert in_order.groups is None
    assert torch.equal(in_order.dequantize(), matrix.dequantize()[:, order])
    uneven, inputs = CheckpointWeights(replace(matrix, groups=matrix.groups // 2)), noise(3, 75)
    assert group_order(uneven.matrix) is None
    torch.testing.assert_close(TritonKernels().linear(uneven)(inputs), torch_linear(uneven)(inputs))


@pytest.mark.parametrize(("element", "group_size"), [("int8", 320), ("fp8", 320), ("fp8", 128)])
def test_8_bit_matmuls_differ_from_the_exact_one_only_by_their_rounded_inputs(element, group_size):
    noise = Noise(DEVICE)
    weights = layer(noise, (WIDTH, 320), activation_dtype=element, element=element, group_size=group_size)
    inputs = noise(5, 320)
    rounded, exact = torch_linear(weights)(inputs), torch_linear(dequantized(weights))(inputs)
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.05
    torch.testing.assert_close(TritonKernels().linear(weights)(inputs), rounded, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(CpuKernels().linear(weights.to(CPU))(inputs.cpu()), rounded.cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "activation"),
    [("int4 in act-order", None), ("fp8", None), ("nvfp4", None), ("fp4", lambda inner: inner[:, ::2].tanh())],
)
def test_tritons_experts_equal_the_dequantized_ones(name, activation):
    noise = Noise(DEVICE)
    up, down = (sample_quantized(noise, shape, HALF, **LAYOUTS[name]) for shape in [(3, 144, 136), (3, 136, 72)])
    experts = Experts(up, down, noise(3, 144, dtype=HALF), noise(3, 136, dtype=HALF), activation)
    inputs = sample_routing(experts, top_k=2)
    expected = torch_experts(replace(experts, up=up.dequantize(), down=down.dequantize()), *inputs)
    torch.testing.assert_close(triton_experts(experts, *inputs), expected, atol=5e-2, rtol=5e-2)
    assert torch.equal(torch_experts(experts, *inputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("element", "has_zeros"), [("int4", True), ("int8", False), ("fp8", False)])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 14336)])
def test_real_layers_dequantize_in_the_matmul_and_are_batch_invariant(shape, element, has_zeros):
    noise = Noise(DEVICE)
    weights = layer(noise, shape, HALF, element=element, group_size=128, has_zeros=has_zeros)
    linear, inputs = TritonKernels().linear(weights), noise(600, shape[1], dtype=HALF)
    whole = linear(inputs)
    torch.testing.assert_close(whole, torch_linear(weights)(inputs), atol=0.05, rtol=0.02)
    with mock.patch("workers.kernels.gpu.dequantize.dequantize", side_effect=AssertionError("not fused")):
        assert [count for count in range(1, 256, 5) if not torch.equal(linear(inputs[:count]), whole[:count])] == []

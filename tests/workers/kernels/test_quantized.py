"""Products with a quantized checkpoint's weights, on each set of kernels."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.compile_triton import check_compiles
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
from workers.kernels.quantized import BITS, QuantizedMatrix

CPU = torch.device("cpu")
WIDTH, DEPTH = 37, 300  # no multiple of any tile, word or group
LAYOUTS = {
    "int4": {"element": "int4", "group_size": 32},
    "int4 with zeros": {"element": "int4", "group_size": 24, "has_zeros": True},
    "int4 in act-order": {"element": "int4", "group_size": 64, "has_zeros": True, "is_shuffled": True},
    "int8": {"element": "int8", "group_size": DEPTH, "has_zeros": True},
    "fp4": {"element": "fp4", "group_size": 32},
    "fp8": {"element": "fp8", "group_size": 128},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def layer(noise, shape, dtype=torch.float32, activation_dtype=None, **layout):
    matrix = sample_quantized(noise, shape, dtype, **layout)
    return CheckpointWeights(matrix, activation_dtype, bias=noise(shape[0], dtype=dtype))


def expanded(weights):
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
def test_the_c_product_has_the_bits_of_the_expanded_weights(layout, target_flags):
    kernels, noise = CpuKernels(target_flags), Noise(CPU)
    gate, down = layer(noise, (WIDTH, DEPTH), **layout), layer(noise, (70, WIDTH), **layout)
    up = layer(noise, (WIDTH, DEPTH), **layout)
    up = replace(up, matrix=replace(up.matrix, groups=gate.matrix.groups))
    found = kernels.gated_mlp(GatedMlp(gate, up, down, "silu"))
    expected = kernels.gated_mlp(GatedMlp(*map(expanded, (gate, up, down)), "silu"))
    for inputs in (noise(count, DEPTH) for count in (0, 1, 29)):
        assert torch.equal(found(inputs), expected(inputs))


@each_layout
@pytest.mark.parametrize("depth", [DEPTH, 33])
def test_triton_expands_to_the_bits_that_torch_does(layout, depth):
    matrix = sample_quantized(Noise(DEVICE), (WIDTH, depth), HALF, **layout)
    assert torch.equal(dequantize(matrix), matrix.dequantize())


@pytest.mark.parametrize(("element", "group_size"), [("int8", 320), ("fp8", 320), ("fp8", 128)])
def test_8_bit_products_differ_from_the_exact_one_only_by_their_rounded_inputs(element, group_size):
    noise = Noise(DEVICE)
    weights = layer(noise, (WIDTH, 320), activation_dtype=element, element=element, group_size=group_size)
    inputs = noise(5, 320)
    rounded, exact = torch_linear(weights)(inputs), torch_linear(expanded(weights))(inputs)
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.05
    torch.testing.assert_close(TritonKernels().linear(weights)(inputs), rounded, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(CpuKernels().linear(weights.to(CPU))(inputs.cpu()), rounded.cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "activation"), [("int4 in act-order", None), ("fp8", None), ("fp4", lambda inner: inner[:, ::2].tanh())]
)
def test_tritons_experts_equal_the_expanded_ones(name, activation):
    noise = Noise(DEVICE)
    up, down = (sample_quantized(noise, shape, HALF, **LAYOUTS[name]) for shape in [(3, 144, 136), (3, 136, 72)])
    experts = Experts(up, down, noise(3, 144, dtype=HALF), noise(3, 136, dtype=HALF), activation)
    inputs = sample_routing(experts, top_k=2)
    expected = torch_experts(replace(experts, up=up.dequantize(), down=down.dequantize()), *inputs)
    torch.testing.assert_close(triton_experts(experts, *inputs), expected, atol=5e-2, rtol=5e-2)
    assert torch.equal(torch_experts(experts, *inputs), expected)


def launch_packed(architecture):
    def matrix(shape, element, group_size, scales=torch.bfloat16, is_gptq=False):
        def empty(*sizes, dtype):
            return torch.empty(sizes, dtype=dtype, device="meta")

        *rows, depth = shape
        codes, num_groups = empty(*rows, depth * BITS[element] // 8, dtype=torch.uint8), -(-depth // group_size)
        zeros = empty(*rows, num_groups, dtype=torch.int8) if is_gptq else None
        groups = empty(*rows[:-1], depth, dtype=torch.int32) if is_gptq else None
        scales = empty(*rows, num_groups, dtype=scales)
        return QuantizedMatrix(codes, scales, zeros, groups, element, depth, group_size, torch.bfloat16)

    def launch_linear(*layout, activation_dtype=None, **options):
        weights = CheckpointWeights(matrix((14336, 4096), *layout, **options), activation_dtype)
        TritonKernels().linear(weights)(torch.empty(2001, 4096, dtype=torch.bfloat16, device="meta"))

    def launch_experts(width, inner, *layout, activation=None, **options):
        up, down = (matrix(shape, *layout, **options) for shape in [(32, 2 * inner, width), (32, width, inner)])
        inputs = torch.empty(300, width, dtype=torch.bfloat16, device="meta")
        triton_experts(Experts(up, down, activation=activation), inputs, inputs[:, :4].long(), inputs[:, :4])

    with mock.patch("workers.device.capability", return_value=divmod(architecture, 10)):
        launch_linear("int4", 128, is_gptq=True)
        launch_linear("fp8", 128, torch.float32, activation_dtype="fp8" if architecture >= 89 else None)
        launch_linear("int8", 4096, activation_dtype="int8")
        launch_experts(2880, 2880, "fp4", 32, torch.uint8, activation=lambda inner: inner[:, ::2])
        launch_experts(2048, 768, "int4", 128, is_gptq=architecture == 80)


@pytest.mark.parametrize("architecture", [80, 90])
def test_they_compile_and_do_not_spill(architecture):
    compiled = check_compiles(launch_packed, architecture)
    assert compiled.keys() >= {"dequantize_tiles", "multiply_tiles", "quantize_rows", "multiply_by_experts"}

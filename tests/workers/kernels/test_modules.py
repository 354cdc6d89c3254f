"""The C kernels around attention: matmuls, norms and gated MLPs."""

import pytest
import torch
from torch import nn

from workers.kernels.cpu import CpuKernels
from workers.kernels.interface import GatedMlp, ResidualNorm, RmsNorm
from workers.kernels.linear import FloatWeights, quantize
from workers.kernels.reference import ACTIVATIONS, ReferenceKernels

FORMATS = ["float32", "bfloat16", "int8", "fp8"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernels(target_flags):
    return CpuKernels(target_flags)


def random_weights(width, depth, stored_as="float32", has_bias=True):
    values = torch.randn(width, depth) / depth**0.5
    values = values.bfloat16().float() if stored_as == "bfloat16" else values
    weights = FloatWeights(values, bias=torch.randn(width) if has_bias else None)
    return quantize(weights, stored_as) if stored_as in ("int8", "fp8") else weights


def random_mlp(width, stored_as, activation):
    gate, up = random_weights(77, width, stored_as), random_weights(77, width, stored_as, has_bias=False)
    return GatedMlp(gate, up, random_weights(width, 77, stored_as), activation)


def random_norm(width, has_update_norm=True):
    return ResidualNorm(RmsNorm(torch.randn(width), 0.1), RmsNorm(torch.randn(width), 0.5) if has_update_norm else None)


def relative_error(found, expected):
    assert found.shape == expected.shape
    return (found - expected).norm() / expected.norm().clamp(min=1e-9)


@pytest.mark.parametrize("stored_as", FORMATS)
@pytest.mark.parametrize(("depth", "width", "has_bias"), [(64, 96, False), (37, 45, True), (1500, 9, True)])
def test_matmuls_equal_their_reference(kernels, stored_as, depth, width, has_bias):
    weights = random_weights(width, depth, stored_as, has_bias)
    linear, reference = kernels.linear(weights), ReferenceKernels().linear(weights)
    for rows in (*range(15), 25, 211):
        inputs = torch.randn(depth, rows).T
        inputs[:, 5] *= 30  # an outlier feature
        inputs[:, 9:20] *= 1e-3  # which leaves these below fp8's normal numbers
        # In int8, rounding in the rotation may move a rare code by one.
        assert relative_error(linear(inputs), reference(inputs)) < (2e-3 if stored_as == "int8" else 3e-6)


def test_int8_matmuls_are_near_the_exact_ones(kernels):
    exact, inputs = random_weights(45, 300), torch.randn(50, 300)
    inputs[:, 5] *= 30
    found = kernels.linear(quantize(exact, "int8"))(inputs)
    assert 1e-3 < relative_error(found, nn.functional.linear(inputs, exact.values, exact.bias)) < 0.03


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_8_bit_sums_do_not_saturate_and_an_overflow_stays_one(kernels, quantization):
    spike = torch.eye(64)[:1]  # in int8 it rotates to equal values, so every code is the largest
    linear = kernels.linear(quantize(FloatWeights(torch.cat([spike, -spike])), quantization))
    torch.testing.assert_close(linear(spike), torch.tensor([[1.0, -1.0]]), atol=0.01, rtol=0)
    assert linear(torch.zeros(1, 64)).tolist() == [[0, 0]]
    for overflow in (-torch.inf, torch.nan):
        assert not linear(torch.where(spike.roll(9) > 0, overflow, spike)).isfinite().any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_exact_to_rounding(kernels, activation):
    identity, one = FloatWeights(torch.ones(1, 1)), FloatWeights(torch.zeros(1, 1), bias=torch.ones(1))
    inputs = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e30, -200, 1e-20, 200, 1e30])])[:, None]
    found = kernels.gated_mlp(GatedMlp(identity, one, identity, activation))(inputs)
    torch.testing.assert_close(found, ACTIVATIONS[activation](inputs.double()).float(), atol=4e-7, rtol=5e-7)


@pytest.mark.parametrize("has_update_norm", [False, True])
@pytest.mark.parametrize("stored_as", FORMATS)
def test_fused_steps_equal_their_reference(kernels, stored_as, has_update_norm):
    norm, mlp = random_norm(45, has_update_norm), random_mlp(45, stored_as, "silu")
    for factory, arguments in {"norm": [], "norm_linear": [mlp.gate], "norm_mlp": [mlp]}.items():
        step, reference = (getattr(source, factory)(norm, *arguments) for source in (kernels, ReferenceKernels()))
        for update, rows in ((None, 3), (torch.randn(0, 45), 0), (torch.randn(45, 400).T, 400)):
            residual = torch.randn(rows, 45)
            expected_residual = residual.clone()
            error = relative_error(step(update, residual), reference(update, expected_residual))
            assert error < (2e-3 if stored_as in ("int8", "fp8") else 1e-6)
            torch.testing.assert_close(residual, expected_residual)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("stored_as", FORMATS)
def test_a_token_gets_equal_bits_with_any_neighbours_and_threads(kernels, stored_as, activation):
    step = kernels.norm_mlp(random_norm(301), random_mlp(301, stored_as, activation))
    update, residual, counts = torch.randn(91, 301), torch.randn(91, 301), list(range(1, 14))
    together = step(update, residual.clone())
    torch.set_num_threads(1)
    apart = torch.cat(list(map(step, update.split(counts), residual.split(counts))))
    assert torch.equal(together.view(torch.int32), apart.view(torch.int32))


def test_tensors_that_c_would_misread_are_refused():
    linear, norm = CpuKernels().linear(random_weights(8, 8)), CpuKernels().norm(random_norm(8))
    with pytest.raises(TypeError, match="float32"):
        linear(torch.randn(2, 8).half())
    with pytest.raises(ValueError, match=r"shape \(2, 8\)"):
        linear(torch.randn(2, 4))
    with pytest.raises(ValueError, match=r"shape \(2, 8\)"):
        norm(torch.randn(1, 8), torch.randn(2, 8))
    with pytest.raises(ValueError, match="dense"):
        norm(None, torch.randn(8, 2).T)

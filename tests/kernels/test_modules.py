import copy

import pytest
import torch
from torch import nn
from transformers import LlamaConfig
from transformers.activations import NewGELUActivation, QuickGELUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from workers.kernels.cpu.library import load_library
from workers.kernels.cpu.linear import PackedLinear
from workers.kernels.cpu.modules import swap_modules
from workers.kernels.int8 import Int8Linear


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("depth", "width", "has_bias"), [(64, 96, False), (37, 45, True), (1500, 1, True)])
def test_packed_products_equal_torch(target_flags, stored_as, depth, width, has_bias):
    library = load_library(target_flags)
    up, gate = (
        ((torch.randn(width, depth) / depth**0.5).to(stored_as).float(), torch.randn(width) if has_bias else None)
        for _ in range(2)
    )
    plain, gated = PackedLinear(library, up), PackedLinear(library, up, gate)
    for rows in (*range(15), 25, 211):
        inputs = torch.randn(depth, rows).T[None] * 3
        expected = nn.functional.linear(inputs, *up)
        torch.testing.assert_close(plain(inputs), expected, atol=5e-5, rtol=1e-5)
        expected *= nn.functional.silu(nn.functional.linear(inputs, *gate))
        torch.testing.assert_close(gated(inputs), expected, atol=3e-4, rtol=1e-5)


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm().clamp(min=1e-9)


@pytest.mark.parametrize(("depth", "width", "has_bias"), [(64, 96, False), (37, 45, True), (1500, 9, True)])
def test_int8_products_equal_their_reference_and_are_near_the_exact_ones(target_flags, depth, width, has_bias):
    library = load_library(target_flags)
    exact = torch.randn(width, depth) / depth**0.5, torch.randn(width) if has_bias else None
    up, gate = Int8Linear(*exact), Int8Linear(torch.randn(width, depth), None)
    for rows in (*range(15), 211):
        inputs = torch.randn(depth, rows).T[None]
        inputs[..., 5] *= 30  # an outlier feature
        # Rounding in the rotation may move a rare code by one.
        assert relative_error(PackedLinear(library, up)(inputs), up(inputs)) < 2e-3
        gated = nn.functional.silu(gate(inputs)) * up(inputs)
        assert relative_error(PackedLinear(library, up, gate)(inputs), gated) < 2e-3
    assert 1e-3 < relative_error(up(inputs), nn.functional.linear(inputs, *exact)) < 0.03


def test_int8_sums_do_not_saturate_and_an_overflow_stays_one(target_flags):
    spike = torch.eye(64)[:1]  # rotates to equal values, so every code is the largest
    linear = PackedLinear(load_library(target_flags), Int8Linear(torch.cat([spike, -spike]), None))
    torch.testing.assert_close(linear(spike), torch.tensor([[1.0, -1.0]]), atol=0.01, rtol=0)
    assert linear(torch.zeros(1, 64)).tolist() == [[0, 0]]
    assert not linear(spike.roll(9).log()).isfinite().any()


def test_a_row_gets_the_same_bits_with_any_neighbours():
    linear, inputs = PackedLinear(load_library(), (torch.randn(70, 300), None)), torch.randn(50, 300)
    assert torch.equal(linear(inputs), torch.cat([linear(row) for row in inputs.split(1)]))


class OffsetNorm(LlamaRMSNorm):
    def forward(self, hidden_states):
        return super().forward(hidden_states) + hidden_states


def mlp(activation):
    return LlamaMLP(LlamaConfig(hidden_size=40, intermediate_size=50, num_attention_heads=4, hidden_act=activation))


@pytest.mark.parametrize(
    ("make", "is_swapped"),
    [
        (lambda: mlp("silu"), True),
        (lambda: mlp("gelu"), False),
        (lambda: LlamaRMSNorm(40), True),
        (lambda: OffsetNorm(40), False),
        (lambda: GemmaRMSNorm(40), False),
        (lambda: Conv1D(7, 40), True),
        (NewGELUActivation, True),
        (QuickGELUActivation, False),
    ],
)
@torch.no_grad()
def test_only_modules_with_the_same_function_are_swapped(target_flags, make, is_swapped):
    original = nn.Sequential(make())
    for parameter in original.parameters():
        parameter += torch.randn_like(parameter) * 0.1
    adapted = copy.deepcopy(original)
    swap_modules(adapted, load_library(target_flags))
    assert (type(adapted[0]) is not type(original[0])) == is_swapped
    inputs = torch.randn(1, 500, 40)
    torch.testing.assert_close(adapted(inputs), original(inputs))


def test_tensors_that_c_would_misread_are_refused():
    linear = PackedLinear(load_library(), (torch.randn(8, 8), None))
    with pytest.raises(TypeError, match="float32"):
        linear(torch.randn(2, 8).half())
    with pytest.raises(ValueError, match="8 features"):
        linear(torch.randn(2, 4))

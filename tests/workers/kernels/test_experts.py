"""The kernels for a mixture of experts."""

import pytest
import torch

from workers.kernels.compare import sample_routing
from workers.kernels.cpu import CpuKernels
from workers.kernels.experts import Experts, torch_experts
from workers.kernels.gpu import experts as gpu_experts
from workers.kernels.gpu.experts import triton_experts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
NUM_EXPERTS, WIDTH, INNER = 5, 136, 72  # no multiple of any tile


def noise(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 12).to(DEVICE, dtype)


def usual(dtype=torch.float32):
    return Experts(noise(NUM_EXPERTS, 2 * INNER, WIDTH, dtype=dtype), noise(NUM_EXPERTS, WIDTH, INNER, dtype=dtype))


def transposed_with_biases(activation=None):
    up, down = noise(NUM_EXPERTS, WIDTH, 2 * INNER).mT, noise(NUM_EXPERTS, INNER, WIDTH).mT
    return Experts(up, down, noise(NUM_EXPERTS, 2 * INNER), noise(NUM_EXPERTS, WIDTH), activation)


@pytest.mark.parametrize(
    "make_experts",
    [
        pytest.param(lambda: usual(torch.float16), id="float16"),
        pytest.param(lambda: usual(torch.bfloat16), id="bfloat16", marks=pytest.mark.gpu),
        pytest.param(transposed_with_biases, id="biases"),
        pytest.param(lambda: transposed_with_biases(lambda inner: inner[:, ::2].tanh()), id="any activation"),
    ],
)
def test_it_equals_the_reference(make_experts, monkeypatch):
    monkeypatch.setattr(gpu_experts, "SORTED_PAIRS", 64)  # so that sorting takes several rounds
    experts = make_experts()
    inputs, tolerance = sample_routing(experts, top_k=2), TOLERANCE[experts.up.dtype]
    found, expected = triton_experts(experts, *inputs), torch_experts(experts, *inputs)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("counts", [[1, 1, 1, 1, 1], [0, 0, 128, 0, 0], [65, 1, 1, 1, 1], [0, 0, 0, 0, 0]])
def test_there_are_tiles_for_any_routing(counts):
    experts = Experts(noise(NUM_EXPERTS, 32, 16), noise(NUM_EXPERTS, 16, 16))
    chosen = torch.arange(NUM_EXPERTS).repeat_interleave(torch.tensor(counts)).flip(0)[:, None].to(DEVICE)
    inputs = noise(len(chosen), 16) * 12, chosen, noise(len(chosen), 1) * 12
    torch.testing.assert_close(triton_experts(experts, *inputs), torch_experts(experts, *inputs))


@pytest.mark.gpu
def test_a_tokens_bits_do_not_depend_on_its_neighbours():
    experts = usual(torch.bfloat16)
    inputs = sample_routing(experts, top_k=3)
    assert torch.equal(triton_experts(experts, *inputs)[-2:], triton_experts(experts, *(x[-2:] for x in inputs)))


@pytest.mark.skipif(DEVICE != "cpu", reason="the test's weights are on the GPU")
@pytest.mark.parametrize("activation", [None, lambda inner: inner[:, ::2].tanh()])
def test_the_c_kernel_equals_the_reference_whatever_the_neighbours(target_flags, activation):
    experts = transposed_with_biases(activation)
    experts.up[1] = experts.up[1].bfloat16()  # stored in half the room of the others
    kernel, inputs = CpuKernels(target_flags).experts(experts), sample_routing(experts, top_k=3)
    found = kernel(*inputs)
    torch.testing.assert_close(found, torch_experts(experts, *inputs))
    assert kernel(*(x[:0] for x in inputs)).shape == (0, WIDTH)
    if activation is None:
        assert torch.equal(found[-2:], kernel(*(x[-2:] for x in inputs)))

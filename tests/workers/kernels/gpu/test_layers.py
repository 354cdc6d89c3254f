import pytest
import torch

from tests.support.triton_runs import DEVICE, HALF
from workers.device import has_fp8_matmul
from workers.kernels import fp8
from workers.kernels.compare import Noise
from workers.kernels.gpu import TritonKernels, matmul, quantize
from workers.kernels.interface import GatedMlp, ResidualNorm, RmsNorm
from workers.kernels.linear import FloatWeights
from workers.kernels.linear import quantize as quantize_weights
from workers.kernels.reference import ReferenceKernels

WIDTH, INNER_WIDTH = 80, 112
# On a GPU, a rare input near the middle of two codes gets the other.
QUANTIZED_ERROR = 0.05 if DEVICE.type == "cuda" else 1e-4


def make_weights(noise, out_features, in_features, quantization=None, dtype=torch.float32):
    values = noise(out_features, in_features, dtype=dtype) / in_features**0.5
    weights = FloatWeights(values, bias=noise(out_features, dtype=dtype))
    return quantize_weights(weights, quantization) if quantization else weights


def make_block(noise, activation, quantization=None, dtype=torch.float32):
    shapes = (INNER_WIDTH, WIDTH), (INNER_WIDTH, WIDTH), (WIDTH, INNER_WIDTH)
    mlp = GatedMlp(*(make_weights(noise, *shape, quantization, dtype) for shape in shapes), activation)
    return ResidualNorm(RmsNorm(1 + noise(WIDTH) / 4, 0.1), RmsNorm(1 + noise(WIDTH) / 4, 0.2)), mlp


@pytest.mark.parametrize(
    ("activation", "quantization"),
    [("silu", None), ("gelu", None), ("gelu_tanh", None), ("silu", "int8"), ("gelu", "fp8")],
)
def test_every_op_equals_its_reference(activation, quantization, monkeypatch):
    monkeypatch.setattr(quantize, "MAX_CHUNK", 64)  # so that rows take several
    noise = Noise(DEVICE)
    norm, mlp = make_block(noise, activation, quantization)
    update, inputs, results = noise(3, WIDTH), 2 * noise(3, WIDTH), []
    for kernels in (TritonKernels(), ReferenceKernels()):
        residuals = [inputs.clone() for _ in range(3)]
        outputs = [
            kernels.linear(mlp.up)(inputs),
            kernels.gated_mlp(mlp)(inputs),
            kernels.norm(norm)(None, residuals[0]),
            kernels.norm_linear(ResidualNorm(norm.norm), mlp.gate)(update, residuals[1]),
            kernels.norm_mlp(norm, mlp)(update, residuals[2]),
            kernels.norm_mlp(norm, mlp)(update[:0], inputs[:0]),
        ]
        results.append(outputs + residuals)
    torch.testing.assert_close(*results, atol=QUANTIZED_ERROR if quantization else 1e-5, rtol=0)


@pytest.mark.parametrize("tile", [matmul.SMALL_TILE, matmul.LARGE_TILES[2]])
def test_the_matmul_fills_every_tile_of_uneven_sizes(tile, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_LARGE_TILES", 1000 if tile == matmul.SMALL_TILE else 1)
    noise = Noise(DEVICE)
    weights = FloatWeights(noise(70, tile.columns + 6, dtype=HALF).T / 8)  # as GPT-2 has them
    inputs = noise(9 * tile.rows + 3, 70, dtype=HALF)  # more than one group of tiles
    expected = inputs.double() @ weights.values.double().T
    torch.testing.assert_close(TritonKernels().linear(weights)(inputs), expected.to(HALF), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("quantization", [None, "int8", "fp8"])
def test_a_tokens_bits_do_not_depend_on_the_others(quantization):
    noise = Noise(DEVICE)
    run = TritonKernels().norm_mlp(*make_block(noise, "silu", quantization, HALF))
    update, residual = noise(2, 7, WIDTH, dtype=HALF)
    residual[0] *= 100
    assert torch.equal(run(update[5:6].clone(), residual[5:6].clone()), run(update, residual)[5:6])


def test_fp8_codes_are_torchs_for_every_size_of_value():
    values = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.float16)
    values = values[values.abs() <= fp8.MAX_CODE][None].to(DEVICE)  # so that the scale is 1
    if not has_fp8_matmul(DEVICE):
        pytest.skip("needs a GPU with fp8")
    inputs = quantize.inputs_for(
        TritonKernels().linear(make_weights(Noise(DEVICE), 1, values.shape[1], "fp8")).weights, values
    )
    assert torch.equal(inputs.codes.float(), values.to(fp8.DTYPE).float())


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_eight_bits_do_not_hide_a_nan_or_make_one_of_zeros(quantization):
    noise = Noise(DEVICE)
    inputs = noise(3, WIDTH)
    inputs[0, 70], inputs[1] = torch.nan, 0
    out = TritonKernels().linear(make_weights(noise, 16, WIDTH, quantization))(inputs)
    assert out.isfinite().sum(1).tolist() == [0, 16, 16]


def test_fp8_weights_are_dequantized_in_the_matmul_on_a_gpu_without_fp8(monkeypatch):
    monkeypatch.setattr("workers.device.capability", lambda device: (8, 6))
    monkeypatch.delattr(matmul, "multiply_tiles")
    noise = Noise(DEVICE)
    block, inputs = make_block(noise, "silu", "fp8"), noise(2, WIDTH)
    found, expected = (kernels.norm_mlp(*block)(None, inputs) for kernels in (TritonKernels(), ReferenceKernels()))
    torch.testing.assert_close(found, expected, atol=QUANTIZED_ERROR, rtol=0)


def test_a_matmul_that_splits_sums_for_some_sizes_or_fails_is_passed_over():
    def in_order(weights, inputs):
        return (inputs.values[:, None] * weights.values).cumsum(2)[..., -1]

    def split_for_few_rows(weights, inputs):
        if not 64 < len(inputs.values) <= 128:
            return in_order(weights, inputs)
        return sum(half.cumsum(2)[..., -1] for half in (inputs.values[:, None] * weights.values).chunk(2, 2))

    def refusing(weights, inputs):
        raise RuntimeError("no kernel for this shape")

    weights = make_weights(Noise(torch.device("cpu")), 4, 32)
    assert (
        matmul.first_invariant([refusing, split_for_few_rows, in_order], weights, (4, 32), weights.values) is in_order
    )
    assert matmul.first_invariant([split_for_few_rows, refusing], weights, (4, 32), weights.values) is refusing


@pytest.mark.parametrize("num_tokens", [1, 20])
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_the_librarys_matmuls_equal_the_reference(quantization, num_tokens):
    if quantization and not has_fp8_matmul(DEVICE):
        pytest.skip("needs a GPU with fp8")
    if quantization and DEVICE.type == "cpu" and torch.__version__ < "2.13":
        pytest.skip("on a CPU, older torch has no fp8 matmul with a scale for each row")
    noise = Noise(DEVICE)
    weights = make_weights(noise, 48, 32, quantization, torch.bfloat16)
    values = noise(num_tokens, 32, dtype=torch.bfloat16)
    if quantization:
        found = matmul.library_fp8_matmul(
            quantize.W8A8Weights(weights.codes, weights.scales, weights.bias),
            quantize.Inputs(values, *fp8.quantize_rows(values)),
        )
    else:
        found = matmul.library_matmul(weights, quantize.Inputs(values))
    torch.testing.assert_close(found, ReferenceKernels().linear(weights)(values), atol=0.03, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8", "fp8"])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 14336), (576, 1536)])
def test_real_matmuls_give_a_row_equal_bits_at_sizes_that_were_not_tried(shape, quantization):
    noise = Noise(DEVICE)
    weights, inputs = make_weights(noise, *shape, quantization, HALF), noise(5000, shape[1], dtype=HALF)
    if quantization == "fp8" and not has_fp8_matmul(DEVICE):
        pytest.skip("this GPU uses torch's matmul")
    linear = TritonKernels().linear(weights)
    whole = linear(inputs)
    assert [count for count in range(1, 5000, 37) if not torch.equal(linear(inputs[:count]), whole[:count])] == []

"""Quantized checkpoints, and weights that are quantized as they load. The oracle is the dequantized model."""

import pytest

from jobs.commands.verify import describe
from tests.simulated_gpu.jobs import (
    A100,
    ATTENTION,
    BFLOAT16,
    COARSE,
    DENSE,
    EXPERTS,
    FUSED,
    H100,
    L4,
    SMALL,
    assert_agrees_with_float32,
    run_job,
    run_without_arithmetic,
    text_requests,
)
from tests.support.quantized import FORMATS, fp8_format, quantized
from tests.support.running import CUDA
from tests.support.simulated_gpu import simulated_gpu
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.verification import verify

pytestmark = pytest.mark.simulated_gpu

SIZES = SMALL | {"intermediate_size": 96}  # whole groups, and a multiple of 16 as cuBLAS needs for fp8
WEIGHT_ONLY = {"multiply_quantized", "dequantize_tiles"}  # for few rows, and for many
W8A8 = {"quantize_rows"}


@pytest.mark.parametrize(
    ("format_name", "capability", "kernels"),
    [
        ("awq", A100, WEIGHT_ONLY),
        ("gptq in act-order", L4, WEIGHT_ONLY),
        ("compressed w4a16", H100, WEIGHT_ONLY),
        ("compressed w8a16 with zeros", A100, WEIGHT_ONLY),
        ("compressed fp8 by channel", A100, WEIGHT_ONLY),  # which has no fp8 matmul
        ("compressed fp8 by channel", H100, W8A8),
        ("compressed w8a8", A100, W8A8 | {"multiply_tiles"}),
        ("compressed nvfp4", A100, WEIGHT_ONLY),
    ],
    ids=["awq", "gptq", "w4a16", "w8a16", "fp8-sm_80", "fp8-sm_90", "w8a8", "nvfp4"],
)
def test_a_checkpoint_agrees_with_float32(zoo, format_name, capability, kernels):
    path, twin = quantized(zoo.path(**SIZES), format_name)
    job = run_job(path, text_requests("llama"), DENSE | kernels, gpu={"capability": capability})
    assert job.info.batch_invariant
    assert_agrees_with_float32(job, twin, COARSE if "fp8" in format_name and kernels >= W8A8 else BFLOAT16)


def test_verify_measures_the_w8a8_matmuls_that_auto_chooses_against_the_exact_engine(zoo):
    checkpoint = Checkpoint(quantized(zoo.path(**SIZES, num_hidden_layers=1), "compressed fp8 by channel")[0])
    settings = EngineSettings(checkpoint, checkpoint, max_sequences=4, speculation="never", kernels="torch")
    with simulated_gpu():
        found = verify(settings, Hardware(CUDA), text_requests("llama")[2:4])
    assert (found.engine.dtype, describe(found, "")[1]) == ("bfloat16", True)
    assert found.loss.expected_rise > 0


def test_fp8_by_block_agrees_with_float32(zoo, monkeypatch):
    monkeypatch.setitem(FORMATS, "real blocks", fp8_format((128, 128), weight_block_size=[128, 128]))
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.07}
    path, twin = quantized(zoo.path(**SMALL | sizes), "real blocks")
    job = run_job(path, text_requests("llama"), DENSE | W8A8 | {"multiply_tiles"})
    assert_agrees_with_float32(job, twin, COARSE)


@pytest.mark.parametrize(
    ("family", "sizes", "format_name", "kernels"),
    [
        ("gpt_oss", {"num_local_experts": 2}, "mxfp4", ATTENTION),
        ("qwen3_moe", {"num_experts": 2}, "awq", FUSED),
        ("qwen3_moe", {"num_experts": 2}, "modelopt fp8 and nvfp4", FUSED),
    ],
    ids=["mxfp4", "awq", "modelopt"],
)
def test_quantized_experts_agree_with_float32(zoo, family, sizes, format_name, kernels):
    path, twin = quantized(zoo.path(family, **SIZES, **sizes), format_name)
    assert_agrees_with_float32(run_job(path, text_requests(family), kernels | EXPERTS), twin)


def test_fp8_at_load_stays_near_float32(zoo):
    path = zoo.path("qwen2", **SIZES)
    job = run_job(path, text_requests("qwen2"), DENSE | W8A8, gpu={"capability": L4}, dtype="fp8")
    assert (job.info.dtype, job.gpu.matmuls["_scaled_mm"] > 0) == ("fp8", True)
    assert_agrees_with_float32(job, path, COARSE)


@pytest.mark.parametrize(
    ("dtype", "kernels", "warning"),
    [("int8", W8A8 | {"multiply_tiles"}, None), ("fp8", WEIGHT_ONLY, "is no faster")],
    ids=["int8", "fp8"],
)
def test_weights_quantized_at_load_run_on_the_kernels_of_such_checkpoints(zoo, dtype, kernels, warning):
    """An A100 has no fp8 matmul, so it dequantizes."""
    options = {"gpu": {"capability": A100}, "dtype": dtype, "warning": warning}
    job = run_without_arithmetic(zoo.path("qwen2", **SIZES), text_requests("qwen2"), DENSE | kernels, **options)
    assert (job.info.dtype, job.gpu.matmuls["_scaled_mm"]) == (dtype, 0)

"""Quantized checkpoints, and weights that are quantized as they load. The oracle is the dequantized model."""

import pytest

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
    text_requests,
)
from tests.support.quantized import FORMATS, fp8_format, quantized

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
    ],
    ids=["awq", "gptq", "w4a16", "w8a16", "fp8-sm_80", "fp8-sm_90", "w8a8"],
)
def test_a_checkpoint_agrees_with_float32(zoo, format_name, capability, kernels):
    path, twin = quantized(zoo.path(**SIZES), format_name)
    job = run_job(path, text_requests("llama"), DENSE | kernels, gpu={"capability": capability})
    assert job.info.batch_invariant
    assert_agrees_with_float32(job, twin, COARSE if "fp8" in format_name and kernels >= W8A8 else BFLOAT16)


def test_fp8_by_block_agrees_with_float32(zoo, monkeypatch):
    monkeypatch.setitem(FORMATS, "real blocks", fp8_format((128, 128), weight_block_size=[128, 128]))
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.07}
    path, twin = quantized(zoo.path(**SMALL | sizes), "real blocks")
    job = run_job(path, text_requests("llama"), DENSE | W8A8 | {"multiply_tiles"})
    assert_agrees_with_float32(job, twin, COARSE)


@pytest.mark.parametrize(
    ("family", "sizes", "format_name", "kernels"),
    [("gpt_oss", {"num_local_experts": 2}, "mxfp4", ATTENTION), ("qwen3_moe", {"num_experts": 2}, "awq", FUSED)],
    ids=["mxfp4", "awq"],
)
def test_quantized_experts_agree_with_float32(zoo, family, sizes, format_name, kernels):
    path, twin = quantized(zoo.path(family, **SIZES, **sizes), format_name)
    assert_agrees_with_float32(run_job(path, text_requests(family), kernels | EXPERTS), twin)


@pytest.mark.parametrize(("dtype", "capability"), [("int8", A100), ("fp8", L4)])
def test_weights_quantized_at_load_stay_near_float32(zoo, dtype, capability):
    path = zoo.path("qwen2", **SIZES)
    job = run_job(path, text_requests("qwen2"), DENSE | W8A8, gpu={"capability": capability}, dtype=dtype)
    assert (job.info.dtype, job.gpu.matmuls["_scaled_mm"] > 0) == (dtype, dtype == "fp8")
    assert_agrees_with_float32(job, path, COARSE if dtype == "fp8" else BFLOAT16)


def test_fp8_at_load_is_dequantized_in_the_matmul_where_a_gpu_has_no_fp8(zoo):
    path, options = zoo.path(**SIZES), {"gpu": {"capability": A100}, "dtype": "fp8", "warning": "is no faster"}
    job = run_job(path, text_requests("llama"), DENSE | WEIGHT_ONLY, **options)
    assert job.info.batch_invariant
    assert_agrees_with_float32(job, path, COARSE)

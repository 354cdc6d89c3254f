"""Every quantized format, on each way of running a model. The oracle is the dequantized model in plain transformers."""

import pytest

from tests.models.running import assert_logits_are_the_oracles, load
from tests.support.engines import answers, family_requests, make_engine, random_tokens
from tests.support.oracle import greedy
from tests.support.quantized import FORMATS, quantized
from workers.models.fused import FusedRunner

ROWS = [random_tokens(11, 1), random_tokens(3, 2)]
DENSE_FORMATS = [name for name in FORMATS if name != "mxfp4"]
SIZES = {"gpt_oss": {"intermediate_size": 96}}  # MXFP4 has whole groups


@pytest.mark.parametrize("format_name", DENSE_FORMATS)
def test_a_dense_model_is_fused_and_keeps_its_bits(zoo, format_name):
    path, twin = quantized(zoo.path("qwen2"), format_name)
    runner, warnings = load(path)
    assert (type(runner), runner.attention, runner.is_batch_invariant) == (FusedRunner, "cpu-kernel", True)
    assert (warnings, runner.weights, runner.dtype) == ([], FORMATS[format_name].name, "float32")
    assert_logits_are_the_oracles(runner, twin, ROWS, chunk=9)


@pytest.mark.parametrize(
    ("family", "format_name"),
    [
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", "fp8 by block"),  # experts that are stored together, and transposed
        ("qwen3_moe", "fp8 by block"),
        ("qwen3_moe", "gptq in act-order"),
        ("qwen2_moe", "compressed w4a16 with zeros"),
        ("mixtral", "fp8 by tensor"),
        ("mixtral", "awq"),
        ("qwen3_next", "compressed mixed"),
        ("qwen3_5_text", "compressed fp8 by channel"),
        ("phi3", "gptq in act-order"),
        ("mamba", "compressed w8a8"),
        ("t5", "compressed w4a16"),
        ("whisper", "compressed w4a16"),
        ("llama4_text", "fbgemm fp8"),
    ],
)
def test_other_families_give_the_oracles_tokens(zoo, family, format_name):
    path, twin = quantized(zoo.path(family, **SIZES.get(family, {})), format_name)
    requests = family_requests(family, max_new_tokens=4)
    expected = [greedy(twin, row.prompt, 4, source=next(iter(row.sources), None)) for row in requests]
    assert answers(make_engine(path, chunk_tokens=17), requests) == expected

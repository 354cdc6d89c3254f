"""Every family and quantized format as a job on a GPU runs it, against uncached transformers in float32.

`make gpu-check` makes a table of the properties that these tests record. One case of each kind also runs on the CPU.
"""

import pytest
import torch

from tests.support.engines import family_requests, outcomes
from tests.support.families import FAMILIES, FUSED_DENSE, FUSED_WITH_EXPERTS, PATHS
from tests.support.oracle import all_logits
from tests.support.quantized import FORMATS, quantized
from tests.support.vision import VISION_FAMILIES, image_request, mixed_rows, plain_logprobs, vision_model
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.models.runners.fused import FusedRunner
from workers.protocol.engine import Checkpoint, EngineSettings

# The zoo's usual weights are so large that they amplify the rounding of bfloat16.
MILD = {"initializer_range": 0.1}
DECODING = {"max_new_tokens": 8, "temperature": 1.0, "logprobs": True}
# Limits on the mean error of a token's log-probability. On a CPU, bfloat16 gives about 0.01, or 0.03 where a rounded
# router picks another expert. W8A8 in fp8 gives 0.06, and one wrong token at the start of the prompt 0.3.
MAX_ERROR, MAX_W8A8_ERROR = 0.08, 0.15
QUANTIZED = [
    *(("qwen2", name) for name in FORMATS if name != "mxfp4"),
    ("gpt_oss", "mxfp4"),
    ("qwen3_moe", "fp8 by block"),
    ("qwen3_moe", "gptq in act-order"),
    ("mixtral", "awq"),
]


def cases(all_cases, on_cpu):
    return [*(pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in all_cases), ("cpu", *on_cpu)]


@pytest.mark.parametrize(("device", "family"), cases(zip(FAMILIES), on_cpu=["llama"]))
def test_a_family_of_text_models(zoo, record_property, device, family):
    path = zoo.path(family, **MILD)
    check(record_property, family, family, device, path, *text_rows(family, path))


@pytest.mark.parametrize(("device", "family"), cases(zip(VISION_FAMILIES), on_cpu=["qwen2_vl"]))
def test_a_family_that_takes_images(zoo, record_property, device, family):
    path, rows = vision_model(zoo, family, **MILD), mixed_rows()
    requests = [image_request(path, row, parts, **DECODING) for row, parts in enumerate(rows)]

    def oracle(request, answer):
        return plain_logprobs(path, rows[request.row], answer)

    check(record_property, f"{family}, with images", family, device, path, requests, oracle, with_images=True)


@pytest.mark.parametrize(("device", "family", "format_name"), cases(QUANTIZED, on_cpu=["qwen2", "awq"]))
def test_a_quantized_checkpoint(zoo, record_property, device, family, format_name):
    path, twin = quantized(zoo.path(family, **MILD, intermediate_size=96), format_name)
    info = check(record_property, f"{family}, {format_name}", family, device, path, *text_rows(family, twin))
    assert info.weights == FORMATS[format_name].name


def text_rows(family, path):
    """The requests, and a function that gives the oracle's log-probabilities before each token of an answer."""

    def oracle(request, answer):
        logits = all_logits(path, [*request.prompt, *answer[:-1]], next(iter(request.encoder_inputs), None))
        return logits[-len(answer) :].log_softmax(-1)

    return family_requests(family, **DECODING), oracle


def check(record, name, family, device, path, requests, oracle, **settings):
    """Records all that it finds before it asserts anything, so that the table shows a failing case too."""
    record("model", name)
    is_gpu, checkpoint, warnings = device == "cuda", Checkpoint(path), []
    hardware = Hardware(torch.device("cuda", 0) if is_gpu else torch.device("cpu"))
    # Many test processes share the GPU, so the KV cache is small.
    settings |= {"cache_bytes": 16 << 20, "dtype": "auto" if is_gpu else "bfloat16"}
    engine, info = build_engine(EngineSettings(checkpoint, checkpoint, **settings), hardware, warnings)
    is_fused = isinstance(engine.runner, FusedRunner)
    record("path", info.model_path + (", fused" if is_fused else ""))
    record("kernels", info.attention)
    record("dtype", info.dtype)

    together = outcomes(engine, requests)
    errors = torch.cat(
        [
            oracle(request, sample.tokens)[range(len(sample.tokens)), sample.tokens] - torch.tensor(sample.logprobs)
            for request, (sample,) in zip(requests, together, strict=True)
        ]
    ).abs()
    record("mean error", f"{errors.mean():.4f}")
    record("largest error", f"{errors.max():.4f}")

    alone = together
    if info.batch_invariant:
        alone = []
        for request in requests:
            engine.reset()
            alone += outcomes(engine, [request])
    record("batch invariant", "not claimed" if not info.batch_invariant else "yes" if alone == together else "NO")

    assert warnings == []
    assert info.model_path == PATHS.get(family, "flat")
    assert errors.mean() < (MAX_W8A8_ERROR if info.dtype in ("int8", "fp8") else MAX_ERROR)
    assert alone == together
    assert is_fused or family not in FUSED_DENSE + FUSED_WITH_EXPERTS
    if is_gpu:
        assert info.attention.startswith("triton") or info.model_path != "flat"
        assert info.attention == "triton+graphs" or not is_fused
        assert info.batch_invariant or family not in FUSED_DENSE
    return info

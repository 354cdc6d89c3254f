import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.engines import family_requests, generate, make_engine, mixed_prompts, outcomes
from tests.support.oracle import all_logits, greedy
from workers.checkpoints.config import check_supported, context_length
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.kernels.cpu import attention as cpu_attention
from workers.kernels.cpu.library import load_library
from workers.protocol.engine import Checkpoint, EngineSettings, SetupError
from workers.verification import verify


def build(path, **settings):
    return build_engine(EngineSettings(Checkpoint(path), Checkpoint(path), **settings), Hardware(torch.device("cpu")))


@pytest.mark.parametrize("model_type", ["led", "deepseek_v32", "vit"])
def test_uncovered_models_are_refused_from_their_config(model_type):
    with pytest.raises(SetupError, match=f"some/name .model type '{model_type}'. is not supported"):
        check_supported("some/name", AutoConfig.for_model(model_type))


def test_a_model_that_no_path_runs_rightly_is_refused_at_load(zoo):
    with pytest.raises(SetupError, match=r"'bert'.*neither causal"):
        build(zoo.path("bert", intermediate_size=8))


def test_longrope_is_limited_to_where_rows_do_not_affect_each_other():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = AutoConfig.for_model(
        "phi3", max_position_embeddings=8192, original_max_position_embeddings=512, rope_parameters=rope
    )
    assert context_length(config) == 512


@pytest.mark.parametrize(("fault", "warning"), [("wrong kernel", "logits differ"), ("no compiler", "install gcc")])
def test_it_steps_down_to_torch_and_says_why(zoo, monkeypatch, fault, warning):
    if fault == "wrong kernel":
        monkeypatch.setattr(cpu_attention, "NO_WINDOW", 4)
    else:
        monkeypatch.setenv("CC", "no-such-compiler")
        load_library.cache_clear()
    engine, info = build(zoo.path("qwen2"))
    assert info.attention == "torch"
    assert warning in info.warnings[0]
    prompts = mixed_prompts()
    assert generate(engine, prompts, max_new_tokens=20) == [greedy(zoo.path("qwen2"), p, 20) for p in prompts]


@pytest.mark.parametrize(
    ("damage", "message"),
    [("missing", "such as lm_head.weight"), ("shape", "such as lm_head.weight"), ("cut", "cannot load the weights")],
)
def test_damaged_weights_are_refused(zoo, tmp_path, damage, message):
    path = shutil.copytree(zoo.path(), tmp_path / "model") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    head = weights.pop("lm_head.weight")
    save_file(weights | ({"lm_head.weight": head[:5]} if damage == "shape" else {}), path)
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(SetupError, match=message):
        build(str(path.parent))


@pytest.mark.parametrize(("cache_bytes", "advice"), [(100, "raise engine.cache_memory"), (1 << 50, "lower it")])
def test_an_impossible_cache_size_is_refused(zoo, cache_bytes, advice):
    with pytest.raises(SetupError, match=advice):
        make_engine(zoo.path(), cache_bytes=cache_bytes)


def mean_logprob_error(engine, path, family):
    requests, gaps = family_requests(family, max_new_tokens=6, logprobs=True), []
    for request, (sample,) in zip(requests, outcomes(engine, requests), strict=True):
        logits = all_logits(path, [*request.prompt, *sample.tokens[:-1]], next(iter(request.encoder_inputs), None))
        gaps += (logits[-6:].log_softmax(-1)[range(6), sample.tokens] - torch.tensor(sample.logprobs)).abs().tolist()
    return sum(gaps) / len(gaps)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_5_text", "mamba", "t5", "whisper", "bloom"])
def test_int8_weights_run_on_the_c_kernels_and_stay_near_the_exact_model(zoo, family):
    engine, info = build(zoo.path(family), dtype="int8", cache_bytes=8 << 20, speculation="never")
    assert (info.dtype, info.warnings) == ("int8", ())
    assert 1e-4 < mean_logprob_error(engine, zoo.path(family), family) < 0.2


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fp8_weights_stay_near_the_exact_model_and_are_said_to_be_no_faster_here(zoo, family):
    engine, info = build(zoo.path(family), dtype="fp8", cache_bytes=8 << 20, speculation="never")
    (warning,) = info.warnings
    assert (info.dtype, info.attention) == ("fp8", "cpu-kernel")
    assert "no faster" in warning
    assert 1e-3 < mean_logprob_error(engine, zoo.path(family), family) < 0.5


def test_verify_measures_what_fp8_costs_against_the_exact_model(zoo):
    settings = EngineSettings(Checkpoint(zoo.path()), Checkpoint(zoo.path()), dtype="fp8", speculation="never")
    found = verify(settings, Hardware(torch.device("cpu")), family_requests("llama", max_new_tokens=10))
    assert found.engine.dtype == "float32"
    assert 1e-3 < found.loss.expected_rise < 0.2

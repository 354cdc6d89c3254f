import importlib
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.cached_engines import cached_engine
from tests.support.engines import family_requests, generate, make_engine, mixed_prompts, outcomes
from tests.support.oracle import all_logits, greedy
from tests.support.running import load
from workers.checkpoints.config import cached_values_per_token, check_supported
from workers.checks import kernels as checks
from workers.engine.build import build_engine, run_fullest_steps
from workers.engine.hardware import Hardware
from workers.kernels.cpu import attention as cpu_attention
from workers.kernels.cpu.library import load_library
from workers.kernels.sampler import TorchSampler
from workers.models.weights import load as weight_loading
from workers.models.weights.load import WeightConfig, load_model, use_tested_defaults
from workers.protocol.engine import Checkpoint, EngineSettings, SetupError


def build(path, **settings):
    settings = {"dtype": "float32", **settings}
    return build_engine(EngineSettings(Checkpoint(path), Checkpoint(path), **settings), Hardware(torch.device("cpu")))


@pytest.mark.parametrize("model_type", ["led", "deepseek_v32", "vit", "rwkv"])
def test_uncovered_models_are_refused_from_their_config(model_type):
    with pytest.raises(SetupError, match=f"some/name .model type '{model_type}'. is not supported"):
        check_supported("some/name", AutoConfig.for_model(model_type))


@pytest.mark.slow
def test_a_model_that_no_path_runs_rightly_is_refused_at_load(zoo):
    with pytest.raises(SetupError, match=r"'bert'.*neither causal"):
        build(zoo.path("bert", intermediate_size=8))


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "gemma3n_text", "gemma4_text", "falcon_h1", "lfm2"])
def test_the_config_tells_the_size_of_the_kv_cache(zoo, family):
    path = zoo.path(family)
    layers = cached_engine(path).runner.layout.layers
    held = sum(layer.num_kv_heads * (layer.key_dim + layer.value_dim) for layer in layers)
    assert held == cached_values_per_token(AutoConfig.from_pretrained(path))


def test_deepseek_v3_caches_70_kb_a_token():
    assert cached_values_per_token(AutoConfig.for_model("deepseek_v3")) * torch.bfloat16.itemsize == 70_272


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_the_latent_is_cached_under_w8a8_matmuls_too(zoo, quantization):
    runner, warnings = load(zoo.path("deepseek_v3", first_k_dense_replace=2), quantization=quantization)
    assert [layer.is_latent for layer in runner.attention_layers] == [True, True]
    assert "a faster way failed" not in str(warnings)


@pytest.mark.parametrize(("fault", "warning"), [("wrong kernel", "logits differ"), ("no compiler", "install gcc")])
@pytest.mark.slow
def test_it_steps_down_to_torch_and_says_why(zoo, monkeypatch, fault, warning):
    if fault == "wrong kernel":
        monkeypatch.setattr(cpu_attention, "NO_WINDOW", 4)
    else:
        monkeypatch.setenv("CC", "no-such-compiler")
        load_library.cache_clear()
    engine, info = build(zoo.path("qwen2"))
    assert (info.attention, info.batch_invariant) == ("torch", False)
    assert warning in info.warnings[0]
    prompts = mixed_prompts()
    assert generate(engine, prompts, max_new_tokens=20) == [greedy(zoo.path("qwen2"), p, 20) for p in prompts]


def test_torch_kernels_can_be_asked_for_on_a_cpu_and_promise_no_batch_invariance(zoo, monkeypatch):
    monkeypatch.setattr("workers.checks.model.Probe.is_batch_invariant", lambda *_: True)  # as it may be, by luck
    monkeypatch.setattr("workers.loading._check_attention", lambda *_: True)
    monkeypatch.setattr(checks, "SAMPLER_KERNELS", None)
    engine, info = build(zoo.path(), kernels="torch", speculation="never")
    assert (info.attention, info.kernels, info.warnings) == ("torch", "torch", ())
    assert not engine.runner.is_batch_invariant
    prompts = mixed_prompts()
    assert generate(engine, prompts, max_new_tokens=5) == [greedy(zoo.path(), prompt, 5) for prompt in prompts]


def test_the_torch_sampler_promises_no_batch_invariance(zoo, monkeypatch):
    assert build(zoo.path(), speculation="never")[1].batch_invariant
    monkeypatch.setattr("workers.engine.build.load_sampler", lambda *_: TorchSampler())
    assert not build(zoo.path(), speculation="never")[1].batch_invariant


def test_optional_kernel_packages_and_tf32_are_kept_out(tmp_path, monkeypatch):
    (tmp_path / "fla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    use_tested_defaults()
    with pytest.raises(ImportError):
        importlib.import_module("fla")
    del sys.modules["fla"]
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, False)


@pytest.mark.parametrize("has_assistant", [False, True])
def test_the_trial_that_sizes_the_kv_cache_has_full_drafts_and_scores(zoo, monkeypatch, has_assistant):
    assistant = zoo.path(blur=0.1) if has_assistant else None
    engine = make_engine(zoo.path(), assistant, speculation="always", draft_tokens=3, max_sequences=8, chunk_tokens=64)
    steps, run = set(), engine.runner.run

    def watched(storage, batch, num_logits, *rest):
        steps.add((len(batch.tokens), num_logits.sum()))
        return run(storage, batch, num_logits, *rest)

    monkeypatch.setattr(engine.runner, "run", watched)
    run_fullest_steps(engine, 3)
    assert {(64, 8), (32, 32)} <= steps  # prompts; a draft for every row
    assert max(num_logits for _, num_logits in steps) >= 63


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral", "mamba", "bloom"])
def test_quantizing_while_reading_gives_the_model_that_quantizing_afterwards_does(zoo, monkeypatch, family):
    arguments = Checkpoint(zoo.path(family)), WeightConfig(torch.device("cpu"), torch.bfloat16, "int8")
    found = load_model(*arguments)[0].state_dict()
    monkeypatch.setattr(weight_loading, "_placer", lambda *_, **__: None)
    torch.testing.assert_close(found, load_model(*arguments)[0].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["auto", "int8"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [("missing", "such as lm_head.weight"), ("shape", "such as lm_head.weight"), ("cut", "cannot load the weights")],
)
def test_damaged_weights_are_refused(zoo, tmp_path, damage, message, dtype):
    path = shutil.copytree(zoo.path(), tmp_path / "model") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    head = weights.pop("lm_head.weight")
    save_file(weights | ({"lm_head.weight": head[:5]} if damage == "shape" else {}), path)
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(SetupError, match=message):
        build(str(path.parent), dtype=dtype)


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

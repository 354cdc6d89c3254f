import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.engines import family_requests, generate, make_engine, mixed_prompts, outcomes
from tests.support.oracle import all_logits, greedy
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.kernels.cpu import attention as cpu_attention
from workers.kernels.cpu.library import load_library
from workers.kernels.cpu.rotary import RotaryAttention
from workers.kernels.plan import FlatBatch
from workers.messages import Checkpoint, EngineSettings, SetupError
from workers.models import flat
from workers.models.support import check_supported, context_length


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_probe_passes_right_positions_and_rejects_wrong_ones(zoo, monkeypatch, dtype):
    runner = make_engine(zoo.path(), dtype=dtype).runner
    assert (runner.path, runner.layout.dtype) == ("flat", getattr(torch, dtype))

    def positions_of_the_flat_batch(segments):
        batch = FlatBatch(segments)
        plan = batch.plan(0)
        batch.plan, batch.positions = lambda _: plan, list(range(len(batch.tokens)))
        return batch

    monkeypatch.setattr(flat, "FlatBatch", positions_of_the_flat_batch)
    _, info = build(zoo.path(), dtype=dtype)
    assert info.model_path == "padded"
    assert "differ from an uncached forward" in info.warnings[0]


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


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_5_text", "mamba", "t5", "whisper", "bloom"])
def test_int8_weights_run_on_the_c_kernels_and_stay_near_the_exact_model(zoo, family):
    engine, info = build(zoo.path(family), dtype="int8", cache_bytes=8 << 20, speculation="never")
    assert (info.dtype, info.warnings) == ("int8", ())
    requests, gaps = family_requests(family, max_new_tokens=6, logprobs=True), []
    for request, (sample,) in zip(requests, outcomes(engine, requests), strict=True):
        logits = all_logits(zoo.path(family), [*request.prompt, *sample.tokens[:-1]], next(iter(request.sources), None))
        gaps += (logits[-6:].log_softmax(-1)[range(6), sample.tokens] - torch.tensor(sample.logprobs)).abs().tolist()
    assert 1e-4 < sum(gaps) / len(gaps) < 0.2


@pytest.mark.parametrize(
    ("family", "keys", "is_fused"),
    [
        ("llama", {}, True),
        ("qwen2", {}, True),
        ("qwen3", {}, False),  # normalises queries and keys
        ("olmo", {"intermediate_size": 32, "clip_qkv": 50.0}, False),  # at a size that the probe does not reach
        ("helium", {"intermediate_size": 32, "head_dim": 16, "num_key_value_heads": 4}, False),  # rotates neighbours
    ],
)
def test_only_plain_attention_blocks_are_fused(zoo, family, keys, is_fused):
    model = make_engine(zoo.path(family, **keys)).runner._model
    assert any(isinstance(module, RotaryAttention) for module in model.modules()) == is_fused

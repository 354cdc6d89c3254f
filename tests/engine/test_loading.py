import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.engines import generate, make_engine, mixed_prompts
from tests.support.oracle import greedy
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.kernels.cpu import attention as cpu_attention
from workers.kernels.cpu.library import load_library
from workers.kernels.plan import plan_attention
from workers.messages import Checkpoint, EngineSettings, SetupError
from workers.models import runner
from workers.models.support import check_supported, context_length


def build(path):
    return build_engine(EngineSettings(Checkpoint(path), Checkpoint(path)), Hardware(torch.device("cpu")))


@pytest.mark.parametrize("model_type", ["t5", "whisper", "mamba2", "qwen3_next", "bloom", "mpt", "llama4_text", "vit"])
def test_uncovered_models_are_refused_from_their_config(model_type):
    with pytest.raises(SetupError, match=f"some/name .model type '{model_type}'. is not supported"):
        check_supported("some/name", AutoConfig.for_model(model_type))


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [("gemma2", {"num_key_value_heads": 2}, "soft-capped"), ("bert", {"intermediate_size": 8}, "neither causal")],
)
def test_uncovered_attention_is_refused_at_load(zoo, family, options, reason):
    with pytest.raises(SetupError, match=f"'{family}'.*{reason}"):
        build(zoo.path(family, **options))


def test_longrope_is_limited_to_where_rows_do_not_affect_each_other():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = AutoConfig.for_model(
        "phi3", max_position_embeddings=8192, original_max_position_embeddings=512, rope_parameters=rope
    )
    assert context_length(config) == 512


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_probe_passes_right_positions_and_refuses_wrong_ones(zoo, monkeypatch, dtype):
    assert make_engine(zoo.path(), dtype=dtype).runner.layout.dtype == getattr(torch, dtype)

    def positions_of_the_flat_batch(segments):
        plan = plan_attention(segments)
        plan.positions = [position + 3 * index for index, position in enumerate(plan.positions)]
        return plan

    monkeypatch.setattr(runner, "plan_attention", positions_of_the_flat_batch)
    with pytest.raises(SetupError, match="differ from an uncached forward"):
        make_engine(zoo.path(), dtype=dtype)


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


@pytest.mark.parametrize(("cache_bytes", "advice"), [(100, "raise it"), (1 << 50, "lower it")])
def test_an_impossible_cache_size_is_refused(zoo, cache_bytes, advice):
    with pytest.raises(SetupError, match=advice):
        make_engine(zoo.path(), cache_bytes=cache_bytes)

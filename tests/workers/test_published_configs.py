"""What published configs have that transformers' defaults lack, through `benchmarks.architectures published`."""

import json

import pytest

from benchmarks.architectures.published import check
from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from tests.support.engines import generate
from tests.support.oracle import greedy
from tests.support.quantized import copy_with
from tests.workers.models.weights.test_checkpoints import PROMPTS, build

GEMMA_4 = {
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "max_position_embeddings": 256,
}
GEMMA_4_MIXTURE = GEMMA_4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
NEMOTRON = {
    "model_type": "nemotron_h",
    "vocab_size": 131_072,
    "hidden_size": 8192,
    "intermediate_size": 5120,
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*-",
    "num_attention_heads": 64,
    "num_key_value_heads": 2,
    "mamba_num_heads": 256,
    "n_groups": 8,
    "time_step_limit": [0.0, 1e308],
    "max_position_embeddings": 256,
}


def verdict(settings, folder):
    (file := folder / "some_config.json").write_text(json.dumps(settings))
    return check(file)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}, id="small Gemma 4"),
        pytest.param(GEMMA_4_MIXTURE, id="large Gemma 4"),
        pytest.param(NEMOTRON, id="a time step limit beyond float32"),
    ],
)
def test_it_runs_flat_and_agrees_with_transformers(settings, tmp_path):
    found = verdict(settings, tmp_path)
    assert found.kind == "agrees", found.detail


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "mimo"}, "model type 'mimo' is not supported"),
        ({"model_type": "step3p7", "vocab_size": 1000}, "has no text_config"),
        ({"model_type": "deepseek_v32", "quantization_config": {"quant_method": "other"}}, "sparse attention"),
    ],
)
def test_the_driver_refuses_it_and_names_the_cause(settings, reason, tmp_path):
    found = verdict(settings, tmp_path)
    assert found.kind == "refused"
    assert reason in found.detail


def test_kimi_runs_its_own_tokenizer_and_transformers_model(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    original, folder = zoo.path("deepseek_v3"), tmp_path / "kimi"
    copy_with(original, folder)
    (folder / "own.py").write_text("import transformers\nclass Own(transformers.PreTrainedTokenizerFast): ...")
    absent = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    changes = {
        "config.json": {"model_type": "kimi_k2", "auto_map": absent},
        "tokenizer_config.json": {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))

    assert type(resolve_models(ModelSpec(name=folder, trust_remote_code=True)).tokenizer).__name__ == "Own"
    engine, info = build(name=folder, trust_remote_code=True)
    assert (info.model_path, engine.runner.attention_layers[0].is_latent) == ("flat", True)
    assert generate(engine, PROMPTS[:2], max_new_tokens=4) == [greedy(original, prompt, 4) for prompt in PROMPTS[:2]]

"""The checks compare with float32, so that they never prefer a path that 16 bits have spoiled."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.engines import random_tokens
from tests.support.oracle import all_logits
from tests.support.running import CPU, cache_for, load, run_in_chunks
from workers import loading
from workers.kernels.compare import relative_error
from workers.models.reference import in_float32, plain_logits
from workers.models.runners.fused import FusedRunner
from workers.models.weights.load import WeightConfig, load_model
from workers.protocol.engine import Checkpoint, SetupError
from workers.verification.reference import load_reference

ROW = random_tokens(60)
BFLOAT16 = WeightConfig(CPU, torch.bfloat16)
NEAR = 0.06  # three times what rounding does to a healthy model


@pytest.fixture(scope="module")
def large_biases(zoo, tmp_path_factory):
    """As in Qwen2. They sit on the slowest rotary pair, so they add nearly the same to all scores, and are harmless."""
    plain = zoo.path("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    file = shutil.copytree(plain, tmp_path_factory.mktemp("qwen2") / "model") / "model.safetensors"
    weights = {name: weight.bfloat16().float() for name, weight in load_file(file).items()}
    for part, size in (("q", 64), ("k", 256)):
        weights[f"model.layers.0.self_attn.{part}_proj.weight"][7::8] = 0
        weights[f"model.layers.0.self_attn.{part}_proj.bias"][7::16] = size
    save_file(weights, file, {"format": "pt"})
    path = str(file.parent)
    eager = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16, attn_implementation="eager")
    assert error_of(plain_logits(eager, ROW, None, None), path) > 0.3
    return path


def error_of(logits, path):
    return relative_error(logits.detach()[None], all_logits(path, ROW)[None])


def runner_error(runner, path):
    return error_of(run_in_chunks(runner, cache_for(runner), [ROW], 25)[0], path)


def test_the_path_that_is_chosen_is_near_float32(large_biases):
    assert runner_error(load(large_biases, torch.bfloat16)[0], large_biases) < NEAR


def test_the_padded_path_is_near_float32(large_biases, monkeypatch):
    monkeypatch.setattr(loading, "possible_paths", lambda *_: ["padded"])
    runner, warnings = load(large_biases, torch.bfloat16)
    assert warnings == []
    assert runner_error(runner, large_biases) < NEAR


def test_kernels_with_float32_scores_are_accepted(large_biases):
    runner, warnings = load(large_biases, torch.bfloat16)
    assert (type(runner), warnings) == (FusedRunner, [])
    assert runner_error(runner, large_biases) < NEAR


@pytest.mark.slow
def test_a_model_whose_own_attention_fails_in_16_bits_is_refused_with_the_fix(zoo, tmp_path):
    file = shutil.copytree(zoo.path("bloom"), tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    for name, weight in weights.items():
        if "query_key_value" in name:
            weight.view(4, 3, 16, -1)[:, :2, 0] = 256 if name.endswith("bias") else 0  # by head; query, key and value
    save_file(weights, file, {"format": "pt"})
    assert load(str(file.parent))[1] == []
    with pytest.raises(SetupError, match=r"bfloat16 alone moves them by .*; set model.dtype to float32"):
        load(str(file.parent), torch.bfloat16)


def test_verifys_reference_is_near_float32(large_biases):
    model, _ = load_reference(Checkpoint(large_biases), BFLOAT16)
    assert error_of(plain_logits(model, ROW, None, None), large_biases) < NEAR


def test_an_adapter_merges_into_such_a_model(large_biases, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, layers_to_transform=[1])
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(large_biases), config)
    adapted.save_pretrained(tmp_path)
    model, _ = load_model(Checkpoint(large_biases, adapter=Checkpoint(str(tmp_path))), BFLOAT16)
    with torch.no_grad():
        found, expected = (plain_logits(each, ROW, None, None)[None] for each in (model, adapted))
    assert relative_error(found, expected) < NEAR


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "gpt_oss", "qwen3_5_text", "mamba", "bloom"])
@torch.inference_mode()
def test_a_16_bit_model_computes_what_its_float32_copy_does(zoo, monkeypatch, family):
    monkeypatch.setattr("workers.models.reference.MAX_UPCAST_ENTRIES", 1000)
    model, _ = load_model(Checkpoint(zoo.path(family)), BFLOAT16)
    with in_float32(model):
        found = plain_logits(model, ROW, None, None)
    torch.testing.assert_close(found, plain_logits(model.float(), ROW, None, None), atol=1e-4, rtol=1e-4)

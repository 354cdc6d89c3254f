"""Whole models in int16, against an uncached forward in float32."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from jobs.commands.verify import describe
from tests.support.engines import family_requests, make_engine, outcomes, random_tokens, requests_for
from tests.support.heads import headed
from tests.support.oracle import all_logits, plain_model
from tests.support.quantized import quantized
from tests.support.running import cache_for, related_rows, run_in_chunks
from tests.support.vision import image_request, mixed_rows, plain_logprobs, vision_model
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.kernels.compare import relative_error
from workers.loading import load_encoder
from workers.models.reference import plain_logits
from workers.models.weights.load import load_model
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.verification import verify

CPU = Hardware(torch.device("cpu"))


def settings_for(path, **keys):
    return EngineSettings(Checkpoint(path), Checkpoint(path), cache_bytes=4 << 20, speculation="never", **keys)


def in_bfloat16(path, tmp_path):
    target = shutil.copytree(path, tmp_path / "bfloat16")
    plain_model.__wrapped__(path).bfloat16().save_pretrained(target)
    return str(target)


def changed(path, tmp_path, change):
    file = Path(shutil.copytree(path, tmp_path / "changed"), "model.safetensors")
    change(weights := load_file(file))
    save_file(weights, file, {"format": "pt"})
    return str(file.parent)


def assert_near_the_oracle(engine, path, requests):
    for request, samples in zip(requests, outcomes(engine, requests), strict=True):
        for sample in samples:
            logits = all_logits(path, [*request.prompt, *sample.tokens[:-1]], *request.encoder_inputs)
            expected = logits[-len(sample.tokens) :].log_softmax(-1)[range(len(sample.tokens)), sample.tokens]
            torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "family", ["gemma2", "gpt2", "qwen3_moe", "deepseek_v3", "llama4_text", "qwen3_5_text", "t5", "whisper", "bloom"]
)
def test_a_bfloat16_checkpoint_runs_with_beams_and_an_assistant(zoo, tmp_path, family):
    path = in_bfloat16(zoo.path(family), tmp_path)
    engine = make_engine(path, zoo.path(family, blur=0.02), dtype="int16", chunk_tokens=17)
    assert engine.runner.has_int16_matmul
    assert engine.runner.layout.is_int16 == (engine.runner.path == "flat")
    for decoding in ({}, {"num_beams": 3, "n": 2}):
        assert_near_the_oracle(engine, path, family_requests(family, max_new_tokens=5, logprobs=True, **decoding))
    assert engine.counters.draft_tokens


def test_a_bfloat16_checkpoint_is_not_held_in_float32_but_computes_in_it(zoo, tmp_path):
    path, tokens = in_bfloat16(zoo.path("qwen2_moe"), tmp_path), random_tokens(20)
    model, _ = load_model(Checkpoint(path), CPU.weight_config("int16"))
    with torch.inference_mode():
        assert relative_error(plain_logits(model, tokens, None, None), all_logits(path, tokens)) < 1e-5
    large = {name for name, tensor in model.state_dict().items() if tensor.numel() > 1000 and tensor.itemsize > 2}
    assert large == {"model.embed_tokens.weight"}


@pytest.mark.parametrize(("family", "format_name"), [("qwen2", "gptq in act-order"), ("mixtral", "awq")])
def test_a_quantized_checkpoint_runs(zoo, family, format_name):
    path, twin = quantized(zoo.path(family), format_name)
    engine = make_engine(path, dtype="int16")
    assert_near_the_oracle(engine, twin, family_requests(family, max_new_tokens=4, logprobs=True))


def test_a_vision_tower_runs(zoo):
    path, parts = vision_model(zoo, "qwen3_vl"), mixed_rows()[0]
    engine = make_engine(path, dtype="int16", with_images=True)
    ((sample,),) = outcomes(engine, [image_request(path, 0, parts, max_new_tokens=4, logprobs=True)])
    expected = plain_logprobs(path, parts, sample.tokens)[range(4), sample.tokens]
    torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(("family", "cache_dtype"), [("gemma2", "auto"), ("llama", "int8")])
def test_it_is_batch_invariant(zoo, family, cache_dtype):
    path, arithmetic = zoo.path(family), {"dtype": "int16", "cache_dtype": cache_dtype}
    requests = requests_for(related_rows(), max_new_tokens=12, temperature=1, n=2, logprobs=True)
    plain = make_engine(path, max_sequences=2, prefix_sharing=False, **arithmetic)
    assert plain.runner.is_batch_invariant
    assert outcomes(make_engine(path, path, chunk_tokens=11, **arithmetic), requests) == outcomes(plain, requests)


def drown_a_layers_inputs(weights):
    """One huge feature, which the layer ignores, takes all of its inputs' codes."""
    weights["model.layers.1.mlp.up_proj.weight"][3] *= 1e5
    weights["model.layers.1.mlp.down_proj.weight"][:, 3] = 0


def drown_the_keys(weights):
    """A huge feature that adds nothing to any score, as Qwen2's biases nearly do."""
    for name in ("k_proj.weight", "q_proj.weight", "q_proj.bias"):
        weights[f"model.layers.1.self_attn.{name}"][7::8] = 0  # both features of a rotated pair
    weights["model.layers.1.self_attn.k_proj.bias"][7::8] = 1e5


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (
            drown_a_layers_inputs,
            "attention and 2 of its linear layers, such as model.layers.1.mlp.down_proj, in float32",
        ),
        (drown_the_keys, "with attention in float32 and the rest in int16"),
    ],
)
def test_what_int16_does_not_suit_stays_in_float32(zoo, tmp_path, change, warning):
    path, row = changed(zoo.path("qwen2"), tmp_path, change), random_tokens(40)
    engine, info = build_engine(settings_for(path, dtype="int16"), CPU)
    assert (info.dtype, info.batch_invariant, engine.runner.has_int16_matmul) == ("int16", True, True)
    assert warning in info.warnings[0]
    (found,) = run_in_chunks(engine.runner, cache_for(engine.runner), [row], 9)
    assert relative_error(found, all_logits(path, row)) < 5e-3


def test_an_encoder_falls_back_in_the_same_way(zoo, tmp_path):
    def drown(weights):
        weights["encoder.layer.1.intermediate.dense.weight"][3] *= 1e5
        weights["encoder.layer.1.output.dense.weight"][:, 3] = 0

    checkpoint, warnings = Checkpoint(changed(headed(zoo, "bert"), tmp_path, drown), head="embed"), []
    runner = load_encoder(checkpoint, CPU.weight_config("auto"), warnings.append, "auto")
    assert (runner.dtype, runner.path) == ("int16", "flat")
    assert "encoder.layer.1.output.dense" in runner.float32_layers
    assert "in float32 and the rest in int16" in warnings[0]


def drown_the_experts_inputs(weights):
    """Which only the model's own inputs show."""
    weights["model.layers.0.post_attention_layernorm.weight"][3] = 1e5
    for name, weight in weights.items():
        if name.startswith("model.layers.0.mlp.") and "down_proj" not in name:
            weight[:, 3] = 0


@pytest.mark.parametrize(("asked", "dtype"), [("int16", "int16"), ("auto", "float32")])
@pytest.mark.slow
def test_a_model_may_need_float32_throughout(zoo, tmp_path, asked, dtype):
    path, row = changed(zoo.path("qwen3_moe"), tmp_path, drown_the_experts_inputs), random_tokens(40)
    engine, info = build_engine(settings_for(path, dtype=asked), CPU)
    assert (info.dtype, info.weights) == (dtype, "float32")
    assert "runs in float32 on the flat path with cpu-kernel kernels, because" in info.warnings[0]
    (found,) = run_in_chunks(engine.runner, cache_for(engine.runner), [row], 9)
    assert relative_error(found, all_logits(path, row)) < 1e-4


def test_without_the_c_kernels_auto_is_float32_and_int16_says_that_it_is(zoo):
    auto, asked = (
        build_engine(settings_for(zoo.path(), dtype=name, kernels="torch"), CPU)[1] for name in ("auto", "int16")
    )
    assert (auto.dtype, auto.warnings, asked.dtype) == ("float32", (), "int16")
    assert "computes in float32" in asked.warnings[0]


def test_auto_is_int16_and_verify_allows_for_its_rounding(zoo):
    settings, requests = settings_for(zoo.path()), family_requests("llama", max_new_tokens=8)
    verification = verify(settings, CPU, requests)
    text, agrees = describe(verification, "")
    assert agrees
    assert "rows in int16 on cpu" in text
    assert 1e-4 < max(comparison.logprob_error for comparison in verification.comparisons) < 0.02

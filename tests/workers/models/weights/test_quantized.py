"""Every quantized format, on each way of running a model. The oracle is the dequantized model in plain transformers."""

import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from jobs.commands.verify import describe
from tests.support.engines import answers, family_requests, make_engine, outcomes, random_tokens
from tests.support.oracle import all_logits, greedy
from tests.support.quantized import FORMATS, copy_with, quantized
from tests.support.running import CPU, assert_logits_are_the_oracles, cache_for, load, run_in_chunks
from tests.support.simulated_gpu import simulated_gpu
from tests.support.triton_runs import DEVICE
from tests.support.vision import assert_greedy, image_file, image_request, vision_model
from workers.checks.kernels import CheckedKernels
from workers.device import ADA, AMPERE, HOPPER
from workers.engine.hardware import Hardware
from workers.kernels.compare import relative_error
from workers.kernels.gpu import TritonKernels
from workers.loading import load_runner
from workers.models.matching.decoder import match_decoder
from workers.models.matching.swap import swap_experts
from workers.models.runners.fused import FusedRunner
from workers.models.weights.load import WeightConfig, load_model, with_fastest_matmul
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.verification import verify

ROWS = [random_tokens(11, 1), random_tokens(3, 2)]
DENSE_FORMATS = [name for name in FORMATS if name != "mxfp4"]
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48}


def plain(zoo, family, format_name, **sizes):
    """FP4 has whole groups."""
    return zoo.path(
        family, **sizes | ({"intermediate_size": 96} if "fp4" in format_name or family == "gpt_oss" else {})
    )


@pytest.mark.parametrize("format_name", DENSE_FORMATS)
def test_a_dense_model_is_fused_and_keeps_its_bits(zoo, format_name):
    path, twin = quantized(plain(zoo, "qwen2", format_name), format_name)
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
        ("gpt_oss", "modelopt nvfp4"),
        ("gpt_oss", "modelopt fp8"),
        ("qwen3_moe", "gptq in act-order"),
        ("qwen3_moe", "compressed nvfp4"),
        ("qwen3_next", "modelopt fp8 and nvfp4"),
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
        ("deepseek_v3", "fp8 by block"),  # with the matrix that is absorbed
    ],
)
def test_other_families_give_the_oracles_tokens(zoo, family, format_name):
    path, twin = quantized(plain(zoo, family, format_name), format_name)
    requests = family_requests(family, max_new_tokens=4)
    expected = [greedy(twin, row.prompt, 4, source=next(iter(row.encoder_inputs), None)) for row in requests]
    assert answers(make_engine(path, chunk_tokens=17), requests) == expected


@pytest.mark.parametrize(
    ("family", "format_name", "skipped"),
    [
        ("gemma3", "compressed w4a16", "vision"),
        ("mistral3", "fp8 by tensor", None),
        ("qwen3_vl_moe", "fp8 by block", "visual"),
        ("qwen3_5", "awq", "visual|in_proj_[ab]"),
    ],
)
def test_a_model_that_takes_images_answers_with_and_without_its_tower(zoo, family, format_name, skipped):
    path, twin = quantized(vision_model(zoo, family), format_name, skipped)
    for parts in [("Look: ", image_file(0), "What?"), ("No image",)]:
        engine = make_engine(path, with_images=len(parts) > 1)
        ((sample,),) = outcomes(engine, [image_request(twin, 0, parts, max_new_tokens=3, logprobs=True)])
        assert_greedy(twin, parts, sample)


@pytest.mark.parametrize(
    ("family", "skipped", "also"),
    [
        pytest.param("llama", r"0\.self_attn\.v_proj|1\.mlp\.up_proj", None, id="layers that cannot be joined"),
        pytest.param("llama", None, "lm_head", id="the head"),
        pytest.param(
            "qwen3_moe", r"0\.mlp\.experts\.2\.up", r"mlp\.gate\.|embed_tokens", id="what is dequantized at load"
        ),
    ],
)
def test_any_choice_of_layers_may_be_quantized(zoo, family, skipped, also):
    path, twin = quantized(zoo.path(family), "compressed w4a16", skipped, also)
    runner, warnings = load(path)
    assert warnings == []
    assert_logits_are_the_oracles(runner, twin, ROWS, chunk=9)


@pytest.mark.parametrize(
    ("family", "format_name", "skipped"),
    [
        ("gemma4_text", "modelopt nvfp4", r"per_layer|0\.experts"),
        ("gemma4_text", "compressed fp8 by channel", None),
        ("qwen3_vl_moe", "compressed w4a16", "visual"),
        ("llama4_text", "compressed w4a16", None),
    ],
)
def test_experts_may_be_saved_one_by_one_where_the_family_holds_them_together(zoo, family, format_name, skipped):
    if family == "qwen3_vl_moe":
        original = vision_model(zoo, family, moe_intermediate_size=48)
    else:
        original = plain(zoo, family, format_name, **GEMMA_EXPERTS if family == "gemma4_text" else {})
    path, twin = quantized(original, format_name, skipped, by_expert=True)
    assert any(".experts.1.down_proj.weight_scale" in key for key in load_file(Path(path, "model.safetensors")))
    requests = family_requests(family, max_new_tokens=4)
    assert answers(make_engine(path), requests) == answers(make_engine(twin), requests)
    checkpoint = Checkpoint(path)
    settings = EngineSettings(checkpoint, checkpoint, cache_bytes=4 << 20)
    assert describe(verify(settings, Hardware(CPU), requests[:1]), "")[1]
    model, _ = load_model(checkpoint, WeightConfig(CPU, torch.float32))
    assert any(re.search(r"\.1\..*experts\.quantized", name) for name in model.state_dict())


def test_experts_that_were_quantized_in_different_ways_are_dequantized(zoo, tmp_path):
    first, second = (quantized(zoo.path("qwen3_moe"), name) for name in ("compressed w4a16", "compressed w8a8"))
    config, expert = FORMATS["compressed mixed"].config, "experts.1."

    def mixed(index):
        tensors, others = (load_file(Path(paths[index], "model.safetensors")) for paths in (first, second))
        kept = {key: tensor for key, tensor in tensors.items() if expert not in key}
        return kept | {key: tensor for key, tensor in others.items() if expert in key}

    runner, _ = load(copy_with(first[0], tmp_path / "mixed", mixed(0), config))
    assert_logits_are_the_oracles(runner, copy_with(first[1], tmp_path / "twin", mixed(1)), ROWS, chunk=9)


def test_a_checkpoint_may_be_in_several_files(zoo, tmp_path):
    path, twin = quantized(zoo.path("qwen2"), "gptq")
    folder = Path(copy_with(path, tmp_path / "sharded"))
    tensors = load_file(Path(path, "model.safetensors"))
    (folder / "model.safetensors").unlink()
    files = dict(zip(sorted(tensors), itertools.cycle(["a.safetensors", "b.safetensors"])))
    for name in set(files.values()):
        save_file({key: tensor for key, tensor in tensors.items() if files[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert_logits_are_the_oracles(load(str(folder))[0], twin, ROWS, chunk=9)


@pytest.mark.parametrize(
    ("family", "format_name"),
    [
        ("llama", "gptq"),
        ("qwen3_moe", "gptq in act-order"),
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", "modelopt nvfp4"),
        ("qwen3_vl_moe", "fp8 by block"),
    ],
)
def test_no_quantized_weight_is_held_dequantized(zoo, family, format_name):
    original = vision_model(zoo, family) if "_vl" in family else plain(zoo, family, format_name)
    path, twin = quantized(original, format_name)
    model, _ = load_model(Checkpoint(path), WeightConfig(CPU, torch.float32))
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (original, twin))
    num_unquantized = sum(weight.numel() for key, weight in before.items() if torch.equal(weight, after[key]))
    assert sum(weight.numel() for weight in model.parameters()) == num_unquantized
    assert not [
        name for name, buffer in model.named_buffers() if buffer.ndim > 1 and buffer.numel() and "quantized" not in name
    ]


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("family", "format_name"), [("llama", "gptq in act-order"), ("gpt_oss", "mxfp4")])
def test_a_split_model_gives_the_oracles_logits(zoo, family, format_name):
    path, twin = quantized(plain(zoo, family, format_name), format_name)
    with simulated_gpu(num_devices=2):
        weights = WeightConfig(torch.device("cuda", 0), torch.float32, num_devices=2)
        runner = load_runner(Checkpoint(path), weights, pytest.fail, kernels="torch")
        (found,) = run_in_chunks(runner, cache_for(runner), ROWS[:1], 9)
    assert runner.num_devices == 2
    torch.testing.assert_close(found, all_logits(twin, ROWS[0]), atol=1e-3, rtol=1e-3)


def test_tritons_kernels_give_the_oracles_logits(zoo):
    """Without the load probe, which would take the interpreter minutes."""
    path, twin = quantized(zoo.path("qwen3_moe", num_hidden_layers=1), "awq")
    with torch.inference_mode():
        model, _ = load_model(Checkpoint(path), WeightConfig(DEVICE, torch.float32))
        matched = match_decoder(model)
        kernels = CheckedKernels(TritonKernels(), torch.float32, pytest.fail)
        swap_experts(model, kernels)
        runner = FusedRunner(model, matched, kernels)
    assert_logits_are_the_oracles(runner, twin, ROWS[1:], chunk=9)


def test_a_16_bit_dtype_is_what_the_weights_dequantize_to(zoo):
    path, twin = quantized(zoo.path("qwen2"), "awq")
    found, expected = (load(folder, torch.bfloat16)[0] for folder in (path, twin))
    assert (found.dtype, found.weights) == ("bfloat16", "awq-w4a16")
    assert torch.equal(*(run_in_chunks(runner, cache_for(runner), ROWS, 9)[0] for runner in (found, expected)))


@pytest.mark.parametrize(("format_name", "dtype"), [("compressed w8a8", "int8"), ("fp8 by tensor", "fp8")])
def test_an_8_bit_dtype_rounds_the_inputs_too(zoo, format_name, dtype):
    path, twin = quantized(zoo.path("qwen2"), format_name)
    runner, _ = load(path, quantization=dtype)
    (found,) = run_in_chunks(runner, cache_for(runner), ROWS[:1], 9)
    assert (runner.dtype, runner.weights) == (dtype, FORMATS[format_name].name)
    assert 1e-3 < relative_error(found[None], all_logits(twin, ROWS[0])[None]) < 0.3


@pytest.mark.parametrize(
    ("format_name", "capability", "expected"),
    [
        ("fp8 by tensor", ADA, "fp8"),
        ("fp8 by tensor", AMPERE, None),
        ("modelopt fp8", HOPPER, "fp8"),
        ("fp8 by block", HOPPER, None),  # of 48 inputs
        ("compressed w8a8", AMPERE, "int8"),
        ("compressed w8a16 with zeros", HOPPER, None),
    ],
)
def test_auto_means_w8a8_matmuls_where_checkpoint_and_gpu_have_them(
    zoo, monkeypatch, format_name, capability, expected
):
    checkpoint = Checkpoint(quantized(zoo.path("qwen2"), format_name)[0])
    monkeypatch.setattr("workers.device.capability", lambda device: capability)
    auto, named = (
        replace(Hardware(CPU).weight_config(name), device=torch.device("cuda")) for name in ("auto", "float16")
    )
    assert with_fastest_matmul(checkpoint, auto).quantization == expected
    assert with_fastest_matmul(checkpoint, named) == named


@pytest.mark.parametrize(("family", "format_name"), [("mixtral", "modelopt nvfp4"), ("gpt_oss", "mxfp4")])
def test_verify_compares_with_the_dequantized_model(zoo, family, format_name):
    checkpoint = Checkpoint(quantized(plain(zoo, family, format_name), format_name)[0])
    settings = EngineSettings(checkpoint, checkpoint, cache_bytes=4 << 20)
    text, agrees = describe(verify(settings, Hardware(CPU), family_requests(family, max_new_tokens=4)), "")
    assert agrees
    assert "20 of 20" in text

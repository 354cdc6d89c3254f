"""Recurrent layers and experts, through the runners."""

from unittest import mock

import pytest
import torch

from tests.support.engines import generate, make_engine, random_tokens
from tests.support.oracle import all_logits, greedy
from tests.support.running import (
    CUDA,
    assert_logits_are_the_oracles,
    cache_for,
    load,
    related_rows,
    run_in_chunks,
    with_slow_decay,
)
from tests.support.simulated_gpu import simulated_gpu
from workers.checks.doctor import kernel_checks
from workers.kernels.cpu import CpuKernels
from workers.kernels.cpu.delta_net import CpuDeltaRule
from workers.kernels.cpu.library import load_library
from workers.kernels.experts import torch_experts
from workers.kernels.gpu import TritonKernels

# Triton's interpreter takes long over each head, and over each token of the load probe.
SHORT = {"max_position_embeddings": 16}
ONE_HEAD = SHORT | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
ROWS = [random_tokens(length, length) for length in (6, 5, 3)]


def c_kernel():
    return CpuDeltaRule(load_library())


@pytest.fixture
def remembering(zoo):
    return lambda family, **keys: with_slow_decay(zoo.path(family, **keys))


@pytest.fixture
def c_rule(monkeypatch):
    rule = mock.Mock(wraps=c_kernel())
    monkeypatch.setattr(CpuKernels, "delta_rule", lambda *_: rule)
    return rule


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_delta_net_is_called_once_a_step_and_gives_the_oracles_logits(remembering, c_rule, family):
    path = remembering(family)
    runner, warnings = load(path)
    c_rule.reset_mock()
    assert_logits_are_the_oracles(runner, path, related_rows(), chunk=70)
    assert (warnings, c_rule.call_count) == ([], 3)


def test_drafts_are_undone_in_a_delta_net(remembering, zoo):
    path, prompts = remembering("qwen3_5_text"), [random_tokens(9, seed) for seed in range(3)]
    engine = make_engine(path, assistant=zoo.path("qwen3_5_text"), speculation="always")
    assert generate(engine, prompts, max_new_tokens=12) == [greedy(path, prompt, 12) for prompt in prompts]
    assert 0 < engine.counters.draft_tokens_accepted < engine.counters.draft_tokens


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_a_delta_net_with_quantized_projections_keeps_its_kernel(remembering, c_rule, quantization):
    runner, warnings = load(remembering("qwen3_next"), quantization=quantization)
    c_rule.reset_mock()
    run_in_chunks(runner, cache_for(runner), ROWS, chunk=6)
    assert (c_rule.call_count, [warning for warning in warnings if "failed" in warning]) == (1, [])


@pytest.mark.parametrize(
    ("family", "kernels", "wrong", "subject"),
    [
        ("qwen3_5_text", "delta_rule", lambda *_: lambda *call: c_kernel()(*call) * 1.01, "gated delta nets"),
        ("qwen3_moe", "experts", lambda _, experts: lambda *call: torch_experts(experts, *call) * 1.01, "experts"),
    ],
)
def test_a_wrong_kernel_is_dropped_with_a_warning(remembering, monkeypatch, family, kernels, wrong, subject):
    monkeypatch.setattr(CpuKernels, kernels, wrong)
    path = remembering(family)
    runner, (warning,) = load(path)
    assert warning.startswith(f"{subject} run on transformers' code")
    assert runner.attention == "cpu-kernel"
    assert_logits_are_the_oracles(runner, path, ROWS, chunk=4)
    checks = kernel_checks(CpuKernels(), runner.device, torch.float32)
    with pytest.raises(Exception, match="differ from the reference"):
        checks["gated delta net" if kernels == "delta_rule" else "mixture of experts"]()


@pytest.mark.parametrize(("family", "is_swiglu"), [("mixtral", True), ("gpt_oss", False)])
def test_experts_keep_their_biases_layout_and_activation(zoo, monkeypatch, family, is_swiglu):
    kernel = mock.Mock(wraps=CpuKernels().experts)
    monkeypatch.setattr(CpuKernels, "experts", kernel)
    runner, warnings = load(zoo.path(family))
    assert_logits_are_the_oracles(runner, zoo.path(family), ROWS, chunk=6)
    assert (warnings, [call.args[0].activation is None for call in kernel.call_args_list]) == ([], [is_swiglu] * 2)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("family", "keys", "kernel"),
    [("qwen3_5_text", ONE_HEAD, "apply_delta_rule"), ("qwen3_moe", SHORT | {"num_experts": 3}, "multiply_by_experts")],
)
def test_graphs_replay_the_kernels_for_any_step(remembering, family, keys, kernel):
    path = remembering(family, **keys)
    with simulated_gpu() as gpu:
        runner, warnings = load(path, device=CUDA)
        gpu.forget()
        assert_logits_are_the_oracles(runner, path, ROWS, chunk=4)
    assert (runner.attention, warnings) == ("triton+graphs", [])
    assert (gpu.num_replays, kernel in gpu.kernels) == (2, True)


@pytest.mark.simulated_gpu
def test_a_delta_net_runs_in_bfloat16_with_a_quantized_cache(remembering):
    path = remembering("qwen3_5_text", **ONE_HEAD, linear_key_head_dim=32, linear_value_head_dim=32)
    with simulated_gpu() as gpu:
        runner, warnings = load(path, torch.bfloat16, device=CUDA)
        cache = cache_for(runner, bits=4)
        gpu.forget()
        (found,), expected = run_in_chunks(runner, cache, ROWS[:1], chunk=4), all_logits(path, ROWS[0])
    assert cache.layout.state_pages != runner.layout.state_pages  # which the graphs of the load probe were made for
    assert (warnings, gpu.num_replays, "apply_delta_rule" in gpu.kernels) == ([], 2, True)
    assert (found - expected).norm() < 0.2 * expected.norm()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("family", ["mamba2", "lfm2", "falcon_h1"])
def test_graphs_replay_other_mixers_for_plain_decoding_alone(remembering, family):
    path = remembering(family, **SHORT)
    with simulated_gpu() as gpu:
        runner, warnings = load(path, device=CUDA)
        assert (runner.attention, warnings) == ("triton+graphs", [])
        for chunk, num_replays in [(1, 5), (4, 0)]:  # the first token of a sequence has no state to read
            gpu.forget()
            assert_logits_are_the_oracles(runner, path, ROWS, chunk)
            assert gpu.num_replays == num_replays


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("family", "mixer"), [("qwen3_5_text", "linear_attention"), ("lfm2", "conv")])
def test_each_device_holds_the_state_of_its_own_mixers(remembering, family, mixer):
    layer_types = [mixer, "full_attention", "full_attention", "full_attention", mixer, mixer]
    path, rows = remembering(family, num_hidden_layers=6, layer_types=layer_types), related_rows()[2:]
    expected, whole = [all_logits(path, row) for row in rows], load(path, kernels="torch")[0].layout
    with simulated_gpu(num_devices=3):
        runner, warnings = load(path, device=CUDA, num_devices=3, kernels="torch")
        cache = cache_for(runner)
        places = {number: pool.units.device.index for number, pool in cache.storage.states.items()}
        found = run_in_chunks(runner, cache, rows, chunk=100)
    assert (warnings, places, 3 * runner.layout.state_units) == ([], {0: 0, 2: 2}, 2 * whole.state_units)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "qwen3_moe", "gpt_oss", "mamba2", "lfm2"])
def test_a_gpu_gives_the_oracles_logits_with_graphs(remembering, family):
    path = remembering(family)
    runner, warnings = load(path, device=CUDA)
    assert (runner.attention, warnings) == ("triton+graphs", [])
    assert_logits_are_the_oracles(runner, path, related_rows(), chunk=70)
    assert_logits_are_the_oracles(runner, path, ROWS, chunk=1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gated delta net", "mixture of experts"])
def test_a_gpu_passes_the_self_checks(name, dtype):
    kernel_checks(TritonKernels(), CUDA, dtype)[name]()

"""The runners' use of CUDA graphs. The jobs in tests/simulated_gpu replay those of every kind of model."""

import numpy as np
import pytest
import torch

from tests.support.caches import opened
from tests.support.engines import random_tokens
from tests.support.oracle import all_logits
from tests.support.running import CUDA, assert_logits_are_the_oracles, cache_for, load, related_rows, run_in_chunks
from tests.support.simulated_gpu import simulated_gpu
from tests.support.simulated_gpu.graph import Graph
from workers.kernels.gpu.step import TritonStep

SHORT = {"max_position_embeddings": 24}  # which shortens the load checks


@pytest.mark.simulated_gpu
def test_replayed_steps_give_the_oracles_logits(zoo):
    path = zoo.path("gemma3_text", **SHORT)
    with simulated_gpu() as gpu:
        runner, warnings = load(path, device=CUDA)
        assert (runner.attention, warnings) == ("triton+graphs", [])
        gpu.forget()
        # Steps of 20, 14, 10, 5 and 2 tokens: too many for a graph, and then both sizes.
        rows = [random_tokens(length, length) for length in (22, 15, 9, 5)]
        assert_logits_are_the_oracles(runner, path, rows, chunk=5)
    assert (gpu.num_captures, gpu.num_replays) == (2, 4)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_device_replays_its_own_layers_and_the_logits_are_the_callers(zoo, family):
    path = zoo.path(family, **SHORT, tie_word_embeddings=False)
    rows = [random_tokens(6, seed) for seed in range(2)]
    with simulated_gpu(num_devices=2) as gpu:
        runner, warnings = load(path, device=CUDA, num_devices=2)
        cache = cache_for(runner)
        gpu.forget()
        found = [runner.run(cache.storage, cache.reserve([opened(cache, row)], [6]), np.array([6])) for row in rows]
    assert (warnings, gpu.num_replays) == ([], 4)
    assert {transfer[:2] for transfer in gpu.transfers} == {(0, 1)}
    torch.testing.assert_close(found, [all_logits(path, row) for row in rows], atol=1e-3, rtol=1e-3)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("fault", "reason"), [("replay", "logits differ"), ("record", "recording one failed")])
def test_graphs_that_fail_are_dropped_with_a_warning(zoo, monkeypatch, fault, reason):
    path, attend = zoo.path(**SHORT, num_hidden_layers=1), TritonStep.attend_fused

    def attend_and_wait(*arguments):
        attended = attend(*arguments)
        attended.sum().item()
        return attended

    if fault == "replay":
        monkeypatch.setattr(Graph, "replay", lambda graph: None)
    else:
        monkeypatch.setattr(TritonStep, "attend_fused", attend_and_wait)
    with simulated_gpu():
        runner, (warning,) = load(path, device=CUDA)
        assert_logits_are_the_oracles(runner, path, [random_tokens(9)], chunk=4)
    assert runner.attention == "triton"
    assert "without CUDA graphs" in warning
    assert reason in warning


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt2", "mixtral"])
def test_a_gpu_gives_the_oracles_logits_with_graphs(zoo, family):
    runner, warnings = load(zoo.path(family), device=CUDA)
    assert (runner.attention, warnings) == ("triton+graphs", [])
    assert_logits_are_the_oracles(runner, zoo.path(family), related_rows(), chunk=70)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "int8", "fp8"])
def test_a_gpu_is_batch_invariant(zoo, quantization):
    runner, _ = load(zoo.path("qwen3"), torch.bfloat16, quantization, device=CUDA)
    short, long = (run_in_chunks(runner, cache_for(runner), related_rows(), chunk) for chunk in (3, 150))
    assert (runner.attention, runner.is_batch_invariant) == ("triton+graphs", True)
    assert all(map(torch.equal, short, long))

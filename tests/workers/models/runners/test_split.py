"""A model that is split over several devices is a pipeline."""

import numpy as np
import pytest
import torch

from tests.support.caches import opened
from tests.support.engines import random_tokens
from tests.support.oracle import all_logits
from tests.support.running import CUDA, cache_for, load, run_in_chunks
from tests.support.simulated_gpu import simulated_gpu
from workers import loading

pytestmark = pytest.mark.simulated_gpu

THREE_LAYERS = {"num_hidden_layers": 3}
TIED_GEMMA = {"tie_word_embeddings": True, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("family", "keys", "is_fused"),
    [
        ("llama", {}, True),
        ("gemma3_text", TIED_GEMMA, True),
        ("gemma3_text", TIED_GEMMA, False),  # the last device is the first to need one of the rotary tables
        ("gpt2", {}, False),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}, False),
        ("falcon_h1", {}, False),  # its layers return tuples
    ],
)
def test_only_rows_of_tokens_move_and_only_to_the_next_device(zoo, monkeypatch, family, keys, is_fused):
    path, rows = zoo.path(family, **THREE_LAYERS, **keys), [random_tokens(20), random_tokens(3, 1)]
    expected = torch.cat([all_logits(path, row)[-2:] for row in rows])
    if not is_fused:
        monkeypatch.setattr(loading, "match_decoder", lambda model: None)

    with simulated_gpu(num_devices=3) as gpu:
        runner, warnings = load(path, device=CUDA, num_devices=3, kernels="torch")
        assert (warnings, runner.num_devices, runner.path) == ([], 3, "flat")
        cache = cache_for(runner)
        batch = cache.reserve([opened(cache, row) for row in rows], [20, 3])
        gpu.forget()
        found = runner.run(cache.storage, batch, np.array([2, 2]))
        assert found.device == torch.device("cuda", 2)

    assert gpu.waits == []
    hops = [(source, target) for source, target, _ in gpu.transfers]
    assert hops == [(0, 1)] * (len(hops) // 2) + [(1, 2)] * (len(hops) // 2)
    assert {shape[0] for *_, shape in gpu.transfers} == {23}
    if is_fused:
        assert [shape for *_, shape in gpu.transfers] == [(23, 64)] * 4
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_model_that_is_no_pipeline_still_runs_split(zoo):
    path, row = zoo.path("bloom"), random_tokens(20)
    expected = all_logits(path, row)
    with simulated_gpu(num_devices=2):
        runner, warnings = load(path, device=CUDA, num_devices=2, kernels="torch")
        cache = cache_for(runner)
        assert [pool.device.index for pool in cache.storage.layers] == [0, 1]
        (found,) = run_in_chunks(runner, cache, [row], 9)
    assert (runner.num_devices, runner.path, warnings) == (1, "padded", [])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_swapped_experts_outlast_accelerates_hooks(zoo, monkeypatch, family):
    calls = []

    def swap_experts(model, *_):
        experts = model.model.layers[1].mlp.experts
        forward = experts.forward
        experts.forward = lambda *inputs: (calls.append(inputs), forward(*inputs))[1]

    path = zoo.path(family)
    monkeypatch.setattr(loading, "swap_experts", swap_experts)
    with simulated_gpu(num_devices=2):
        runner, warnings = load(path, device=CUDA, num_devices=2, kernels="torch")
        calls.clear()
        run_in_chunks(runner, cache_for(runner), [random_tokens(3)], 3)
    assert (runner.num_devices, warnings, len(calls)) == (2, [], 1)

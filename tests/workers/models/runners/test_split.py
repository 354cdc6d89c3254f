"""A model that is split over several devices is a pipeline."""

import numpy as np
import pytest
import torch

from tests.support.caches import opened
from tests.support.engines import random_tokens
from tests.support.oracle import all_logits
from tests.support.running import cache_for, load, related_rows, run_in_chunks
from tests.workers.models.devices import StandInDevices, split_models
from workers import loading
from workers.kernels.reference import ReferenceKernels

FIRST = torch.device("cpu", 0)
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
    split_models(monkeypatch)
    monkeypatch.setattr(loading, "CpuKernels", ReferenceKernels)  # whose every operation is watched
    if not is_fused:
        monkeypatch.setattr(loading, "match_decoder", lambda model: None)

    with StandInDevices() as devices:
        runner, warnings = load(path, device=FIRST, num_devices=3)
        assert (warnings, runner.num_devices, runner.path) == ([], 3, "flat")
        cache = cache_for(runner)
        batch = cache.reserve([opened(cache, row) for row in rows], [20, 3])
        devices.moves, devices.reads = [], []
        found = runner.run(cache.storage, batch, np.array([2, 2]))
        assert found.device == torch.device("cpu", 2)

    assert devices.reads == []
    hops = [(source, target) for source, target, _ in devices.moves]
    assert hops == [(0, 1)] * (len(hops) // 2) + [(1, 2)] * (len(hops) // 2)
    assert {shape[0] for *_, shape in devices.moves} == {23}
    if is_fused:
        assert [shape for *_, shape in devices.moves] == [(23, 64)] * 4
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_splitting_changes_no_bit(zoo, monkeypatch):
    path, rows = zoo.path("gemma2"), related_rows()
    whole, _ = load(path, quantization="int8")
    expected = run_in_chunks(whole, cache_for(whole), rows, 100)
    split_models(monkeypatch)
    with StandInDevices():
        runner, warnings = load(path, quantization="int8", device=FIRST, num_devices=2)
        found = run_in_chunks(runner, cache_for(runner), rows, 100)
    assert (runner.num_devices, runner.is_batch_invariant, warnings) == (2, True, [])
    assert all(map(torch.equal, found, expected))


def test_a_model_that_is_no_pipeline_still_runs_split(zoo, monkeypatch):
    path, row = zoo.path("bloom"), random_tokens(20)
    expected = all_logits(path, row)
    split_models(monkeypatch)
    with StandInDevices():
        runner, warnings = load(path, device=FIRST, num_devices=2)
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
    split_models(monkeypatch)
    monkeypatch.setattr(loading, "swap_experts", swap_experts)
    with StandInDevices():
        runner, warnings = load(path, device=FIRST, num_devices=2)
        calls.clear()
        run_in_chunks(runner, cache_for(runner), [random_tokens(3)], 3)
    assert (runner.num_devices, warnings, len(calls)) == (2, [], 1)

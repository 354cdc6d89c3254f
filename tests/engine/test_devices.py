"""What the engine does for GPUs, as far as a CPU can show it, and then on GPUs."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.engine.test_overlap import unlike_requests
from tests.support.engines import generate, make_engine, mixed_prompts, outcomes
from tests.support.oracle import greedy
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.messages import Checkpoint, EngineSettings
from workers.models import padded, trace


@pytest.mark.gpu
def test_a_step_waits_for_a_gpu_only_through_its_downloads(zoo):
    engine = make_engine(zoo.path(), zoo.path(blur=0.01), device="cuda")
    expected = outcomes(engine, unlike_requests())  # compiles, and records graphs
    torch.cuda.set_sync_debug_mode("error")  # which lets a wait for an event pass
    try:
        assert outcomes(engine, unlike_requests()) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_each_device_holds_the_cache_of_its_own_layers(zoo, monkeypatch, family):
    for module in (trace, padded):
        monkeypatch.setattr(module, "device_number", lambda _, numbers=itertools.cycle((0, 1)): next(numbers))  # noqa: B008
    engine, prompts = make_engine(zoo.path(family)), mixed_prompts()
    storage = engine.scheduler.cache.storage
    assert len({pool.keys.rows.untyped_storage().data_ptr() for pool in storage.layers}) == 2
    assert storage.layout.page_bytes == storage.layout.layer_bytes(0)
    expected = [greedy(zoo.path(family), prompt, 8) for prompt in prompts for _ in range(2)]
    assert generate(engine, prompts, max_new_tokens=8, n=2, temperature=1, top_k=1) == expected


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_is_spread_over_two_gpus(zoo):
    path, prompts = zoo.path(num_hidden_layers=8), mixed_prompts()
    settings = EngineSettings(Checkpoint(path), Checkpoint(path), dtype="float32")
    engine, _ = build_engine(settings, Hardware(torch.device("cuda", 0), num_devices=2))
    assert {pool.device.index for pool in engine.scheduler.cache.storage.layers} == {0, 1}
    assert generate(engine, prompts, max_new_tokens=8) == [greedy(path, prompt, 8) for prompt in prompts]


@pytest.mark.parametrize("family", ["llama", "t5", "whisper"])
def test_a_device_of_its_own_is_filled_up_to_the_peak_of_a_trial(zoo, family):
    class Card(Hardware):
        is_own_memory = True

        def free_bytes(self):
            return 2_000_000

        def peak_bytes(self, action):
            action()
            return 400_000

    settings = EngineSettings(Checkpoint(zoo.path(family)), Checkpoint(zoo.path(family)), max_sequences=8)
    engine, _ = build_engine(replace(settings, chunk_tokens=64), Card(torch.device("cpu")))
    cache = engine.scheduler.cache
    assert cache.num_pages == cache.num_free_pages == 1_300_000 // cache.layout.page_bytes
    assert engine.counters.generated_tokens == 0

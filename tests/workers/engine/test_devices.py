"""What the engine does for GPUs, on simulated ones and on real ones."""

import statistics
from dataclasses import replace

import pytest
import torch

from tests.support.engines import answers, generate, make_engine, mixed_prompts, outcomes
from tests.support.oracle import greedy
from tests.support.simulated_gpu import simulated_gpu
from tests.workers.engine.test_overlap import unlike_requests
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings


@pytest.mark.gpu
def test_a_step_waits_for_a_gpu_only_through_its_downloads(zoo):
    engine = make_engine(zoo.path(), zoo.path(blur=0.01), device="cuda")
    expected = outcomes(engine, unlike_requests())  # compiles, and records graphs
    torch.cuda.set_sync_debug_mode("error")  # which lets a wait for an event pass
    try:
        assert outcomes(engine, unlike_requests()) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_split_model_has_a_step_in_flight_for_each_device_and_gives_the_same_answers(zoo, family):
    path, requests = zoo.path(family), unlike_requests()[:-1]
    expected = answers(make_engine(path), requests)
    assistant = zoo.path(family, blur=0.01)
    with simulated_gpu(num_devices=2):
        engine = make_engine(path, assistant, device="cuda:0", num_devices=2, dtype="float32", kernels="torch")
        complete, in_flight = engine.scheduler.complete, []
        engine.scheduler.complete = lambda ids: in_flight.append(engine.scheduler.num_in_flight) or complete(ids)
        assert answers(engine, requests) == expected
    assert (engine.scheduler.limits.max_in_flight, statistics.median(in_flight)) == (3, 2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_is_split_over_two_gpus(zoo):
    path, prompts = zoo.path(num_hidden_layers=8), mixed_prompts()
    settings = EngineSettings(Checkpoint(path), Checkpoint(path), dtype="float32")
    engine, _ = build_engine(settings, Hardware(torch.device("cuda", 0), num_devices=2))
    assert {pool.device.index for pool in engine.scheduler.cache.storage.layers} == {0, 1}
    assert generate(engine, prompts, max_new_tokens=8) == [greedy(path, prompt, 8) for prompt in prompts]


@pytest.mark.parametrize("family", ["llama", "t5", "whisper"])
def test_a_device_of_its_own_is_filled_up_to_the_peak_of_a_trial(zoo, family):
    class Gpu(Hardware):
        is_own_memory = True

        def free_bytes(self):
            return 2_000_000

        def peak_bytes(self, action):
            action()
            return 400_000

    settings = EngineSettings(Checkpoint(zoo.path(family)), Checkpoint(zoo.path(family)), max_sequences=8)
    engine, _ = build_engine(replace(settings, chunk_tokens=64), Gpu(torch.device("cpu")))
    cache = engine.scheduler.cache
    assert cache.num_pages == cache.num_free_pages == 1_300_000 // cache.layout.page_bytes
    assert engine.counters.generated_tokens == 0

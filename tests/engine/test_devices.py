"""What the engine does for GPUs, as far as a CPU can show it, and then on GPUs."""

import itertools
import warnings
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.engines import generate, make_engine, mixed_prompts, random_tokens
from tests.support.oracle import greedy
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.messages import Checkpoint, Decoding, EngineSettings, Request
from workers.models import padded, trace

UNLIKE_ROWS = [Decoding(), Decoding(temperature=1, top_k=5, logprobs=True), Decoding(repetition_penalty=1.2, n=2)]


def decoding_engine(path, decodings, device="cpu"):
    engine = make_engine(path, device=device)
    for row, decoding in enumerate(decodings):
        engine.add(Request(row, random_tokens(9, row), decoding))
    for _ in range(3):
        engine.step()
    return engine


@pytest.mark.parametrize("decodings", [UNLIKE_ROWS, [Decoding(num_beams=3)] * 2])
def test_a_step_reads_from_the_device_once(zoo, decodings):
    engine, reads = decoding_engine(zoo.path(), decodings), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__"):
                reads.append(function.__name__)
            return function(*arguments, **options or {})

    with Watch():
        engine.step()
    assert reads == ["tolist"]


@pytest.mark.gpu
def test_a_step_waits_for_a_gpu_once(zoo):
    engine = decoding_engine(zoo.path(), [*UNLIKE_ROWS, Decoding(temperature=1, top_p=0.9)], "cuda")
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        engine.step()
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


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

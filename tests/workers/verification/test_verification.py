from dataclasses import replace

import numpy as np
import pytest
import torch

from jobs.commands.verify import describe
from tests.support.engines import encoder_input_for, family_requests
from workers.engine import beams
from workers.engine.build import build_engine
from workers.engine.decode import Decode
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Decoding, DetectedPrefix, OutputFormat, Request
from workers.verification import verify

CPU = Hardware(torch.device("cpu"))
ENDS = OutputFormat(frozenset(range(10, 270, 20)))
SAMPLED, BEAMS = {"temperature": 1, "top_k": 9, "n": 2}, {"num_beams": 3, "n": 2, "stop": ("a",)}


def settings_for(path, **keys):
    return EngineSettings(Checkpoint(path), Checkpoint(path), cache_bytes=4 << 20, **{"dtype": "float32"} | keys)


def report(path, requests, **keys):
    return describe(verify(settings_for(path, **keys), CPU, requests), keys.get("cache_dtype"))


@pytest.mark.parametrize(
    ("family", "decoding"),
    [("llama", {}), ("llama", SAMPLED), ("llama", BEAMS), ("qwen3_5_text", BEAMS), ("t5", SAMPLED), ("t5", BEAMS)],
)
def test_a_right_engine_agrees(zoo, family, decoding):
    text, agrees = report(zoo.path(family), family_requests(family, max_new_tokens=8, format=ENDS, **decoding))
    assert agrees
    assert "(100.00%)" in text


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_long_recording_with_a_detected_language(zoo, num_beams):
    sources = encoder_input_for("whisper", 0), encoder_input_for("whisper", 1)
    text, agrees = report(
        zoo.path("whisper"),
        [Request(0, [0], Decoding(5, num_beams=num_beams), b"", sources, DetectedPrefix((20, 30), (7,)))],
    )
    assert agrees
    assert "10 of 10" in text


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("dtype", "is_near_tie"), [("bfloat16", True), ("float32", False)])
def test_the_same_small_error_is_a_near_tie_in_16_bits_only(zoo, monkeypatch, temperature, dtype, is_near_tie):
    launch, noise = Decode.launch, torch.Generator().manual_seed(0)

    def with_error(self, work, logits):
        return launch(self, work, logits + torch.rand(logits.shape, generator=noise) * 0.1)

    monkeypatch.setattr(Decode, "launch", with_error)
    text, agrees = report(zoo.path(), family_requests("llama", max_new_tokens=60, temperature=temperature), dtype=dtype)
    assert agrees == is_near_tie
    assert ("apart: near-tie" if is_near_tie else "apart: MISMATCH") in text


def test_a_fault_beyond_the_probes_reach_is_a_mismatch(zoo, monkeypatch):
    def build_with_a_fault(*arguments):
        engine, info = build_engine(*arguments)
        run = engine.runner.run

        def with_wrong_far_tokens(storage, batch, num_logits):
            return run(storage, replace(batch, tokens=np.where(batch.positions > 40, 7, batch.tokens)), num_logits)

        engine.runner.run = with_wrong_far_tokens
        return engine, info

    monkeypatch.setattr("workers.verification.build_engine", build_with_a_fault)
    text, agrees = report(zoo.path(), family_requests("llama", max_new_tokens=20))
    assert not agrees
    assert "another token" in text
    assert "MISMATCH" in text


def test_a_fault_in_the_search_is_a_mismatch(zoo, monkeypatch):
    select = beams.BeamSearch._reorder

    def without_the_best(self, search, survivors):
        select(self, search, dict(list(survivors.items())[1:]))

    monkeypatch.setattr(beams.BeamSearch, "_reorder", without_the_best)
    text, agrees = report(zoo.path(), family_requests("llama", max_new_tokens=8, num_beams=3))
    assert not agrees
    assert "another beam" in text


@pytest.mark.slow
def test_a_lossy_cache_is_measured_at_load_and_by_verify(zoo):
    rows = family_requests("llama", max_new_tokens=20)
    int8, int4 = (verify(settings_for(zoo.path(), cache_dtype=name), CPU, rows) for name in ("int8", "int4"))
    assert 0 < int8.loss.expected_rise < 0.002 < 0.02 < int4.loss.expected_rise
    assert int4.loss.same_best_token < 1
    text, agrees = describe(int4, "cache_dtype int4")
    assert agrees
    assert "cache_dtype int4" in text

    (_, harmless), (_, harmful) = (
        build_engine(settings_for(zoo.path(), cache_dtype=name), CPU) for name in ("int8", "int4")
    )
    assert harmless.warnings == ()
    assert f"about {harmful.cache_loss:.1%}" in harmful.warnings[0]


@pytest.mark.parametrize(("dtype", "least", "most"), [("int8", 1e-5, 0.02), ("fp8", 1e-3, 0.2)])
def test_the_loss_from_w8a8_is_measured_against_the_exact_model(zoo, dtype, least, most):
    found = verify(settings_for(zoo.path(), dtype=dtype), CPU, family_requests("llama", max_new_tokens=10))
    assert found.engine.dtype == "float32"
    assert least < found.loss.expected_rise < most
    assert describe(found, f"dtype {dtype}")[1]

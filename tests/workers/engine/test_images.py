"""Models that take images, against their own uncached forward."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch

from tests.support.engines import answers, make_engine, outcomes
from tests.support.vision import (
    FIRST_ID,
    VISION_FAMILIES,
    assert_greedy,
    image_file,
    image_request,
    mixed_rows,
    plain_logprobs,
    vision_model,
)
from workers.engine.hardware import Hardware
from workers.models.encoders import image_cache
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Choices, OutputFormat, RowError
from workers.verification import verify

REPRESENTATIVES = ["gemma3", "qwen3_vl", "qwen3_5"]  # bidirectional with a window; axes and a deep stack; recurrent


def greedy_requests(path, rows, **decoding):
    return [
        image_request(path, row, parts, max_new_tokens=6, logprobs=True, **decoding) for row, parts in enumerate(rows)
    ]


def assert_all_greedy(engine, path, rows):
    for parts, (sample,) in zip(rows, outcomes(engine, greedy_requests(path, rows)), strict=True):
        assert_greedy(path, parts, sample)


@functools.cache
def _engine(path):
    return make_engine(path, with_images=True)


def fresh_engine(path, chunk_tokens=1000):
    engine = _engine(path)
    engine.reset()
    engine.runner.images.num_encoded, engine.scheduler.limits.chunk_tokens = 0, chunk_tokens
    return engine


@pytest.mark.parametrize("chunk_tokens", [7, 1000])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_answers_are_the_oracles_and_each_image_is_encoded_once(zoo, family, chunk_tokens):
    path = vision_model(zoo, family)
    engine = fresh_engine(path, chunk_tokens)
    assert_all_greedy(engine, path, mixed_rows())
    assert engine.runner.images.num_encoded == 3
    assert type(engine.runner).__name__ == (
        "TransformersRunner" if "3_5" in family or "gemma4" in family else "FusedRunner"
    )


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_options_get_the_oracles_scores(zoo, family):
    path, options, parts = vision_model(zoo, family), ((40, 41, 42), (40, 50), (60,)), mixed_rows()[3]
    (scores,) = outcomes(fresh_engine(path), [image_request(path, 0, parts, Choices(options))])
    expected = [plain_logprobs(path, parts, option)[range(len(option)), option].sum().item() for option in options]
    assert scores.logprobs == pytest.approx(expected, abs=1e-3)


def test_gemma_4s_smaller_models_see_an_image_causally(zoo):
    path = vision_model(zoo, "gemma4", use_bidirectional_attention=None)
    assert_all_greedy(fresh_engine(path, 7), path, mixed_rows()[2:4])


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "mistral3", "qwen3_vl"])
def test_a_job_of_text_holds_no_tower_and_fails_a_row_with_an_image(zoo, family):
    path, rows = vision_model(zoo, family), mixed_rows()
    engine = make_engine(path)
    assert engine.runner.is_batch_invariant
    failed, (sample,) = outcomes(engine, greedy_requests(path, [rows[0], rows[-1]]))
    assert_greedy(path, rows[-1], sample)
    assert "no vision tower" in failed.message


def test_a_checkpoint_without_a_processor_still_runs_text(zoo, tmp_path):
    path, parts = vision_model(zoo, "gemma3"), mixed_rows()[-1]
    shutil.copytree(path, tmp_path / "tuned", ignore=shutil.ignore_patterns("*processor_config.json"))
    assert_all_greedy(make_engine(str(tmp_path / "tuned"), with_images=True), path, [parts])


def test_only_an_equal_image_shares_the_cache(zoo):
    path = vision_model(zoo, "idefics3")
    first, other, same = greedy_requests(path, mixed_rows()[:3])
    engine, computed = fresh_engine(path), []
    for request in first, other, same:
        before = engine.counters.prompt_tokens_computed
        outcomes(engine, [request])
        computed.append(len(request.prompt) - (engine.counters.prompt_tokens_computed - before))
    assert computed[:2] == [0, first.images[0].start]
    assert computed[2] > first.images[0].end


@pytest.mark.parametrize("family", REPRESENTATIVES)
def test_a_small_cache_an_assistant_and_steps_in_flight_change_no_sample(zoo, monkeypatch, family):
    path = vision_model(zoo, family)
    rows = [
        image_request(path, row, parts, max_new_tokens=14, temperature=1.5, n=2)
        for row, parts in enumerate(mixed_rows())
    ]
    expected = [answer for row in rows for answer in answers(fresh_engine(path), [row])]
    monkeypatch.setattr(image_cache, "MAX_KEPT_BYTES", 0)
    layout = fresh_engine(path).runner.layout
    pages = layout.pages_for(max(len(row.prompt) for row in rows) + 14) + 6 * layout.state_pages
    engine = make_engine(
        path,
        path,
        draft_tokens=2,
        in_flight=3,
        with_images=True,
        chunk_tokens=20,
        cache_bytes=2 * pages * layout.page_bytes,
    )
    assert answers(engine, rows) == expected
    assert engine.counters.preemptions or layout.state_units
    assert 0 < engine.counters.draft_tokens_accepted < engine.counters.draft_tokens


def test_an_image_that_fails_costs_only_its_own_rows(zoo):
    path, rows = vision_model(zoo, "qwen2_vl"), mixed_rows()[:1] * 4
    good, *others = greedy_requests(path, rows)
    contents = [good.images[0].content[:60], good.images[0].content[:60], image_file(0, 48, 48)]
    bad = [
        replace(request, images=(replace(request.images[0], key=content[-16:], content=content),))
        for request, content in zip(others, contents, strict=True)
    ]
    (sample,), *errors = outcomes(fresh_engine(path), [*bad, good])
    assert_greedy(path, rows[0], sample)
    assert all(isinstance(error, RowError) and error.kind == "input" for error in errors)
    assert ["image 1 cannot be used: it is damaged" in error.message for error in errors] == [True, True, False]
    assert "do not fit" in errors[2].message


@pytest.mark.parametrize(("family", "cache_dtype"), [("gemma3", "int8"), ("qwen3_vl", "auto"), ("mistral3", "auto")])
def test_verify_agrees_on_beams_and_on_an_answer_with_the_image_token(zoo, family, cache_dtype):
    path, parts = vision_model(zoo, family), mixed_rows()[3]
    only_image_token = OutputFormat(suppressed=tuple(set(range(272)) - {FIRST_ID}))
    requests = [
        image_request(path, 0, parts, max_new_tokens=4, num_beams=3, n=2),
        image_request(path, 1, parts, max_new_tokens=3, format=only_image_token),
    ]
    checkpoint = Checkpoint(path)
    settings = EngineSettings(
        checkpoint, checkpoint, cache_bytes=4 << 20, cache_dtype=cache_dtype, speculation="never", with_images=True
    )
    verification = verify(settings, Hardware(torch.device("cpu")), requests)
    assert sorted((found.num_tokens, found.differences) for found in verification.comparisons) == [(3, []), (8, [])]
    assert cache_dtype == "auto" or abs(verification.loss.expected_rise) < 0.02

"""Faults in cached state that other engines have had."""

import copy
from dataclasses import replace

import pytest
import torch

from tests.support.engines import (
    answers,
    count_fed_tokens,
    encoder_input_for,
    family_requests,
    make_engine,
    outcomes,
    random_tokens,
    requests_for,
)
from tests.support.families import FAMILIES, RECURRENT
from tests.support.oracle import all_logits, greedy
from workers.protocol.requests import Decoding, DetectedPrefix, Request


def assert_logprobs_are_the_oracles(path, requests, results):
    for request, samples in zip(requests, results, strict=True):
        for sample in samples:
            logits = all_logits(path, [*request.prompt, *sample.tokens[:-1]], next(iter(request.encoder_inputs), None))
            expected = logits[-len(sample.tokens) :].log_softmax(-1)[range(len(sample.tokens)), sample.tokens]
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    ("family", "cache_dtype"), [("llama", "int4"), ("qwen3_5_text", "int8"), ("mamba2", "auto"), ("t5", "int4")]
)
def test_reset_leaves_nothing_for_the_next_sequence(zoo, family, cache_dtype):
    engine = make_engine(zoo.path(family), cache_dtype=cache_dtype)
    rows, cache = family_requests(family, max_new_tokens=6, logprobs=True), engine.scheduler.cache
    first, computed = outcomes(engine, rows), engine.counters.prompt_tokens_computed
    cache.reset()
    cache.storage.pages.fill_(255)  # NaN, to anything that still reads it
    assert answers(engine, rows) == [samples[0].tokens for samples in first]
    assert engine.counters.prompt_tokens_computed == 2 * computed


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_text", "bart", "bloom"])
@pytest.mark.parametrize("decoding", [{"temperature": 1, "n": 2}, {"num_beams": 2}])
def test_a_run_changes_neither_the_callers_settings_nor_the_models_config(zoo, family, decoding):
    engine = make_engine(zoo.path(family), zoo.path(family, blur=0.02), cache_dtype="int8")
    rows, model = family_requests(family, max_new_tokens=6, stop=("zz",), **decoding), engine.runner._model

    def settings():
        return [(row.prompt, row.decoding) for row in rows], model.config.to_dict(), model.generation_config.to_dict()

    before = copy.deepcopy(settings())
    assert answers(engine, rows) == answers(engine, rows)
    assert settings() == before


@pytest.mark.parametrize("family", ["whisper", "t5", "bart"])
@pytest.mark.slow
def test_an_assistant_is_fed_each_token_once_up_to_the_last_position(zoo, family):
    path = zoo.path(family)
    engine = make_engine(path, path, draft_tokens=4)
    target, assistant = count_fed_tokens(engine.runner), count_fed_tokens(engine.speculator.assistant.runner)
    length = 448 if family == "whisper" else 256
    decoding = Decoding(max_new_tokens=1000, temperature=1, logprobs=True)
    rows = [Request(row, [0], decoding, b"%d" % row, (encoder_input_for(family, row),)) for row in range(2)]
    results = outcomes(engine, rows)
    assert [(len(samples[0].tokens), samples[0].finish_reason) for samples in results] == [(length - 1, "length")] * 2
    assert sum(target) == 2 * (length - 1)
    assert sum(assistant) <= 2 * (length - 1)
    assert len(target) < length / 4
    assert_logprobs_are_the_oracles(path, rows, results)


@pytest.mark.parametrize(("same_encoder", "passes"), [(True, 1), (False, 2)])
@pytest.mark.parametrize("family", ["whisper", "t5"])
def test_a_shared_encoder_runs_once_and_in_one_batch(zoo, family, same_encoder, passes):
    engine = make_engine(zoo.path(family), zoo.path(family, blur=0.02, same_encoder=same_encoder))
    batches = []
    for encoder in {engine.runner.encoder, engine.speculator.assistant.runner.encoder}:
        encoder._module.register_forward_hook(lambda _, __, output: batches.append(len(output[0])))
    rows = [
        Request(row, [0], Decoding(12, temperature=1, n=3), b"%d" % row, (encoder_input_for(family, row, 20 + row),))
        for row in range(3)
    ]
    assert answers(engine, rows) == answers(make_engine(zoo.path(family)), rows)
    assert batches == [3] * passes
    assert engine.counters.draft_tokens_accepted > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_short_cache_continued_with_a_longer_run_of_new_tokens(zoo, family):
    """Also: among neighbours of other lengths, no padding shifts a position or enters a state."""
    engine, rows = make_engine(zoo.path(family)), family_requests(family)[1:4]
    cache, texts = engine.scheduler.cache, [random_tokens(60, seed) for seed in range(3)]
    sequences, sources = (
        [cache.tokens.add(text) for text in texts],
        [next(iter(row.encoder_inputs), None) for row in rows],
    )
    for sequence, source in zip(sequences, sources, strict=True):
        cache.open(sequence, encoder_input=source)
    for counts in [(2, 5, 9), (40, 40, 11), (1, 3, 3), (7, 1, 30)]:
        batch = cache.reserve(sequences, counts)
        logits = engine.runner.run(cache.storage, batch, batch.counts).split(counts)
        for text, source, start, found in zip(texts, sources, batch.starts, logits, strict=True):
            expected = all_logits(zoo.path(family), text[: start + len(found)], source)[start:]
            torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
        cache.commit(sequences, counts)


@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_state_stays_with_its_row_as_the_batch_changes(zoo, family):
    """Rows end at different steps, others take their seats, and steps with and without a draft alternate."""
    engine = make_engine(zoo.path(family), zoo.path(family, blur=0.02), max_sequences=3, chunk_tokens=11)
    rows = [
        replace(row, decoding=Decoding(4 + 3 * (row.row % 4), temperature=1, logprobs=True))
        for row in requests_for([random_tokens(1 + 3 * seed, seed) for seed in range(7)])
    ]
    assert_logprobs_are_the_oracles(zoo.path(family), rows, outcomes(engine, rows))
    assert engine.counters.draft_tokens_accepted > 0


def test_a_prefix_is_detected_by_the_model_and_windows_are_joined(zoo):
    path, choices, sources = (
        zoo.path("whisper"),
        (20, 30, 40, 50),
        (encoder_input_for("whisper", 0), encoder_input_for("whisper", 1)),
    )
    ((sample,),) = outcomes(
        make_engine(path), [Request(0, [0], Decoding(5), b"", sources, DetectedPrefix(choices, (7, 8)))]
    )
    expected = []
    for source in sources:
        language = choices[all_logits(path, [0], source)[-1, list(choices)].argmax()]
        expected += greedy(path, [0, language, 7, 8], 5, source=source)
    assert sample.tokens == expected


def test_shared_keys_and_values_are_stored_once(zoo):
    assert len(make_engine(zoo.path("gemma3n_text")).runner.layout.layers) == 2

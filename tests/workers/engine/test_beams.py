import pytest

from tests.support.cached_engines import cached_engine
from tests.support.engines import (
    BLOCK_BYTES,
    answers,
    count_fed_tokens,
    family_requests,
    generate,
    make_engine,
    mixed_prompts,
    outcomes,
    random_tokens,
    requests_for,
)
from tests.support.oracle import all_logits, beam_search
from workers.protocol.requests import OutputFormat

ENDS = tuple(range(10, 270, 9))  # many, so that beams finish at different lengths


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": 2.0},
        {"length_penalty": -1.0},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
    ],
)
@pytest.mark.parametrize(("num_beams", "n"), [(2, 1), (5, 5)])
def test_it_returns_what_transformers_returns(zoo, options, num_beams, n):
    prompts, options = mixed_prompts()[:6], {"max_new_tokens": 14, "num_beams": num_beams, **options}
    found = generate(cached_engine(zoo.path()), prompts, n=n, format=OutputFormat(frozenset(ENDS)), **options)
    assert found == [
        a for p in prompts for a in beam_search(zoo.path(), p, None, ENDS, num_return_sequences=n, **options)
    ]
    assert any(answer[-1] in ENDS for answer in found)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_sequences": 1},
        {"max_sequences": 3, "chunk_tokens": 2},
        {"cache_bytes": 6 * BLOCK_BYTES},
        {"cache_bytes": 8 * BLOCK_BYTES, "in_flight": 3},
    ],
)
@pytest.mark.parametrize("prefix_sharing", [True, False])
def test_beams_need_not_fit_in_the_batch_or_the_cache_together(zoo, settings, prefix_sharing):
    prompts, decoding = mixed_prompts()[1:4], {"max_new_tokens": 12, "num_beams": 4, "n": 4}
    engine = cached_engine(zoo.path(), prefix_sharing=prefix_sharing, **settings)
    assert generate(engine, prompts, **decoding) == generate(cached_engine(zoo.path()), prompts, **decoding)
    assert engine.counters.preemptions > 0


def test_recurrent_beams_in_the_smallest_cache(zoo):
    path, rows = zoo.path("qwen3_5_text"), family_requests("qwen3_5_text", max_new_tokens=6, num_beams=3, n=3)
    roomy = cached_engine(path)
    layout = roomy.runner.layout
    assert answers(cached_engine(path, cache_bytes=layout.pages_for(48) * layout.page_bytes), rows) == answers(
        roomy, rows
    )


def test_beams_share_the_prompts_blocks_and_run_together(zoo):
    engine = make_engine(zoo.path(), prefix_sharing=False, cache_bytes=(10 + 4) * BLOCK_BYTES)
    passes = count_fed_tokens(engine.runner)
    generate(engine, [random_tokens(160)], max_new_tokens=10, num_beams=4)
    assert passes == [160] + [4] * 9


def test_with_an_assistant_they_are_plain_beams(zoo):
    engine = cached_engine(zoo.path(), zoo.path())
    assert generate(engine, [[9]], max_new_tokens=9, num_beams=3) == beam_search(
        zoo.path(), [9], max_new_tokens=9, num_beams=3
    )
    assert engine.counters.draft_tokens == 0


def test_logprobs_follow_their_beam(zoo):
    (samples,) = outcomes(
        cached_engine(zoo.path()), requests_for([[9]], max_new_tokens=9, num_beams=3, n=3, logprobs=True)
    )
    for sample in samples:
        logprobs = all_logits(zoo.path(), [9, *sample.tokens]).log_softmax(-1)
        assert sample.logprobs == pytest.approx(logprobs[range(9), sample.tokens].tolist(), abs=1e-4)

import functools
from collections import Counter

import pytest
from transformers.generation import logits_process as processors

from tests.support.cached_engines import cached_engine
from tests.support.engines import (
    BLOCK_BYTES,
    generate,
    mixed_prompts,
    outcomes,
    random_tokens,
    requests_for,
)
from tests.support.oracle import all_logits, greedy
from tests.support.sampling import assert_follows
from workers.protocol.requests import Decoding, OutputFormat, Request, RowError


@pytest.mark.parametrize("blur", [None, 0.02])
def test_sampled_sequences_follow_the_models_distribution(zoo, blur):
    path, prompt = zoo.path(), random_tokens(6)
    probabilities = {(): 1.0}
    for _ in range(3):
        longer = {}
        for answer, p in probabilities.items():
            best = all_logits(path, [*prompt, *answer])[-1].topk(4)
            longer |= {
                (*answer, int(t)): p * float(q)
                for t, q in zip(best.indices, (best.values / 0.8).softmax(-1), strict=True)
            }
        probabilities = longer
    engine = cached_engine(path, blur and zoo.path(blur=blur))
    answers = generate(engine, [prompt] * 30, max_new_tokens=3, temperature=0.8, top_k=4, n=100)
    assert_follows(Counter(map(tuple, answers)), probabilities)
    assert blur is None or 0 < engine.counters.draft_tokens_accepted < engine.counters.draft_tokens


SAMPLED = {"max_new_tokens": 24, "temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.2, "n": 3}


@functools.cache
def samples_under_defaults(path):
    return generate(cached_engine(path), mixed_prompts(), **SAMPLED)


@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_tokens": 3},
        {"max_sequences": 2},
        {"prefix_sharing": False},
        {"cache_bytes": 14 * BLOCK_BYTES},
        {"cache_bytes": 20 * BLOCK_BYTES, "in_flight": 3},
    ],
)
@pytest.mark.parametrize("blur", [None, 0.01])
def test_engine_settings_do_not_change_samples(zoo, settings, blur):
    engine = cached_engine(zoo.path(), blur and zoo.path(blur=blur), **settings)
    assert generate(engine, mixed_prompts(), **SAMPLED) == samples_under_defaults(zoo.path())


def test_samples_depend_on_seed_identity_and_index_alone(zoo):
    engine, prompt = cached_engine(zoo.path()), random_tokens(5)

    def samples(*requests):
        answered = outcomes(engine, [Request(row, prompt, *request) for row, request in enumerate(requests)])
        return [[tuple(sample.tokens) for sample in row] for row in answered]

    two, three = (Decoding(12, temperature=1, n=n) for n in (2, 3))
    a, b, reseeded, _ = samples(
        (three, b"a"), (three, b"b"), (Decoding(12, temperature=1, seed=1), b"a"), (Decoding(3), b"a")
    )
    assert len({*a, *b, *reseeded}) == 7
    assert samples((two, b"b"), (two, b"a")) == [b[:2], a[:2]]


@pytest.mark.parametrize("with_assistant", [False, True])
@pytest.mark.parametrize("rule", ["penalty", "ngram", "single", "min", "suppress", "first", "runs", "start", "end"])
def test_rules_do_what_transformers_does(zoo, rule, with_assistant):
    path, prompt = zoo.path(), [9]
    free = greedy(path, prompt, 150)
    ends = [free[2]] if rule == "min" else []
    settings, processor = {
        "penalty": ({"repetition_penalty": 1.5}, processors.RepetitionPenaltyLogitsProcessor(1.5)),
        "ngram": ({"no_repeat_ngram_size": 2}, processors.NoRepeatNGramLogitsProcessor(2)),
        "single": ({"no_repeat_ngram_size": 1}, processors.NoRepeatNGramLogitsProcessor(1)),
        "min": (
            {"min_new_tokens": 3, "format": OutputFormat(frozenset(ends))},
            processors.MinNewTokensLengthLogitsProcessor(1, 3, [free[2]]),
        ),
        "suppress": (
            {"format": OutputFormat(suppressed=(free[4],))},
            processors.SuppressTokensLogitsProcessor([free[4]]),
        ),
        "first": (
            {"format": OutputFormat(suppressed_first=(free[0],))},
            processors.SuppressTokensAtBeginLogitsProcessor([free[0]], 1),
        ),
        "runs": (
            {"format": OutputFormat(banned_runs=(tuple(free[3:6]),))},
            processors.NoBadWordsLogitsProcessor([free[3:6]]),
        ),
        "start": ({"format": OutputFormat(forced_start=5)}, processors.ForcedBOSTokenLogitsProcessor(5)),
        "end": ({"format": OutputFormat(forced_end=(5,))}, processors.ForcedEOSTokenLogitsProcessor(151, 5)),
    }[rule]
    expected = greedy(path, prompt, 150, ends, [processor])
    assert expected != greedy(path, prompt, 150, ends)
    engine = cached_engine(path, path if with_assistant else None)
    assert generate(engine, [prompt], max_new_tokens=150, **settings) == [expected]


def test_logprobs_are_the_models_own(zoo):
    prompt = random_tokens(20)
    requests = requests_for([prompt], logprobs=True, **SAMPLED)
    (samples,) = outcomes(cached_engine(zoo.path(), zoo.path(blur=0.01)), requests)
    for sample in samples:
        logprobs = all_logits(zoo.path(), prompt + sample.tokens)[len(prompt) - 1 :].log_softmax(-1)
        assert sample.logprobs == pytest.approx([float(logprobs[i, t]) for i, t in enumerate(sample.tokens)], abs=1e-4)


def test_a_tiny_temperature_is_greedy(zoo):
    engine = cached_engine(zoo.path())
    assert generate(engine, [[9]], max_new_tokens=9, temperature=1e-60) == [greedy(zoo.path(), [9], 9)]


def test_a_row_with_no_possible_token_is_an_error(zoo):
    nothing = Decoding(n=3, temperature=1, logprobs=True, format=OutputFormat(suppressed=tuple(range(1000))))
    failed, (sample,) = outcomes(cached_engine(zoo.path()), [Request(0, [9], nothing), Request(1, [9], Decoding(4))])
    assert isinstance(failed, RowError)
    assert sample.tokens == greedy(zoo.path(), [9], 4)

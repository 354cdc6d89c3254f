import math
import random
from dataclasses import replace

import pytest
import torch

from tests.support.cached_engines import cached_engine
from tests.support.engines import BLOCK_BYTES, count_fed_tokens, family_requests, make_engine, outcomes, random_tokens
from tests.support.oracle import all_logits
from workers.protocol.requests import Choices, Decoding, Request


def brute_force(path, request, option):
    """The option's log-probability, and whether greedy decoding would give it."""
    source = next(iter(request.encoder_inputs), None)
    logprobs = all_logits(path, [*request.prompt, *option[:-1]], source)[-len(option) :].log_softmax(-1)
    return float(logprobs[range(len(option)), option].sum()), logprobs.argmax(-1).tolist() == list(option)


def random_options(seed, count=12):
    """Many share their starts, some are prefixes of others, and one is there twice."""
    generator = random.Random(seed)
    options = [tuple(generator.choices((5, 6, 7), k=generator.randint(1, 5))) for _ in range(count)]
    return (*options, options[0], tuple(random_tokens(21, seed)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"chunk_tokens": 3, "max_sequences": 2, "prefix_sharing": False}),
        ("llama", {"cache_bytes": 6 * BLOCK_BYTES}),
        ("llama", {"cache_bytes": 9 * BLOCK_BYTES, "in_flight": 3, "chunk_tokens": 7}),
        *((family, {"chunk_tokens": 11}) for family in ("mistral", "qwen3_next", "bloom", "t5")),
    ],
)
def test_scores_equal_an_uncached_forward(zoo, family, settings):
    path, requests = zoo.path(family), []
    for request in family_requests(family):
        likeliest = int(all_logits(path, request.prompt, next(iter(request.encoder_inputs), None))[-1].argmax())
        requests.append(replace(request, choices=Choices((*random_options(request.row), (likeliest,)))))
    for request, scores in zip(requests, outcomes(cached_engine(path, **settings), requests), strict=True):
        expected, is_likeliest = zip(
            *(brute_force(path, request, option) for option in request.choices.options), strict=True
        )
        assert scores.logprobs == pytest.approx(expected, abs=2e-3)
        assert scores.is_likeliest == list(is_likeliest)


def test_the_prompt_and_each_node_of_the_tree_run_once(zoo):
    engine, options = make_engine(zoo.path(), max_sequences=2), random_options(0, 40)
    passes = count_fed_tokens(engine.runner)
    outcomes(engine, [Request(0, random_tokens(37), Decoding(), choices=Choices(options))])
    assert sum(passes) == 37 + len({option[:end] for option in options for end in range(1, len(option))})


def test_logits_come_in_bounded_slices(zoo):
    engine, sizes = make_engine(zoo.path()), []
    engine.scheduler.limits.max_scored, run = 10, engine.runner.run
    engine.runner.run = lambda storage, batch, counts: sizes.append(sum(counts)) or run(storage, batch, counts)
    request = Request(0, [0], Decoding(), choices=Choices((tuple(random_tokens(256)),)))
    (scores,) = outcomes(engine, [request])
    assert max(sizes) == 10
    assert scores.logprobs[0] == pytest.approx(
        brute_force(zoo.path(), request, request.choices.options[0])[0], abs=0.02
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("cache_blocks", "tolerance"), [(5, 1e-3), (500, 1e-3), (500, 0.5)])
def test_pruning_keeps_the_winner_and_every_probability_within_its_tolerance(zoo, seed, cache_blocks, tolerance):
    path, prompt = zoo.path(initializer_range=0.8), random_tokens(20, seed)  # a confident model
    tokens = all_logits(path, prompt)[-1].topk(256).indices.tolist()[seed::12]
    options = tuple(
        (token, int(all_logits(path, [*prompt, token])[-1].topk(4).indices[seed % 2]), *ending)
        for token in tokens
        for ending in ((), (9,))
    )
    request = Request(0, prompt, Decoding(), choices=Choices(options, tolerance))
    (scores,) = outcomes(cached_engine(path, cache_bytes=cache_blocks * BLOCK_BYTES), [request])
    ours, exact = (
        torch.tensor(scores.logprobs),
        torch.tensor([brute_force(path, request, option)[0] for option in options]),
    )
    assert -math.inf in scores.logprobs or seed, "nothing was pruned"
    assert ours.argmax() == exact.argmax()
    assert (ours.softmax(0) - exact.softmax(0)).abs().max() < tolerance


def test_greedy_follows_the_likeliest_allowed_token_and_feeds_forced_ones_together(zoo):
    path, prompt = zoo.path(), random_tokens(9)
    options = tuple((first, 20, 21, 22, second, 30, 31, 1) for first in (5, 6, 7) for second in (8, 9))
    engine = make_engine(path)
    passes = count_fed_tokens(engine.runner)
    (scores,) = outcomes(engine, [Request(0, prompt, Decoding(), choices=Choices(options, is_greedy=True))])
    first = all_logits(path, prompt)[-1, 5:8].log_softmax(0)
    second = all_logits(path, [*prompt, 5 + int(first.argmax()), 20, 21, 22])[-1, 8:10].log_softmax(0)
    expected = [-math.inf] * 6
    expected[2 * first.argmax() + second.argmax()] = float(first.max() + second.max())
    assert (scores.logprobs, passes) == (pytest.approx(expected, abs=1e-4), [9, 4])

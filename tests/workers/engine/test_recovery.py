import itertools
from dataclasses import replace

import pytest
import torch

from tests.support.engines import (
    answers,
    count_fed_tokens,
    generate,
    make_engine,
    mixed_prompts,
    random_tokens,
    requests_for,
)
from tests.support.oracle import greedy
from workers.engine import step


def limit_memory(runner, most_tokens):
    run = runner.run

    def limited(storage, batch, num_logits):
        if len(batch.tokens) > most_tokens():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(storage, batch, num_logits)

    runner.run = limited


@pytest.mark.parametrize("decoding", [{"temperature": 1, "n": 2}, {"num_beams": 3}])
@pytest.mark.parametrize("in_flight", [1, 3])
def test_running_out_of_memory_shrinks_the_step_and_changes_no_token(zoo, decoding, in_flight):
    engine = make_engine(zoo.path(), zoo.path(blur=0.01), in_flight=in_flight)
    expected, steps = (
        generate(make_engine(zoo.path()), mixed_prompts(), max_new_tokens=8, **decoding),
        itertools.count(),
    )
    limit_memory(engine.runner, lambda: 40 if next(steps) < 5 else 12)
    assert generate(engine, mixed_prompts(), max_new_tokens=8, **decoding) == expected
    assert 6 <= engine.scheduler.limits.chunk_tokens <= 12


def test_the_step_grows_back_after_a_passing_shortage(zoo, monkeypatch):
    monkeypatch.setattr(step, "STEPS_BEFORE_GROWING", 3)
    engine, steps = make_engine(zoo.path(), chunk_tokens=64), itertools.count()
    limit_memory(engine.runner, lambda: 1000 if next(steps) > 1 else 0)
    passes = count_fed_tokens(engine.runner)
    generate(engine, [random_tokens(200, seed) for seed in range(2)], max_new_tokens=1)
    assert passes[:9] == [64, 32, 16, 16, 16, 32, 32, 32, 64]


def test_a_lasting_shortage_is_probed_ever_more_seldom_and_every_row_ends(zoo, monkeypatch):
    monkeypatch.setattr(step, "STEPS_BEFORE_GROWING", 1)
    engine, prompt = make_engine(zoo.path(), chunk_tokens=16), random_tokens(200)
    limit_memory(engine.runner, lambda: 8)
    passes = count_fed_tokens(engine.runner)
    assert generate(engine, [prompt], max_new_tokens=3) == [greedy(zoo.path(), prompt, 3)]
    assert passes.count(16) == 4  # at once, and after 1, 4 and 16 steps


def test_memory_too_small_for_one_token_fails_at_once(zoo):
    engine = make_engine(zoo.path())
    limit_memory(engine.runner, lambda: 0)
    with pytest.raises(torch.OutOfMemoryError):
        generate(engine, mixed_prompts())


@pytest.mark.parametrize("decoding", [{"temperature": 1}, {"num_beams": 4}])
def test_later_samples_are_the_same_without_the_earlier_ones(zoo, decoding):
    engine, (request,) = make_engine(zoo.path()), requests_for([random_tokens(9)], max_new_tokens=6, n=4, **decoding)
    assert answers(engine, [replace(request, first_sample=2)]) == answers(engine, [request])[2:]


def test_presence_and_frequency_penalties_count_the_answers_own_tokens(zoo):
    prompt = random_tokens(9)

    def penalise(ids, scores):
        counts = torch.bincount(ids[0, len(prompt) :], minlength=scores.shape[1])
        return scores + 1.5 * counts - 0.5 * (counts > 0)

    (answer,) = generate(
        make_engine(zoo.path()), [prompt], max_new_tokens=40, frequency_penalty=-1.5, presence_penalty=0.5
    )
    assert answer == greedy(zoo.path(), prompt, 40, processors=[penalise]) != greedy(zoo.path(), prompt, 40)

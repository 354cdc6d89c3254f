"""The scheduler with no model: every sequence is answered with zeros."""

import random

import pytest

from cachelib.layout import BLOCK_SIZE
from tests.support.caches import make_cache
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Row, Sequence
from workers.messages import Decoding, Request
from workers.sampling.grammar import Guides


def add(scheduler, prompt, new_tokens=100, n=1):
    sequence = Sequence.start(Row(Request(0, prompt, Decoding(n=n)), len(prompt) + new_tokens, Guides(None, 0)), 0)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    schedule = scheduler.schedule()
    for work in schedule.work:
        scheduler.cache.commit(work.sequence.cached, len(work.segment.tokens) - len(work.draft))
        if work.num_logits:
            work.sequence.tokens.append(0)
        if work.sequence.num_remaining == 0:
            scheduler.release(work.sequence)
    if schedule.oversized:
        scheduler.abandon(schedule.oversized.row)
    return schedule


def sizes(schedule):
    return [len(work.segment.tokens) for work in schedule.work]


def test_decodes_and_prompt_chunks_share_one_budget():
    scheduler = Scheduler(make_cache(20), chunk_tokens=10, max_sequences=8)
    for token, length in enumerate((4, 20, 3), 1):
        add(scheduler, [token] * length)
    assert [sizes(step(scheduler)) for _ in range(4)] == [[4, 6], [1, 9], [1, 5, 3], [1, 1, 1]]


def test_a_row_waits_for_a_prefix_being_computed_and_others_pass_it():
    scheduler = Scheduler(make_cache(20), chunk_tokens=200, max_sequences=8)
    for prompt in ([1] * 40 + [2] * 8, [1] * 40 + [3] * 2, [4] * 5):
        add(scheduler, prompt)
    assert [sizes(step(scheduler)) for _ in range(2)] == [[48, 5], [1, 1, 2]]


def test_a_rows_samples_are_counted_at_admission():
    scheduler = Scheduler(make_cache(50), chunk_tokens=200, max_sequences=8)
    for token in range(4):
        add(scheduler, [token], n=3)
    assert len(scheduler.schedule().work) == 2


def test_the_newest_is_preempted_and_resumes_from_its_cached_blocks():
    scheduler = Scheduler(make_cache(5), chunk_tokens=200, max_sequences=8)
    old, new = add(scheduler, [1] * 31, new_tokens=4), add(scheduler, [2] * 31)
    assert [sizes(step(scheduler)) for _ in range(3)] == [[31, 31], [1, 1], [1]]
    assert (scheduler.running, list(scheduler.waiting)) == ([old], [new])
    assert [sizes(step(scheduler)) for _ in range(2)] == [[1], [1]]
    assert scheduler.running == [new]


def test_a_draft_is_dropped_before_anyone_is_preempted():
    scheduler = Scheduler(make_cache(1), chunk_tokens=200, max_sequences=8)
    sequence = add(scheduler, [1] * 14)
    step(scheduler)
    sequence.draft = [0] * 4
    schedule = step(scheduler)
    assert (sizes(schedule), schedule.num_preempted) == ([1], 0)


@pytest.mark.parametrize("seed", range(60))
def test_any_load_ends_within_the_limits(seed):
    draw = random.Random(seed)
    cache = make_cache(draw.randint(1, 12), prefix_sharing=seed % 3 != 0)
    scheduler = Scheduler(cache, draw.choice([1, 5, 33, 500]), draw.choice([1, 3, 50]))
    sequences, oversized = [], []
    while len(sequences) < 20 or scheduler.running or scheduler.waiting:
        while len(sequences) < 20 and (draw.random() < 0.5 or not scheduler.running):
            sequences.append(add(scheduler, draw.choices([0, 1], [40, 1], k=draw.randint(1, 90)), draw.randint(1, 40)))
        for sequence in scheduler.running:
            sequence.draft = [1] * min(draw.randint(0, 4), sequence.num_remaining - 1) * sequence.is_decoding
        schedule = step(scheduler)
        assert schedule.work or schedule.oversized, "a step made no progress"
        assert sum(sizes(schedule)) <= scheduler.chunk_tokens
        assert len(scheduler.running) <= scheduler.max_sequences
        oversized += filter(None, [schedule.oversized])
    for sequence in sequences:
        fits = sequence.row.max_length - 1 <= cache.num_pages * BLOCK_SIZE
        assert (sequence.num_remaining == 0, sequence in oversized) == (fits, not fits)
    assert cache.num_free_pages == cache.num_pages


def test_recurrent_state_is_counted_at_admission():
    scheduler = Scheduler(make_cache(3, "recurrent"), chunk_tokens=200, max_sequences=8)
    for token in range(5):
        add(scheduler, [token] * 5)
    schedules = [step(scheduler) for _ in range(3)]
    assert [(sizes(schedule), schedule.num_preempted) for schedule in schedules] == [([5] * 3, 0), *[([1] * 3, 0)] * 2]


def test_a_prompt_larger_than_the_cache_passes_through_a_window():
    scheduler = Scheduler(make_cache(4, "window"), chunk_tokens=1000, max_sequences=8)
    sequence = add(scheduler, list(range(300)), new_tokens=3)
    while scheduler.running or scheduler.waiting:
        assert step(scheduler).oversized is None
    assert sequence.num_generated == 3

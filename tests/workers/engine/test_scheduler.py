"""The scheduler with no model: every sequence is answered with zeros."""

import random
from collections import deque

import numpy as np
import pytest

from cachelib.layout import BLOCK_SIZE
from tests.support.caches import make_cache
from workers.engine.scheduler import Scheduler
from workers.engine.step import StepLimits
from workers.protocol.requests import Decoding, Request, RowError
from workers.sequence import RequestState, SequenceGroup, SequenceTable


def make_scheduler(num_pages, layout="attention", prefix_sharing=True, **limits):
    sequences, cache = SequenceTable(), make_cache(num_pages, layout, prefix_sharing=prefix_sharing)
    sequences.tokens = cache.tokens
    return Scheduler(cache, sequences, StepLimits(**{"chunk_tokens": 200, "max_sequences": 8} | limits))


def add(scheduler, prompt, new_tokens=100, n=1):
    request = Request(0, prompt, Decoding(n=n))
    sequence = scheduler.sequences.start(SequenceGroup(RequestState(request), request, len(prompt) + new_tokens), 0)
    scheduler.sequences.tokens.make_room(sequence.id, sequence.group.max_length)
    scheduler.add(sequence)
    return sequence


def launch(scheduler):
    candidates = scheduler.candidates()
    return None if candidates is None else scheduler.schedule(candidates)


def collect(scheduler, work):
    """Every draft is rejected."""
    sequences = scheduler.sequences
    scheduler.complete(work.ids)
    scheduler.cache.commit(work.ids, np.minimum(work.ends, sequences.tokens.lengths[work.ids]) - work.starts)
    for sequence_id in work.ids[work.num_logits > 0].tolist():
        sequences.tokens.extend(sequence_id, [0])
        sequences.num_draft_tokens[sequence_id] = 0
        if sequences.tokens.lengths[sequence_id] == sequences[sequence_id].group.max_length:
            sequences[sequence_id].group.outcome = []
            scheduler.remove(sequences[sequence_id])


def sizes(work):
    return (work.ends - work.starts).tolist()


def step(scheduler):
    collect(scheduler, work := launch(scheduler))
    return sizes(work)


def test_decodes_and_prompt_chunks_share_one_budget():
    scheduler = make_scheduler(20, chunk_tokens=10)
    for token, length in enumerate((4, 20, 3), 1):
        add(scheduler, [token] * length)
    assert [step(scheduler) for _ in range(4)] == [[4, 6], [1, 9], [1, 5, 3], [1, 1, 1]]


def test_a_row_waits_for_a_prefix_being_computed_and_others_pass_it():
    scheduler = make_scheduler(20)
    for prompt in ([1] * 40 + [2] * 8, [1] * 40 + [3] * 2, [4] * 5):
        add(scheduler, prompt)
    assert [step(scheduler) for _ in range(2)] == [[48, 5], [1, 1, 2]]


def test_a_row_waits_for_a_prefix_that_a_step_in_flight_is_writing():
    scheduler = make_scheduler(20, max_in_flight=2)
    add(scheduler, [1] * 40 + [2] * 8)
    first = launch(scheduler)
    add(scheduler, [1] * 40 + [3] * 2)
    assert launch(scheduler) is None
    collect(scheduler, first)
    assert sizes(launch(scheduler)) == [1, 2]


def test_a_rows_samples_are_counted_at_admission():
    scheduler = make_scheduler(50)
    for token in range(4):
        add(scheduler, [token], n=3)
    assert sizes(launch(scheduler)) == [1, 1]


def test_the_newest_is_preempted_and_resumes_from_its_cached_blocks():
    scheduler = make_scheduler(5)
    add(scheduler, [1] * 31, new_tokens=4)
    new = add(scheduler, [2] * 31)
    assert [step(scheduler) for _ in range(3)] == [[31, 31], [1, 1], [1]]
    assert (scheduler.num_running, list(scheduler.waiting)) == (1, [new])
    assert [step(scheduler) for _ in range(2)] == [[1], [1]]
    assert (scheduler.num_running, new.id in scheduler.cache) == (1, True)


def test_a_draft_is_dropped_before_anyone_is_preempted():
    scheduler = make_scheduler(1)
    sequence = add(scheduler, [1] * 14)
    step(scheduler)
    scheduler.sequences.num_draft_tokens[sequence.id] = 4
    assert (step(scheduler), scheduler.num_preemptions) == ([1], 0)


@pytest.mark.parametrize(
    ("num_rows", "num_stages", "step_sizes"),
    [(20, 1, [10, 10]), (15, 1, [15]), (40, 1, [16, 16]), (12, 3, [4, 4, 4]), (48, 3, [12, 12, 12, 12])],
)
def test_rows_are_shared_out_over_steps_as_far_as_that_pays(num_rows, num_stages, step_sizes):
    limits = {"max_sequences": 16, "num_stages": num_stages, "max_in_flight": num_stages + 1}
    scheduler, in_flight = make_scheduler(200, min_overlapped_tokens=8, **limits), deque()
    for token in range(num_rows):
        add(scheduler, [token])
    for _ in range(20):
        if in_flight:
            collect(scheduler, in_flight.popleft())
        while work := launch(scheduler):
            in_flight.append(work)
    assert [len(work.ids) for work in in_flight] == step_sizes


@pytest.mark.parametrize("seed", range(40))
def test_any_load_ends_within_the_limits(seed):
    draw = random.Random(seed)
    limits = {"chunk_tokens": [1, 5, 33, 500], "max_sequences": [1, 3, 50], "max_in_flight": [1, 2, 5]}
    limits = {name: draw.choice(values) for name, values in limits.items()}
    limits |= {"num_stages": draw.randint(1, limits["max_in_flight"]), "min_overlapped_tokens": draw.choice([1, 4])}
    scheduler = make_scheduler(draw.randint(1, 16), prefix_sharing=seed % 3 != 0, **limits)
    sequences, groups, in_flight = scheduler.sequences, [], deque()
    for _ in range(9000):
        while len(groups) < 20 and (draw.random() < 0.5 or not sequences):
            groups.append(
                add(scheduler, draw.choices([0, 1], [40, 1], k=draw.randint(1, 90)), draw.randint(1, 40)).group
            )
        if not sequences:
            break
        while (candidates := scheduler.candidates()) is not None:
            for sequence_id in candidates[scheduler.num_uncomputed(candidates) == 1]:
                room = sequences[sequence_id].group.max_length - sequences.tokens.lengths[sequence_id] - 1
                sequences.num_draft_tokens[sequence_id] = min(draw.randint(0, 4), room)
            if (work := scheduler.schedule(candidates)) is None:
                break
            assert sum(sizes(work)) <= limits["chunk_tokens"]
            assert len(work.ids) <= limits["max_sequences"]
            in_flight.append(work)
        ids = [sequence_id for work in in_flight for sequence_id in work.ids.tolist()]
        assert len(set(ids)) == len(ids) <= scheduler.num_running <= scheduler.limits.max_running
        assert all(sequence_id in scheduler.cache for sequence_id in ids)
        assert in_flight or sequences.ended, "a step made no progress"
        while sequences.ended:
            scheduler.remove(*sequences.ended.pop().members.values())
        if in_flight:
            collect(scheduler, in_flight.popleft())
    for group in groups:
        fits = group.max_length - 1 <= scheduler.cache.num_pages * BLOCK_SIZE
        assert group.outcome == [] if fits else isinstance(group.outcome, RowError)
    assert scheduler.cache.num_free_pages == scheduler.cache.num_pages


def test_recurrent_state_is_counted_at_admission():
    scheduler = make_scheduler(3, "recurrent")
    for token in range(5):
        add(scheduler, [token] * 5)
    assert [step(scheduler) for _ in range(3)] == [[5] * 3, [1] * 3, [1] * 3]
    assert scheduler.num_preemptions == 0


def test_a_prompt_larger_than_the_cache_passes_through_a_window():
    scheduler = make_scheduler(4, "window", chunk_tokens=1000)
    group = add(scheduler, list(range(300)), new_tokens=3).group
    while scheduler.sequences:
        step(scheduler)
    assert group.outcome == []

from array import array
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pytest

from pipeline.cluster.actor import Held
from pipeline.cluster.dispatcher import Dispatcher, ShardQueue
from pipeline.cluster.pool import Replies
from pipeline.cluster.sizing import Node, plan_actors
from pipeline.resume.keys import digest, id_digest
from pipeline.run.progress import describe
from pipeline.spec.resources import ClusterSpec
from workers.protocol.engine import Report
from workers.protocol.requests import Decoding, Request, Result, RowError, Sample, Scores, Vector
from workers.protocol.wire import (
    Shard,
    deserialize_report,
    deserialize_shard,
    outcomes_in,
    results_batch,
    serialize_report,
    serialize_shard,
)

GIB = 1 << 30


def test_rows_with_one_prefix_form_one_shard():
    queue = ShardQueue()
    topics = [1, 2, 3] * 9 + [1, 1, 3]
    queue.extend(Shard.of([Request(row, [topic] * 40 + [row], Decoding()) for row, topic in enumerate(topics)]))
    shards = [queue.take(10).requests() for _ in range(3)]
    assert [[request.prompt[0] for request in shard] for shard in shards] == [[1] * 11, [2] * 9, [3] * 10]


def test_shards_with_other_prefixes_sort_as_whole_prompts():
    groups = [[[7] * length + [row] for row in (9, 1, 8)] for length in (200, 70, 0, 200)]
    shard = Shard.joined([Shard.of([Request(0, prompt, Decoding()) for prompt in prompts]) for prompts in groups])
    expected = sorted(prompt for prompts in groups for prompt in prompts)
    assert [list(request.prompt) for request in shard.sorted().requests()] == expected
    assert (shard.num_shared_tokens(0, 3), shard.num_shared_tokens(0, 10)) == (70, 200)


def test_a_shard_carries_each_prefix_once_and_arrives_whole():
    prompts = [[topic] * 1000 + [row] * (row % 3) for topic in (7, 70_000) for row in range(50)]
    decoding = Decoding()
    requests = [Request(row, prompt, decoding, b"id", first_sample=row % 2) for row, prompt in enumerate(prompts)]
    shard = serialize_shard(Shard.of(requests))
    assert deserialize_shard(shard) == [replace(request, prompt=array("i", request.prompt)) for request in requests]
    assert len(shard) < 2 * 4000 + 100 * len(requests)


def test_a_report_arrives_whole():
    sample = Sample("hi", [3, 200_000], "length", [-0.5, -2.0], [[(3, -0.5)], []], "hm", None, 2)
    outcomes = [
        RowError("worker", "lost"),
        Scores([-1.0], [True], sample),
        Vector(b""),
        [sample, Sample("", [], "stop")],
    ]
    sent = Report([Result(row, outcome) for row, outcome in enumerate(outcomes)], steps=9)
    report, results = deserialize_report(serialize_report(sent))
    assert (report, results["row"].to_pylist(), outcomes_in(results)) == (Report(steps=9), [0, 1, 2, 3], outcomes)


class PacedActor:
    """Answers `pace` rows at each poll."""

    engine = SimpleNamespace(max_sequences=8, steps_in_flight=1)
    is_busy, is_draining, advanced_at, rows_done = False, False, float("inf"), 0

    def __init__(self, pace):
        self.pace, self.held = pace, Held()
        self.exchange = self.held.add

    def answer(self):
        results = [Result(row, []) for row in self.held.requests.rows[-self.pace :].tolist()]
        return [(self, self.held.take(pa.table(results_batch(results))))] if results else []


def test_faster_actors_pull_more_and_the_input_is_read_only_as_needed():
    slow, fast = actors = [PacedActor(1), PacedActor(4)]
    pool = SimpleNamespace(ready=actors, placed=actors, poll=lambda seconds: Replies(slow.answer() + fast.answer()))
    dispatcher, num_read, answered = Dispatcher(pool), 0, []
    while num_read < 1000 or not dispatcher.is_idle:
        while num_read < 1000 and dispatcher.wants_rows:
            dispatcher.add(Shard.of([Request(row, [row], Decoding()) for row in range(num_read, num_read + 10)]))
            num_read += 10
        answered += dispatcher.outcomes()
        assert max(actor.held.load for actor in actors) <= 20
        assert num_read - len(answered) <= 2 * 20 + 32 + 10
    assert sorted(answered) == list(range(1000))
    assert fast.rows_done > 3 * slow.rows_done > 0


def test_many_actors_that_get_no_rows_are_asked_for_results_only_in_rounds(monkeypatch):
    clock, calls, actors = SimpleNamespace(now=0.0), [], [PacedActor(1) for _ in range(100)]
    monkeypatch.setattr("pipeline.cluster.dispatcher.time", SimpleNamespace(monotonic=lambda: clock.now))

    def poll(seconds):
        clock.now += min(seconds, 0.01) + 0.001  # actors that are short of rows reply after every step
        return Replies()

    dispatcher = Dispatcher(SimpleNamespace(ready=actors, placed=actors, poll=poll))
    dispatcher.add(Shard.of([Request(row, [row], Decoding()) for row in range(100)]))
    dispatcher.advance()
    for actor in actors:
        actor.exchange = calls.append
    while clock.now < 1.2:
        dispatcher.advance()
    assert len(calls) == 2 * len(actors)


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_follow_up_goes_to_the_actor_that_has_its_conversation_while_that_lives(is_lost):
    actors = [PacedActor(1), PacedActor(1)]
    pool = SimpleNamespace(ready=actors, placed=actors, poll=lambda seconds: Replies([*actors[-1].answer()]))
    dispatcher = Dispatcher(pool)
    dispatcher.add(Shard.of([Request(row, [row], Decoding()) for row in range(6)]))
    (answered,) = dispatcher.outcomes()
    pool.poll = lambda seconds: Replies()
    dispatcher.add(Shard.of([Request(10, [answered, 1], Decoding(), follows=answered)]))
    expected = actors[0] if is_lost else actors[1]
    pool.ready = pool.placed = actors[:1] if is_lost else actors
    actors[0].answer()  # which makes room
    dispatcher.advance()
    assert [actor for actor in actors if 10 in actor.held.requests.rows] == [expected]


def node(cpus, gpus=0, memory=64, busy_gpus=0, **others):
    total = {"CPU": cpus, "GPU": gpus, "memory": memory * GIB, **others}
    return Node(total, total | {"GPU": gpus - busy_gpus})


@pytest.mark.parametrize(
    ("nodes", "keys", "expected"),
    [
        ([node(8)], {}, (1, 8, 0)),
        ([node(8)], {"actors": 2}, (2, 4, 0)),
        ([node(8)], {"cpus_per_actor": 3}, (2, 3, 0)),
        ([node(0), node(64)], {}, (4, 16, 0)),
        ([node(64, memory=8)], {}, (1, 64, 0)),
        ([node(0)], {"min_actors": 3, "gpus_per_actor": 1}, (3, 1, 1)),
        ([node(4), node(32, 4, busy_gpus=1), node(4, 2)], {}, (5, 2, 1)),
        ([node(2, 4)], {}, (4, 0, 1)),
        ([node(16, 2)], {"gpus_per_actor": 0.4}, (4, 4, 0.4)),
        ([node(16, 5), node(16, 1)], {"gpus_per_actor": 2}, (2, 4, 2)),
        ([node(8, 1), node(8, 2, **{"accelerator_type:L4": 1})], {"accelerator_type": "L4"}, (2, 4, 1)),
    ],
)
def test_actors_are_sized_to_the_cluster(nodes, keys, expected):
    plan = plan_actors(ClusterSpec(**keys), nodes, 4 * GIB, 1000)
    assert (plan.count, plan.size.cpus, plan.size.gpus) == expected


def test_a_rows_key_ignores_how_it_was_stored():
    assert digest({"m": {"a": 1, "padding": None}, "n": None}, "mn") == digest({"m": {"a": 1}}, "m")
    assert (
        len(
            {
                digest(dict(zip("mn", pair, strict=True)), "mn")
                for pair in [("1", "23"), ("12", "3"), (1, "23"), ("123", None)]
            }
        )
        == 4
    )
    assert id_digest(7) == id_digest("7") == id_digest(7.0) != id_digest("07")


def test_progress_text():
    assert describe(20, 0, 20, 0, 4, None) == "20/20 rows, 5.0 rows/s"
    assert describe(1100, 100, 3100, 200, 2, 100) == "1,100/3,100 rows, 100 failed, 100 tokens/s, 0:01:40 left"

import time
from types import SimpleNamespace

import pyarrow as pa
import pytest

from pipeline.cluster.sizing import Node, plan_actors
from pipeline.dispatch import Dispatcher
from pipeline.errors import JobError
from pipeline.identity import RowIdentities
from pipeline.parts import Batch, Part
from pipeline.prefetch import Prefetcher
from pipeline.progress import describe
from pipeline.sharding import ShardQueue
from pipeline.spec.job import ClusterSpec
from workers.messages import Decoding, Request, Result

GIB = 1 << 30


def test_rows_with_one_prefix_form_one_shard():
    queue = ShardQueue()
    topics = [1, 2, 3] * 9 + [1, 1, 3]
    queue.extend([Request(row, [topic] * 40 + [row], Decoding()) for row, topic in enumerate(topics)])
    assert [[request.prompt[0] for request in queue.take(10)] for _ in range(3)] == [[1] * 11, [2] * 9, [3] * 10]


class PacedActor:
    """Answers `pace` rows at each poll."""

    engine, is_busy = SimpleNamespace(max_sequences=8), False

    def __init__(self, pace):
        self.pace, self.rows, self.done = pace, {}, 0

    def exchange(self, requests):
        self.rows |= {request.row: 1 for request in requests}

    def answer(self):
        time.sleep(0.0005)  # lets the reader's thread run, as waiting on Ray does
        rows = [self.rows.popitem()[0] for _ in range(min(self.pace, len(self.rows)))]
        self.done += len(rows)
        return [Result(row, []) for row in rows]


def test_faster_actors_pull_more_and_the_input_is_read_only_as_needed():
    slow, fast = actors = [PacedActor(1), PacedActor(4)]
    pool = SimpleNamespace(ready=actors, placed=actors, poll=lambda: slow.answer() + fast.answer())
    read, written = [], []

    def parts():
        for index in range(100):
            read.append(part := Part(index, 10 * index, pa.table({"a": range(10)}), [1] * 10))
            yield Batch(part, [Request(row, [row], Decoding()) for row in part.rows])

    dispatcher = Dispatcher(pool, Prefetcher(parts()), written.append, 1)
    while not dispatcher.is_done:
        dispatcher.advance()
        assert max(len(actor.rows) for actor in actors) <= 20
        assert 10 * len(read) - dispatcher.tally.rows <= 2 * 20 + 32 + 20
    assert sorted(part.index for part in written) == list(range(100))
    assert slow.done + fast.done == 1000
    assert fast.done > slow.done > 0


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
        ([node(8, 1), node(8, 2, **{"accelerator_type:L4": 1})], {"accelerator_type": "L4"}, (2, 4, 1)),
    ],
)
def test_actors_are_sized_to_the_cluster(nodes, keys, expected):
    plan = plan_actors(ClusterSpec(**keys), nodes, 4 * GIB, 1000)
    assert (plan.count, plan.size.cpus, plan.size.gpus) == expected


def test_identities():
    by_content = RowIdentities(None)
    first, second = (by_content.identify({"m": {"a": 1, "padding": None}}) for _ in range(2))
    assert RowIdentities(None).identify({"m": {"a": 1}}) == first != second

    by_id = RowIdentities("id")
    assert by_id.identify({"id": 7, "text": "a"}) == RowIdentities("id").identify({"id": "7", "text": "b"})
    with pytest.raises(JobError, match="the id 7 appears twice"):
        by_id.identify({"id": 7})


def test_progress_text():
    assert describe(1100, 100, 3100, 5000, 50) == "1,100/3,100 rows, 100 failed, 100 tokens/s, 0:01:40 left"
    assert describe(0, 0, None, 0, 0) == "0 rows, 0 tokens/s"

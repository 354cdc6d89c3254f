"""Gets exactly one result for each request, whatever happens to the actors.

Actors pull: each holds a batch of rows for each step in flight and one more that waits, and gets more as
it reports results. A row may run twice; its answer is the same, and only the first counts.
"""

import math
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from itertools import accumulate, islice

from cachelib.tokens import TOKEN_BYTES
from pipeline.cluster.actor import Actor
from pipeline.cluster.pool import ActorFailure, ActorPool
from pipeline.errors import RunError
from workers.protocol.requests import Request, Result, RowError
from workers.protocol.wire import num_shared_bytes, prompt_bytes

IDLE_SECONDS = 3.0  # after this, an actor helps with rows that others are slow with
MAX_FAILURES_IN_A_ROW = 10  # beyond two for each actor
POISON_GROUPS = 8  # that a dead actor's rows are split into
MAX_DEATHS_ALONE = 2  # before a row is given up
INSEPARABLE = 64  # more doublings of shared tokens than any prompt has


class Dispatcher:
    def __init__(self, pool: ActorPool) -> None:
        self._pool, self._queue, self._poison_rows = pool, ShardQueue(), PoisonRowSearch()
        self._unanswered: dict[int, Request] = {}
        self._copied: set[int] = set()
        self._isolating: dict[Actor, int] = {}  # with the size of its group
        self._failures_in_a_row = 0
        self._answered_by: dict[int, Actor] = {}  # in the last `advance`
        self._follow_ups: dict[Actor, list[Request]] = defaultdict(list)

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    @property
    def wants_rows(self) -> bool:
        return self._queue.size < max(map(_capacity, self._pool.ready), default=0) * len(self._pool.placed)

    def add(self, requests: list[Request]) -> None:
        """One that follows a row which was just answered goes to that row's actor, which has its KV cache."""
        self._queue.extend([request for request in requests if request.follows not in self._answered_by])
        for request in requests:
            if actor := self._answered_by.get(request.follows):
                self._follow_ups[actor].append(request)
        self._unanswered |= {request.row: request for request in requests}

    def advance(self) -> list[tuple[Request, Result]]:
        """Hands out work, then takes in whatever the actors report within a moment."""
        self._hand_out()
        replies, settled, self._answered_by = self._pool.poll(), [], {}
        for actor, result in replies.results:
            if request := self._unanswered.pop(result.row, None):
                actor.rows_done += 1
                self._answered_by[result.row] = actor
                settled.append((request, result))
                self._failures_in_a_row = 0
        for failure in replies.failures:
            settled += ((self._unanswered.pop(result.row), result) for result in self._recover(failure))
        self._hand_out()
        return settled

    def _hand_out(self) -> None:
        actors = self._pool.ready
        for actor in [actor for actor in self._follow_ups if actor not in actors or actor in self._isolating]:
            self._queue.put_back(self._follow_ups.pop(actor))
        # Near the end, or in a small job, the first actor must not take what others could run.
        total = self._queue.size + sum(actor.load for actor in actors)
        fair_share = math.ceil(total / max(len(self._pool.placed), 1))
        # When rows are short, they go to the actors that would run out first.
        for actor in sorted((actor for actor in actors if not actor.is_busy), key=lambda actor: actor.load):
            if not actor.rows:
                self._isolating.pop(actor, None)
            shard: list[Request] = []
            if self._poison_rows.groups and not actor.rows:
                shard = self._poison_rows.groups.popleft()
                self._isolating[actor] = len(shard)
            elif actor not in self._isolating:
                limit = min(_capacity(actor), fair_share)
                # Shards are kept large, so that a prefix's rows arrive together.
                if actor in self._follow_ups:
                    shard = self._follow_ups.pop(actor)
                    limit -= sum(request.num_sequences for request in shard)
                if self._queue.size and (room := limit - actor.load) > max(limit, 0) // 4:
                    shard += self._queue.take(room)
                elif not shard and not actor.rows and time.monotonic() - actor.advanced_at > IDLE_SECONDS:
                    shard = self._stragglers(actor)
            if shard or actor.rows:
                actor.exchange(shard)

    def _stragglers(self, helper: Actor) -> list[Request]:
        """Rows that have been out for longer than the helper needs for one, the last sent first."""
        before = time.monotonic() - helper.latency
        held = [row for actor in self._pool.ready if actor not in self._isolating for row in actor.rows.values()]
        shard, room = [], _capacity(helper) // 2
        for request, sent_at in reversed(held):
            if room > 0 and sent_at < before and request.row in self._unanswered and request.row not in self._copied:
                shard.append(request)
                room -= request.num_sequences
        self._copied.update(request.row for request in shard)
        return shard[::-1]

    def _recover(self, failure: ActorFailure) -> list[Result]:
        group_size = self._isolating.pop(failure.actor, None)
        # A copied row is taken back only from the last of its two holders.
        held = [request for request, _ in failure.actor.rows.values() if request.row in self._unanswered]
        orphans = [request for request in held if request.row not in self._copied]
        self._copied.difference_update(failure.actor.rows)
        if failure.is_node_lost:
            if group_size and orphans:
                self._poison_rows.groups.appendleft(orphans)
            else:
                self._queue.put_back(orphans)
            return []
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW + 2 * len(self._pool.placed):
            raise RunError(
                f"{self._failures_in_a_row} actors were lost with no row done between. The last: {failure.reason}"
            )
        return self._poison_rows.bisect(orphans, failure.reason, was_alone=group_size == 1)


def _capacity(actor: Actor) -> int:
    return (actor.engine.steps_in_flight + 1) * actor.engine.max_sequences


class ShardQueue:
    """Sizes count sequences: a row's samples or beams, for each window of a recording."""

    def __init__(self) -> None:
        self._requests: deque[Request] = deque()
        self.size = 0

    def extend(self, requests: list[Request]) -> None:
        """Sorting makes neighbours of the prompts that share most, and of encoder inputs that need least padding."""
        self._requests.extend(sorted(requests, key=_order))
        self.size += sum(request.num_sequences for request in requests)

    def put_back(self, requests: list[Request]) -> None:
        self._requests.extendleft(reversed(requests))
        self.size += sum(request.num_sequences for request in requests)

    def take(self, size: int) -> list[Request]:
        """Requests of about this size in all. The cut moves by up to a quarter, to where the least is shared."""
        queue = self._requests
        count = bisect_left(list(accumulate(request.num_sequences for request in islice(queue, size))), size) + 1
        if count < len(queue):
            first, last = count - count // 4, min(count + count // 4, len(queue) - 1)
            # In sorted order, no two neighbours share less than the two ends do.
            least = self._shared(first - 1, last)
            ends = sorted(range(first, last + 1), key=lambda end: abs(end - count))
            count = next((end for end in ends if self._shared(end - 1, end) <= least), count)
        shard = [queue.popleft() for _ in range(min(count, len(queue)))]
        self.size -= sum(request.num_sequences for request in shard)
        return shard

    def _shared(self, first: int, second: int) -> int:
        """In doublings: a few more shared tokens are not worth an uneven cut. Keeping a row's questions together is."""
        request = self._requests[first]
        num_shared = num_shared_bytes(prompt_bytes(request), prompt_bytes(self._requests[second])) // TOKEN_BYTES
        return INSEPARABLE if 0 < request.fork_length <= num_shared else num_shared.bit_length()


def _order(request: Request) -> bytes:
    """Bytes compare fastest, and put equal beginnings side by side as tokens would."""
    key = prompt_bytes(request)
    for encoder_input in reversed(request.encoder_inputs):
        key = (2**32 - 1 - encoder_input.length).to_bytes(4) + encoder_input.key + key
    return key


class PoisonRowSearch:
    """Finds a row that kills actors.

    The rows that a dead actor held are split into groups, each of which runs alone on an actor. A group that kills is
    split again. Only a row that keeps killing when alone is given up.
    """

    def __init__(self) -> None:
        self.groups: deque[list[Request]] = deque()
        self._deaths_alone: Counter[int] = Counter()

    def bisect(self, requests: list[Request], reason: str, was_alone: bool) -> list[Result]:
        """Returns the row's error, if this death gives one up."""
        if was_alone and len(requests) == 1:
            row = requests[0].row
            self._deaths_alone[row] += 1
            if self._deaths_alone[row] >= MAX_DEATHS_ALONE:
                return [Result(row, RowError("worker", f"every actor that ran this row was lost: {reason}"))]
        self.groups.extendleft(requests[start::POISON_GROUPS] for start in range(min(POISON_GROUPS, len(requests))))
        return []

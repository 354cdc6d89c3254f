"""Gets exactly one result for each request, whatever happens to the actors.

Actors pull: each holds a batch of rows for each step in flight and one more that waits, and gets more as
it reports results. A row may run twice; its answer is the same, and only the first counts.
"""

import math
import time
from collections import Counter, defaultdict, deque

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from pipeline.cluster.actor import Actor, Answered
from pipeline.cluster.pool import POLL_SECONDS, ActorFailure, ActorPool
from pipeline.errors import RunError
from workers.protocol.requests import NO_ROW, Answer, Result, RowError
from workers.protocol.wire import NO_REQUESTS, Shard, outcomes_in, results_batch

IDLE_SECONDS = 3.0  # after this, an actor helps with rows that others are slow with
# A call costs the driver about a millisecond, and an actor that is short of rows replies after every step. So calls
# that bring no rows go out in rounds, which are further apart the more actors there are.
ROUND_SECONDS_PER_ACTOR = 0.02
MAX_ROUND_SECONDS = 0.5
MAX_FAILURES_IN_A_ROW = 10  # beyond two for each actor
POISON_GROUPS = 8  # that a dead actor's rows are split into
MAX_DEATHS_ALONE = 2  # before a row is given up
INSEPARABLE = 64  # more doublings of shared tokens than any prompt has


class Dispatcher:
    def __init__(self, pool: ActorPool) -> None:
        self._pool, self._queue, self._poison_rows = pool, ShardQueue(), PoisonRowSearch()
        self._unanswered: set[int] = set()
        self._copied: set[int] = set()
        self._isolating: dict[Actor, int] = {}  # with the size of its group
        self._failures_in_a_row = 0
        self._next_round_at = 0.0
        self._answered_by: list[tuple[Actor, npt.NDArray[np.int64]]] = []  # the rows of the last `advance`
        self._follow_ups: dict[Actor, list[Shard]] = defaultdict(list)

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    @property
    def wants_rows(self) -> bool:
        return self._queue.size < max(map(_capacity, self._pool.ready), default=0) * len(self._pool.placed)

    def add(self, shard: Shard) -> None:
        """A request that follows a row which was just answered goes to that row's actor, which has its KV cache."""
        self._unanswered.update(shard.rows.tolist())
        for actor, rows in self._answered_by if (shard.numbers["follows"] != NO_ROW).any() else ():
            if (is_its := np.isin(shard.numbers["follows"], rows)).any():
                self._follow_ups[actor].append(shard[is_its])
                shard = shard[~is_its]
        self._queue.extend(shard)

    def advance(self, seconds: float = POLL_SECONDS) -> Answered | None:
        """Hands out work, then takes in whatever the actors report within that time."""
        self._hand_out()
        if any(actor.held.load and not actor.is_busy for actor in self._pool.ready):
            seconds = max(min(seconds, self._next_round_at - time.monotonic()), 0)
        replies, settled, self._answered_by = self._pool.poll(seconds=seconds), [], []
        for actor, answered in replies.results:
            if len((answered := self._first_answers(answered)).requests):
                actor.rows_done += len(answered.requests)
                self._answered_by.append((actor, answered.requests.rows))
                settled.append(answered)
                self._failures_in_a_row = 0
        settled += map(self._first_answers, filter(None, map(self._recover, replies.failures)))
        self._hand_out()
        if not settled:
            return None
        requests, results = zip(*settled, strict=True)
        return Answered(Shard.joined(requests), pa.concat_tables(results))

    def outcomes(self) -> dict[int, Answer | RowError]:
        """`advance`, by row, for callers with few requests."""
        if not (answered := self.advance()):
            return {}
        return dict(zip(answered.requests.rows.tolist(), outcomes_in(answered.results), strict=True))

    def _first_answers(self, answered: Answered) -> Answered:
        rows = answered.requests.rows.tolist()
        if not self._unanswered.issuperset(rows):
            answered = answered.where(_is_in(self._unanswered, answered.requests))
        self._unanswered.difference_update(rows)
        return answered

    def _hand_out(self) -> None:
        actors, num_placed = [actor for actor in self._pool.ready if not actor.is_draining], len(self._pool.placed)
        for actor in [actor for actor in self._follow_ups if actor not in actors or actor in self._isolating]:
            self._queue.put_back(Shard.joined(self._follow_ups.pop(actor)))
        # Near the end, or in a small job, the first actor must not take what others could run.
        total = self._queue.size + sum(actor.held.load for actor in actors)
        fair_share = math.ceil(total / max(num_placed, 1))
        # When rows are short, they go to the actors that would run out first.
        for actor in sorted((actor for actor in actors if not actor.is_busy), key=lambda actor: actor.held.load):
            if is_idle := not actor.held.load:
                self._isolating.pop(actor, None)
            shard = NO_REQUESTS
            if self._poison_rows.groups and is_idle:
                shard = self._poison_rows.groups.popleft()
                self._isolating[actor] = len(shard)
            elif actor not in self._isolating:
                shard, limit = Shard.joined(self._follow_ups.pop(actor, [])), min(_capacity(actor), fair_share)
                # Shards are kept large, so that a prefix's rows arrive together.
                if self._queue.size and (room := limit - actor.held.load - shard.num_sequences) > limit // 4:
                    shard = Shard.joined([shard, self._queue.take(room)])
                elif is_idle and not shard and time.monotonic() - actor.advanced_at > IDLE_SECONDS:
                    shard = self._stragglers(actor)
            if shard:
                actor.exchange(shard)
        self._ask_for_results()

    def _ask_for_results(self) -> None:
        """Of the actors that hold rows, and were given no more."""
        actors, now = self._pool.ready, time.monotonic()
        if now < self._next_round_at:
            return
        self._next_round_at = now + min(ROUND_SECONDS_PER_ACTOR * (len(actors) - 1), MAX_ROUND_SECONDS)
        for actor in actors:
            if actor.held.load and not actor.is_busy:
                actor.exchange(NO_REQUESTS)

    def _stragglers(self, helper: Actor) -> Shard:
        """Rows that have been out for longer than the helper needs for one. Those sent last are taken first."""
        before = time.monotonic() - helper.held.latency
        holders = (actor.held for actor in self._pool.ready if actor not in self._isolating)
        late = Shard.joined([held.requests[held.sent_at < before] for held in holders])
        late = late[_is_in(self._unanswered, late) & ~_is_in(self._copied, late)]
        sizes = late.numbers["num_sequences"]
        shard = late[sizes.sum() - np.cumsum(sizes) < _capacity(helper) // 2]
        self._copied.update(shard.rows.tolist())
        return shard

    def _recover(self, failure: ActorFailure) -> Answered | None:
        """The error of a row that is given up."""
        group_size, held = self._isolating.pop(failure.actor, None), failure.actor.held.requests
        # A copied row is taken back only from the last of its two holders.
        orphans = held[_is_in(self._unanswered, held) & ~_is_in(self._copied, held)]
        self._copied.difference_update(held.rows.tolist())
        if failure.is_node_lost:
            if group_size and orphans:
                self._poison_rows.groups.appendleft(orphans)
            else:
                self._queue.put_back(orphans)
            return None
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW + 2 * len(self._pool.placed):
            raise RunError(
                f"{self._failures_in_a_row} actors were lost with no row done between. The last: {failure.reason}"
            )
        if not self._poison_rows.bisect(orphans, was_alone=group_size == 1):
            return None
        error = RowError("worker", f"every actor that ran this row was lost: {failure.reason}")
        return Answered(orphans, pa.Table.from_batches([results_batch([Result(int(orphans.rows[0]), error)])]))


def _capacity(actor: Actor) -> int:
    return (actor.engine.steps_in_flight + 1) * actor.engine.max_sequences


def _is_in(rows: set[int], shard: Shard) -> npt.NDArray[np.bool_]:
    return np.fromiter(map(rows.__contains__, shard.rows.tolist()), bool, len(shard))


class ShardQueue:
    """Sizes count sequences: a row's samples or beams, for each window of a recording."""

    def __init__(self) -> None:
        self._shards: deque[Shard] = deque()
        self.size = 0

    def extend(self, shard: Shard) -> None:
        if shard:
            self._shards.append(shard.sorted())
            self.size += shard.num_sequences

    def put_back(self, shard: Shard) -> None:
        if shard:
            self._shards.appendleft(shard)
            self.size += shard.num_sequences

    def take(self, size: int) -> Shard:
        """Requests of about this size in all. The cut moves by up to a quarter, to where the least is shared."""
        front = self._pop(size + size // 4 + 2)
        count = int(np.searchsorted(np.cumsum(front.numbers["num_sequences"][:size]), size)) + 1
        if count < len(front):
            first, last = count - count // 4, min(count + count // 4, len(front) - 1)
            # In sorted order, no two neighbours share less than the two ends do.
            least = _shared(front, first - 1, last)
            ends = (end for step in range(count // 4 + 1) for end in (count - step, count + step) if end <= last)
            count = next((end for end in ends if _shared(front, end - 1, end) <= least), count)
        self.put_back(front[count:])
        return front[:count]

    def _pop(self, count: int) -> Shard:
        """At least so many requests, or all."""
        shards: list[Shard] = []
        while self._shards and count > 0:
            shards.append(shard := self._shards.popleft())
            if len(shard) > count and len(shards) > 1:  # the rest need not be copied
                shards[-1] = shard[:count]
                self._shards.appendleft(shard[count:])
            count -= len(shard)
        front = Shard.joined(shards)
        self.size -= front.num_sequences
        return front


def _shared(shard: Shard, first: int, second: int) -> int:
    """In doublings: a few more shared tokens are not worth an uneven cut. Keeping a row's questions together is."""
    num_shared = shard.num_shared_tokens(first, second)
    return INSEPARABLE if 0 < shard.numbers["fork_length"][first] <= num_shared else num_shared.bit_length()


class PoisonRowSearch:
    """Finds a row that kills actors.

    The rows that a dead actor held are split into groups, each of which runs alone on an actor. A group that kills is
    split again. Only a row that keeps killing when alone is given up.
    """

    def __init__(self) -> None:
        self.groups: deque[Shard] = deque()
        self._deaths_alone: Counter[int] = Counter()

    def bisect(self, shard: Shard, was_alone: bool) -> bool:
        """Returns whether this death gives the shard's one row up."""
        if was_alone and len(shard) == 1:
            self._deaths_alone[row := int(shard.rows[0])] += 1
            if self._deaths_alone[row] >= MAX_DEATHS_ALONE:
                return True
        self.groups.extendleft(shard[start::POISON_GROUPS] for start in range(min(POISON_GROUPS, len(shard))))
        return False

"""Moves rows from the input, through the actors, to finished parts.

Actors pull: each holds at most two batches of rows, one running and one waiting, and gets more as
it reports results. The input is read only as far as that needs, so memory stays bounded.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.cluster.pool import Actor, ActorPool
from pipeline.parts import Batch, Part
from pipeline.prefetch import Prefetcher
from pipeline.sharding import ShardQueue
from workers.messages import Result, RowError


@dataclass
class Tally:
    rows: int = 0
    rows_failed: int = 0
    prompt_tokens: int = 0
    first_error: str | None = None
    last_result_at: float = 0.0


class Dispatcher:
    def __init__(
        self,
        pool: ActorPool,
        parts: Prefetcher[Batch],
        write: Callable[[Part], None],
        sequences_per_row: int,
    ) -> None:
        self.tally = Tally()
        self._pool, self._parts, self._write = pool, parts, write
        self._sequences_per_row = sequences_per_row
        self._queue = ShardQueue()
        self._part_of: dict[int, Part] = {}  # for each row that is queued or on an actor
        self._input_ended = False

    @property
    def is_done(self) -> bool:
        return self._input_ended and not self._part_of

    def advance(self) -> None:
        """Hands out work, then takes in whatever the actors report within a moment."""
        self._read_ahead()
        self._hand_out()
        if self._part_of:
            for result in self._pool.poll():
                self._settle(self._part_of.pop(result.row), result)

    def _capacity(self, actor: Actor) -> int:
        return 2 * math.ceil(actor.engine.max_sequences / self._sequences_per_row)

    def _read_ahead(self) -> None:
        wanted = max(map(self._capacity, self._pool.ready)) * len(self._pool.placed)
        # Waiting for the reader is harmless only if there is nothing to collect meanwhile.
        while not self._input_ended and self._queue.size < wanted and (self._parts.is_ready or not self._part_of):
            if (batch := self._parts.take()) is None:
                self._input_ended = True
                return
            self._queue.extend(batch.requests)
            self._part_of |= {request.row: batch.part for request in batch.requests}
            self.tally.prompt_tokens += sum(request.num_input_tokens for request in batch.requests)
            for failure in batch.failures:
                self._settle(batch.part, failure)

    def _hand_out(self) -> None:
        # Near the end, or in a small job, the first actor must not take what others could run.
        loads = {actor: sum(actor.rows.values()) for actor in self._pool.ready}
        fair_share = math.ceil((self._queue.size + sum(loads.values())) / len(self._pool.placed))
        for actor, load in loads.items():
            if not actor.is_busy:
                limit = min(self._capacity(actor), fair_share)
                room = limit - load
                # Shards are kept large, so that a prefix's rows arrive together.
                shard = self._queue.take(room) if room > limit // 4 else []
                if shard or actor.rows:
                    actor.exchange(shard)

    def _settle(self, part: Part, result: Result) -> None:
        self.tally.rows += 1
        self.tally.last_result_at = time.monotonic()
        if isinstance(result.outcome, RowError):
            self.tally.rows_failed += 1
            self.tally.first_error = self.tally.first_error or result.outcome.message
        part.outcomes[result.row] = result.outcome
        if part.is_complete:
            self._write(part)

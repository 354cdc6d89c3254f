"""The driver's loop: rows from the feed, through the actors, into the journal."""

import time
from collections.abc import Callable
from contextlib import closing, suppress

from pipeline.cluster.dispatcher import Dispatcher
from pipeline.cluster.pool import POLL_SECONDS, ActorPool
from pipeline.cluster.prompt_workers import PromptWorkers
from pipeline.errors import RunError
from pipeline.resume.journal import Destination, Journal
from pipeline.resume.keys import ANSWERED, FAILED, RETRY
from pipeline.resume.writer import OutputWriter
from pipeline.run.feed import Batch, Prefetcher, batch_of, read_batches
from pipeline.run.follow_ups import Conversations, WaitingRoom
from pipeline.run.plan import RunPlan
from pipeline.run.progress import RunStats
from pipeline.task import SKIPPED, Ask, Record, error_record
from workers.protocol.requests import NO_ROW, Request, Result, RowError

NOT_ASKED: Record = {"finish_reason": SKIPPED, "num_generated_tokens": 0}


class RunLoop:
    def __init__(
        self, plan: RunPlan, writer: OutputWriter, stats: RunStats, start_pool: Callable[[], ActorPool]
    ) -> None:
        """`start_pool` is called only when a row needs a model."""
        self._plan, self._stats, self._start_pool = plan, stats, start_pool
        self._journal = Journal(plan.resume, plan.columns, writer)
        self._dispatcher: Dispatcher | None = None
        self._destinations: dict[int, list[Destination]] = {}
        self._asks: dict[int, Ask] = {}
        has_follow_ups = any(ask.earlier for ask in plan.prepared.asks)
        self._waiting = WaitingRoom(Conversations(plan.prepared, plan.resume)) if has_follow_ups else None

    def run(self, prompt_workers: PromptWorkers, on_progress: Callable[[], None]) -> None:
        """Returns with every part written."""
        batches = read_batches(self._plan.prepared, self._plan.resume, prompt_workers)
        with closing(self._journal), closing(Prefetcher(batches)) as feed:
            try:
                while not feed.has_ended or self._destinations:
                    self._advance(feed)
                    on_progress()
            except BaseException:
                with suppress(RunError):
                    self._journal.flush()
                raise
            self._journal.drain()

    def _advance(self, feed: Prefetcher[Batch]) -> None:
        dispatcher = self._dispatcher if self._destinations else None
        if not feed.has_ended and self._journal.has_room and (dispatcher is None or dispatcher.wants_rows):
            # Waiting for the reader is harmless only if there is nothing to collect meanwhile.
            if batch := feed.take(0 if dispatcher else POLL_SECONDS):
                self._accept(batch)
        elif dispatcher is None:
            time.sleep(POLL_SECONDS / 10)
        if self._dispatcher and self._destinations:
            for request, result in self._dispatcher.advance():
                self._settle(request, result)
        while self._waiting and (follow_ups := self._waiting.release()):
            self._accept(batch_of(follow_ups, self._plan.prepared))
        self._journal.poll()
        self._stats.abort_if_failing(self._plan.prepared.job.output.max_error_rate)

    def _accept(self, batch: Batch) -> None:
        stats = self._stats
        if batch.requests and self._dispatcher is None:
            self._dispatcher = Dispatcher(self._start_pool())
        self._journal.open(batch.opened)
        if self._dispatcher:
            self._dispatcher.add(batch.requests)
        self._destinations |= batch.destinations
        self._asks |= batch.asks
        stats.rows_read += len(batch.failures) + sum(map(len, batch.destinations.values()))
        stats.rows_refused += len(batch.failures)
        stats.prompt_tokens += sum(request.num_input_tokens for request in batch.requests)
        stats.rows_skipped += len(batch.skipped)
        if self._waiting:
            self._waiting.add(batch.waiting)
        for destination, error in batch.failures:
            self._record_error(destination, error)
        for destination in batch.skipped:
            self._store(destination, [NOT_ASKED] * len(destination.samples), ANSWERED)

    def _settle(self, request: Request, result: Result) -> None:
        stats, destinations, ask = self._stats, self._destinations.pop(result.row), self._asks.pop(result.row)
        stats.rows_answered += len(destinations)
        stats.last_result_at = time.monotonic()
        if isinstance(result.outcome, RowError):
            for destination in destinations:
                self._record_error(destination, result.outcome)
            return
        records = list(map(ask.mixed_record, ask.task.records(request, result.outcome)))
        failure = None
        for record in records:
            stats.generated_tokens += record["num_generated_tokens"]
            if "error" in record:
                failure = RowError(record["error_kind"], record["error"])
        for destination in destinations:
            self._store(destination, records, ANSWERED, request.row)
            if failure:
                stats.count_failure(failure)

    def _record_error(self, destination: Destination, error: RowError) -> None:
        self._stats.count_failure(error)
        record = error_record(error.kind, error.message)
        self._store(destination, [record] * len(destination.samples), RETRY if error.is_retryable else FAILED)

    def _store(self, destination: Destination, records: list[Record], state: int, request: int = NO_ROW) -> None:
        self._journal.add(destination, records, state)
        if self._waiting:
            self._waiting.note(destination, records[0], state == RETRY, request)

"""The driver's loop: rows from the feed, through the actors, into the journal."""

import time
from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.cluster.actor import Answered
from pipeline.cluster.dispatcher import Dispatcher
from pipeline.cluster.pool import POLL_SECONDS, ActorPool
from pipeline.cluster.prompt_workers import PromptWorkers
from pipeline.errors import RunError
from pipeline.resume.journal import DESTINATION, Destinations, Journal, sample_rows
from pipeline.resume.keys import ANSWERED, FAILED, RETRY
from pipeline.resume.writer import OutputWriter
from pipeline.run.feed import Batch, Prefetcher, batch_of, read_batches
from pipeline.run.follow_ups import Conversations, WaitingRoom
from pipeline.run.plan import RunPlan
from pipeline.run.progress import RunStats
from pipeline.sources.source import take_rows
from pipeline.task import SKIPPED, Record, error_record, with_schema
from workers.protocol.requests import NO_ROW, RowError

BRIEF_SECONDS = 0.02
NOT_ASKED: Record = {"finish_reason": SKIPPED, "num_generated_tokens": 0}
Places = npt.NDArray[np.intp]


class RunLoop:
    def __init__(
        self, plan: RunPlan, writer: OutputWriter, stats: RunStats, start_pool: Callable[[], ActorPool]
    ) -> None:
        """`start_pool` is called only when a row needs a model."""
        self._plan, self._asks, self._stats, self._start_pool = plan, plan.prepared.asks, stats, start_pool
        self._journal = Journal(plan.resume, plan.columns, writer)
        self._dispatcher: Dispatcher | None = None
        self._repeats: dict[int, list[np.void]] = {}  # see `Batch`
        has_follow_ups = any(ask.earlier for ask in self._asks)
        self._waiting = WaitingRoom(Conversations(plan.prepared, plan.resume)) if has_follow_ups else None

    def run(self, prompt_workers: PromptWorkers, on_progress: Callable[[], None]) -> None:
        """Returns with every part written."""
        batches = read_batches(self._plan.prepared, self._plan.resume, prompt_workers)
        with closing(self._journal), closing(Prefetcher(batches)) as feed:
            try:
                while not feed.has_ended or self._busy_dispatcher:
                    self._advance(feed)
                    on_progress()
            except BaseException:
                with suppress(RunError):
                    self._journal.flush()
                    on_progress()
                raise
            self._journal.drain()

    @property
    def _busy_dispatcher(self) -> Dispatcher | None:
        return self._dispatcher if self._dispatcher and not self._dispatcher.is_idle else None

    def _advance(self, feed: Prefetcher[Batch]) -> None:
        dispatcher, seconds = self._busy_dispatcher, POLL_SECONDS
        if not feed.has_ended and self._journal.has_room and (dispatcher is None or dispatcher.wants_rows):
            # Waiting for the reader is harmless only if there is nothing to collect meanwhile.
            if batch := feed.take(0 if dispatcher else POLL_SECONDS):
                self._accept(batch)
            seconds = BRIEF_SECONDS  # the next batch may be ready long before an actor replies
        elif dispatcher is None:
            time.sleep(BRIEF_SECONDS)
        if (dispatcher := self._busy_dispatcher) and (answered := dispatcher.advance(seconds)):
            self._settle(answered)
        while self._waiting and (follow_ups := self._waiting.release()):
            self._accept(batch_of(follow_ups, self._plan.prepared))
        self._journal.poll()
        self._stats.abort_if_failing(self._plan.prepared.job.output.max_error_rate)

    def _accept(self, batch: Batch) -> None:
        stats, requests, failed = self._stats, batch.requests, batch.failed
        if requests and self._dispatcher is None:
            self._dispatcher = Dispatcher(self._start_pool())
        self._journal.open(batch.opened)
        if self._dispatcher and requests:
            self._dispatcher.add(requests)
        self._repeats |= batch.repeats
        stats.rows_read += len(failed) + len(requests) + sum(map(len, batch.repeats.values()))
        stats.rows_refused += len(failed)
        stats.rows_skipped += len(batch.skipped)
        stats.prompt_tokens += int(requests.numbers["num_input_tokens"].sum())
        if self._waiting:
            self._waiting.add(batch.waiting, batch.earlier)
        self._store_errors(failed, batch.errors)
        self._store_records(
            np.array(batch.skipped, DESTINATION), [NOT_ASKED] * len(batch.skipped), [ANSWERED] * len(batch.skipped)
        )

    def _settle(self, answered: Answered) -> None:
        self._stats.last_result_at = time.monotonic()
        if answered.results["error"].null_count < len(answered.requests):
            has_failed = answered.results["error"].is_valid().to_numpy()
            failed, answered = answered.where(has_failed), answered.where(~has_failed)
            errors = [RowError(**fields) for fields in failed.results["error"].to_pylist()]
            destinations, places = self._with_repeats(failed.requests.notes)
            self._store_errors(destinations, [errors[place] for place in places.tolist()])
            self._stats.rows_answered += len(places)
        for index, is_its in _by_question(answered.requests.notes):
            requests, results = answered.where(is_its)
            samples = self._asks[index].task.answers(requests, results)
            self._stats.generated_tokens += pc.sum(samples["num_generated_tokens"]).as_py()
            destinations, places = self._with_repeats(requests.notes)
            if len(places) > len(requests):
                samples = take_rows(samples, sample_rows(requests.notes, places))
            self._count_invalid(destinations, samples)
            self._store(index, destinations, samples, np.full(len(places), ANSWERED), requests.rows[places])
            self._stats.rows_answered += len(places)

    def _with_repeats(self, own: Destinations) -> tuple[Destinations, Places]:
        """Of answered requests: all their destinations, and for each the place of its request."""
        destinations, places = own, np.arange(len(own))
        if self._repeats and not self._repeats.keys().isdisjoint(positions := own["position"].tolist()):
            repeats = [self._repeats.pop(position, []) for position in positions]
            destinations = np.append(own, np.array([each for equal in repeats for each in equal], DESTINATION))
            places = np.append(places, places.repeat(list(map(len, repeats))))
        return destinations, places

    def _count_invalid(self, destinations: Destinations, samples: pa.Table) -> None:
        """A request counts once, under the last of its samples that has an error."""
        if samples["error"].null_count < len(samples):
            owners = np.arange(len(destinations)).repeat(destinations["num_samples"]).tolist()
            errors = zip(owners, samples["error_kind"].to_pylist(), samples["error"].to_pylist(), strict=True)
            for error in {owner: RowError(kind, message) for owner, kind, message in errors if kind}.values():
                self._stats.count_failure(error)

    def _store_errors(self, destinations: Destinations, errors: list[RowError]) -> None:
        for error in errors:
            self._stats.count_failure(error)
        records = [error_record(error.kind, error.message) for error in errors]
        self._store_records(destinations, records, [RETRY if error.is_retryable else FAILED for error in errors])

    def _store_records(self, destinations: Destinations, records: list[Record], states: list[int]) -> None:
        """For rows without an answer from the model: a destination's samples all get its record."""
        for index, is_its in _by_question(destinations):
            places, schema = np.flatnonzero(is_its), self._asks[index].task.answer_schema
            rows = places.repeat(destinations["num_samples"][places]).tolist()
            samples = with_schema(pa.Table.from_pylist([records[row] for row in rows]), schema)
            self._store(index, destinations[places], samples, np.array(states)[places], np.full(len(places), NO_ROW))

    def _store(
        self, index: int, destinations: Destinations, samples: pa.Table, states: Places, requests: Places
    ) -> None:
        if self._waiting:
            samples = self._waiting.note(index, destinations, samples, states == RETRY, requests)
        self._journal.add(self._asks[index], destinations, samples, states)


def _by_question(destinations: Destinations) -> list[tuple[int, npt.NDArray[np.bool_]]]:
    return [(index, destinations["ask"] == index) for index in np.unique(destinations["ask"]).tolist()]

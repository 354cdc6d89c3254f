"""Makes requests for the rows without an answer. In a large job, prompt workers build their prompts."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from pipeline.cluster.prompt_workers import Call, PromptWorkers
from pipeline.resume.diff import ResumePlan
from pipeline.resume.journal import DESTINATION, Destinations, OpenPart
from pipeline.run.chunks import Chunk, read_chunks
from pipeline.run.follow_ups import FollowUp
from pipeline.run.prepare import PreparedJob
from pipeline.run.requests import Built, RequestMaker, Work
from pipeline.task import Record
from workers.protocol.requests import RowError
from workers.protocol.wire import Shard, decompressed

Item = TypeVar("Item")


BATCH_ROWS = 4096  # rows are sorted by prefix within a batch
BATCH_BYTES = 32 << 20
MIN_TOKENS_FOR_WORKERS = 4_000_000  # the driver builds fewer in about the time that a worker takes to start
TOKENS_PER_IMAGE = 20_000  # what decoding one costs the driver
PROBE_ROWS = 8
# A call to a worker costs the driver as much as some hundred rows. So a large job's chunks are several times as long,
# as far as its prompts are shorter than this.
TOKENS_PER_SCALED_ROW = 2500
MAX_SCALE = 4
MIN_REQUESTS_TO_SCALE = 100_000


class Prefetcher(Generic[Item]):
    """Stays one item ahead, and no more."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = iter(items)
        self._thread = ThreadPoolExecutor(1, "shardgen-input")
        self._next = self._thread.submit(self._read)
        self.has_ended = False

    def take(self, timeout: float) -> Item | None:
        """The next item, if there is one in time. Raises what reading it raised."""
        if not wait([self._next], timeout).done:
            return None
        item = self._next.result()
        self.has_ended = item is None
        if not self.has_ended:
            self._next = self._thread.submit(self._read)
        return item

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self) -> Item | None:
        return next(self._items, None)


@dataclass
class Batch:
    """The requests of some chunks, and what became of their other rows."""

    opened: list[OpenPart] = field(default_factory=list)
    errors: list[RowError] = field(default_factory=list)  # of `failed`
    # By a request's row: the destinations of the rows that give the same request, and so get none of their own.
    repeats: dict[int, list[np.void]] = field(default_factory=dict)
    # For these three, see `Chunk`.
    skipped: list[tuple[int, ...]] = field(default_factory=list)
    waiting: list[FollowUp] = field(default_factory=list)
    earlier: dict[int, list[Record]] = field(default_factory=dict)
    _shards: list[Shard] = field(default_factory=list)
    _failed: list[Destinations] = field(default_factory=list)
    _by_digest: dict[bytes, int] = field(default_factory=dict)
    _num_rows: int = 0
    _num_bytes: int = 0

    @property
    def is_full(self) -> bool:
        return self._num_rows >= BATCH_ROWS or self._num_bytes >= BATCH_BYTES

    @property
    def requests(self) -> Shard:
        return Shard.joined(self._shards)

    @property
    def failed(self) -> Destinations:
        return np.concatenate([np.empty(0, DESTINATION), *self._failed])

    def add(self, chunk: Chunk, built: Built) -> None:
        self.opened += chunk.opened
        self.errors += built.errors
        self.skipped += chunk.skipped
        self.waiting += chunk.waiting
        self.earlier |= chunk.earlier
        self._failed.append(built.failed)
        self._num_rows += chunk.num_rows
        self._num_bytes += chunk.num_bytes + built.num_media_bytes
        shard = built.requests
        firsts = np.fromiter(map(self._by_digest.setdefault, built.digests, shard.rows.tolist()), np.int64, len(shard))
        is_repeat = firsts != shard.rows
        for first, destination in zip(firsts[is_repeat].tolist(), shard.notes[is_repeat], strict=True):
            self.repeats.setdefault(first, []).append(destination)
        self._shards.append(shard[~is_repeat] if is_repeat.any() else shard)


def read_batches(prepared: PreparedJob, resume: ResumePlan, workers: PromptWorkers | None = None) -> Iterator[Batch]:
    """The driver makes the first requests itself, so that a job whose rows all fail never starts an actor."""
    batch, has_chosen, scale = Batch(), False, 1
    chunks = read_chunks(prepared, resume, lambda: scale)
    for chunk, built in _with_requests(chunks, prepared.request_maker, workers or PromptWorkers()):
        batch.add(chunk, built)
        needs_actors_now = False
        if workers and built.requests and not has_chosen:
            has_chosen, cost = True, _tokens_per_request(built)
            count = prepared.job.cluster.prompt_workers
            if cost * resume.num_requests >= MIN_TOKENS_FOR_WORKERS if count == "auto" else count:
                probe = _probe(chunk.work, built, prepared.request_maker)
                workers.enable(prepared.request_recipe(), probe, prepared.request_maker.build(probe).digests)
                needs_actors_now = True  # workers start on the actors' nodes
                if resume.num_requests >= MIN_REQUESTS_TO_SCALE:
                    scale = int(np.clip(TOKENS_PER_SCALED_ROW // cost, 1, MAX_SCALE))
        if batch.is_full or needs_actors_now or chunk.is_before_pause:
            yield batch
            batch = Batch()
    yield batch


def batch_of(follow_ups: list[FollowUp], prepared: PreparedJob) -> Batch:
    """The driver makes these requests at once, while their conversations are still in the KV cache."""
    chunk, batch = Chunk(), Batch()
    for follow_up in follow_ups:
        chunk.add_follow_up(follow_up)
    batch.add(chunk, prepared.request_maker.build(chunk.work))
    return batch


def _with_requests(
    chunks: Iterator[Chunk], maker: RequestMaker, workers: PromptWorkers
) -> Iterator[tuple[Chunk, Built]]:
    """In input order, and as far ahead as keeps every worker busy."""
    pending: deque[tuple[Chunk, Call | None]] = deque()

    def collect_oldest() -> tuple[Chunk, Built]:
        chunk, call = pending.popleft()
        reply = workers.result(call) if call else None
        return chunk, decompressed(reply) if reply else maker.build(chunk.work)

    for chunk in chunks:
        pending.append((chunk, workers.submit(chunk.work) if chunk.work else None))
        while len(pending) > (0 if chunk.is_before_pause else workers.max_calls):
            yield collect_oldest()
    while pending:
        yield collect_oldest()


def _tokens_per_request(built: Built) -> float:
    num_tokens = built.requests.notes["num_input_tokens"].sum() + built.failed["num_input_tokens"].sum()
    return max(float(num_tokens + built.num_images * TOKENS_PER_IMAGE) / (len(built.requests) + len(built.failed)), 1)


def _probe(work: Work, built: Built, maker: RequestMaker) -> Work:
    positions = built.requests.rows[:PROBE_ROWS].tolist()
    return Work(rows=[(row, values) for row, values in work.read(maker.reader) if row.position in positions])

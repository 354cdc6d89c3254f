"""Makes requests for the rows without an answer. In a large job, prompt workers build their prompts."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Generic, TypeVar

from pipeline.cluster.prompt_workers import Call, PromptWorkers
from pipeline.errors import BadRowError
from pipeline.prompts.prompt import BuiltPrompt, Prompt
from pipeline.prompts.recipe import unpack_prompts
from pipeline.resume.diff import ResumePlan
from pipeline.resume.journal import Destination, OpenPart
from pipeline.run.chunks import Chunk, read_chunks
from pipeline.run.follow_ups import FollowUp
from pipeline.run.prepare import PreparedJob
from pipeline.task import Ask
from workers.protocol.requests import Request, RowError
from workers.protocol.wire import num_shared_tokens

Item = TypeVar("Item")


BATCH_ROWS = 4096  # rows are sorted by prefix within a batch
BATCH_BYTES = 32 << 20
MIN_TOKENS_FOR_WORKERS = 4_000_000  # the driver builds fewer in about the time that a worker takes to start
TOKENS_PER_IMAGE = 20_000  # what decoding one costs the driver
PROBE_ROWS = 8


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
    opened: list[OpenPart] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    destinations: dict[int, list[Destination]] = field(default_factory=dict)  # by request: its row, then its equals
    asks: dict[int, Ask] = field(default_factory=dict)  # by request
    failures: list[tuple[Destination, RowError]] = field(default_factory=list)
    skipped: list[Destination] = field(default_factory=list)
    waiting: list[FollowUp] = field(default_factory=list)
    _by_prompt: dict[Hashable, int] = field(default_factory=dict)
    _num_rows: int = 0
    _num_bytes: int = 0

    @property
    def is_full(self) -> bool:
        return self._num_rows >= BATCH_ROWS or self._num_bytes >= BATCH_BYTES

    def add(self, chunk: Chunk, prompts: list[BuiltPrompt], asks: tuple[Ask, ...]) -> None:
        self.opened += chunk.opened
        self.failures += chunk.failures
        self.skipped += chunk.skipped
        self.waiting += chunk.waiting
        self._num_rows += chunk.num_rows
        self._num_bytes += chunk.num_bytes
        num_earlier, followed = len(self.requests), {index for ask in asks for index in ask.earlier}
        for row, (_, values), (prompt, num_tokens) in zip(chunk.rows, chunk.values, prompts, strict=True):
            position, samples, identity, ask, ask_index, stored_with, follows = row
            if isinstance(prompt, RowError):
                self.failures.append((Destination(position, samples, num_tokens, False, stored_with), prompt))
                continue
            destination = Destination(position, samples, num_tokens, prompt.is_truncated, stored_with)
            try:
                request = ask.task.request(position, prompt, values, identity, samples.start)
                if ask.earlier or ask_index in followed:
                    request = replace(request, follows=follows, is_followed=ask_index in followed)
                self._add_request(request, destination, ask)
            except BadRowError as error:
                self.failures.append((destination, error.row_error()))
        if len(asks) > 1:
            width = sum(ask.num_samples for ask in asks)
            by_row = groupby(self.requests[num_earlier:], key=lambda request: request.row // width)
            self.requests[num_earlier:] = [fork for _, requests in by_row for fork in _as_forks(list(requests))]

    def _add_request(self, request: Request, destination: Destination, ask: Ask) -> None:
        # Rows with equal values were merged by their keys; these differ, but give one prompt.
        first = request.row
        if not request.identity:
            first = self._by_prompt.setdefault((ask.name, request.dedup_key), request.row)
        if first != request.row:
            self.destinations[first].append(destination)
            return
        self.requests.append(request)
        self.destinations[first], self.asks[first] = [destination], ask
        for encoder_input in request.encoder_inputs:  # a small file can hold an hour of audio
            self._num_bytes += memoryview(encoder_input.data).nbytes


def _as_forks(requests: list[Request]) -> list[Request]:
    """Tells the engine how much the questions about one row have in common. An encoder shares nothing."""
    first, *others = requests
    if not others or first.encoder_inputs:
        return requests
    length = min(num_shared_tokens(first.prompt, other.prompt) for other in others)
    return [replace(request, fork_length=length) for request in requests]


def read_batches(prepared: PreparedJob, resume: ResumePlan, workers: PromptWorkers | None = None) -> Iterator[Batch]:
    """The driver builds the first prompts itself, so that a job whose rows all fail never starts an actor."""
    batch, has_chosen = Batch(), False
    for chunk, prompts in _with_prompts(read_chunks(prepared, resume), prepared, workers or PromptWorkers()):
        batch.add(chunk, prompts, prepared.asks)
        needs_actors_now = False
        if workers and batch.requests and not has_chosen:
            has_chosen = True
            if _is_worth_workers(prepared, prompts, resume.num_requests):
                _enable(workers, prepared, chunk, prompts)
                needs_actors_now = True  # workers start on the actors' nodes
        if batch.is_full or needs_actors_now or chunk.is_before_pause:
            yield batch
            batch = Batch()
    yield batch


def batch_of(follow_ups: list[FollowUp], prepared: PreparedJob) -> Batch:
    """The driver builds these prompts at once, while their conversations are still in the KV cache."""
    chunk, batch = Chunk(), Batch()
    for follow_up in follow_ups:
        chunk.add(*follow_up.resolved())
    batch.add(chunk, prepared.build_prompts(chunk.values), prepared.asks)
    return batch


def _with_prompts(
    chunks: Iterator[Chunk], prepared: PreparedJob, workers: PromptWorkers
) -> Iterator[tuple[Chunk, list[BuiltPrompt]]]:
    """In input order, and as far ahead as keeps every worker busy."""
    pending: deque[tuple[Chunk, Call | None]] = deque()

    def collect_oldest() -> tuple[Chunk, list[BuiltPrompt]]:
        chunk, call = pending.popleft()
        packed = workers.result(call) if call else None
        return chunk, unpack_prompts(packed) if packed else prepared.build_prompts(chunk.values)

    for chunk in chunks:
        pending.append((chunk, workers.submit(chunk.values) if chunk.values else None))
        while len(pending) > (0 if chunk.is_before_pause else workers.max_calls):
            yield collect_oldest()
    while pending:
        yield collect_oldest()


def _is_worth_workers(prepared: PreparedJob, first_prompts: list[BuiltPrompt], num_rows: int) -> bool:
    if (count := prepared.job.cluster.prompt_workers) != "auto":
        return count > 0
    num_images = sum(len(prompt.images) for prompt, _ in first_prompts if isinstance(prompt, Prompt))
    total_tokens = sum(num_tokens for _, num_tokens in first_prompts) + num_images * TOKENS_PER_IMAGE
    mean_tokens = total_tokens / len(first_prompts)
    return mean_tokens * num_rows >= MIN_TOKENS_FOR_WORKERS


def _enable(workers: PromptWorkers, prepared: PreparedJob, chunk: Chunk, prompts: list[BuiltPrompt]) -> None:
    probe = [index for index, (prompt, _) in enumerate(prompts) if isinstance(prompt, Prompt)][:PROBE_ROWS]
    rows, expected = [chunk.values[index] for index in probe], [prompts[index] for index in probe]
    workers.enable([recipe.portable() for recipe in prepared.recipes], rows, expected)

"""Turns rows into requests: the work for each row, which prompt workers do in a large job, and else the driver."""

import threading
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from pipeline.errors import BadRowError
from pipeline.prompts.prompt import BuiltPrompt, Prompts
from pipeline.prompts.recipe import AskedRow, PromptRecipe, build_prompts, make_prompts
from pipeline.resume.journal import DESTINATION, Destinations
from pipeline.resume.row_reader import RowReader
from pipeline.sources.combined import Input
from pipeline.sources.source import Rows, Values
from pipeline.spec.job import Job
from pipeline.task import Task, TaskFactory
from workers.protocol.requests import NO_ROW, Request, RowError
from workers.protocol.wire import Shard, compressed, num_shared_tokens

# One for each question of a row that lacks an answer. `row` counts among the rows that come with it.
WANTED = np.dtype(
    [(name, np.int64) for name in ("row", "position", "ask", "first_sample", "end_sample")]
    + [("is_sampled", bool), ("identity", "V16")]
)
Wanted = npt.NDArray[np.void]


class WantedRow(NamedTuple):
    position: int
    samples: range
    identity: bytes  # empty for a row that does not sample
    ask: int  # among the job's
    follows: int = NO_ROW  # see `Request`

    def destination(self, num_input_tokens: int = 0, is_truncated: bool = False) -> tuple[int, ...]:
        return self.position, self.ask, len(self.samples), num_input_tokens, is_truncated


def by_row(wanted: Wanted, values: list[Values | str]) -> Iterator[tuple[list[WantedRow], Values | str]]:
    for row, entries in groupby(wanted.tolist(), key=lambda entry: entry[0]):
        questions = [
            WantedRow(position, range(first, end), identity if is_sampled else b"", ask)
            for _, position, ask, first, end, is_sampled, identity in entries
        ]
        yield questions, values[row]


@dataclass
class Work:
    """Rows whose requests are made together. A row stands here once for each question that it is asked."""

    unread: list[tuple[Wanted, Rows]] = field(default_factory=list)  # still in Arrow
    rows: list[tuple[WantedRow, Values | RowError]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.unread or self.rows)

    def read(self, reader: RowReader) -> list[tuple[WantedRow, Values | RowError]]:
        rows = list(self.rows)
        for wanted, table in self.unread:
            for questions, values in by_row(wanted, reader.values(table)):
                rows += ((each, RowError("input", values) if isinstance(values, str) else values) for each in questions)
        return rows


class Built(NamedTuple):
    requests: Shard  # whose notes are their destinations
    digests: list[bytes]  # equal for requests that have one answer
    failed: Destinations
    errors: list[RowError]  # of `failed`
    num_images: int
    num_media_bytes: int  # a small file can hold an hour of audio


class RequestMaker:
    def __init__(
        self, tasks: Sequence[Task], prompts: Sequence[Prompts], reader: RowReader, followed: set[int]
    ) -> None:
        """There is a task and prompts for each question. `followed` are the questions that others follow."""
        self._tasks, self._prompts, self.reader, self._followed = tasks, prompts, reader, followed
        self._lock = threading.Lock()  # the loop's thread makes follow-ups, beside the input's thread

    def build(self, work: Work) -> Built:
        with self._lock:
            return self._build(work.read(self.reader))

    def build_prompts(self, rows: list[AskedRow]) -> Iterator[BuiltPrompt]:
        return build_prompts(self._prompts, rows)

    def _build(self, rows: list[tuple[WantedRow, Values | RowError]]) -> Built:
        prompts = self.build_prompts([(row.ask, values) for row, values in rows if isinstance(values, dict)])
        requests, destinations, failed, errors = [], [], [], []
        for row, values in rows:
            prompt, num_tokens = next(prompts) if isinstance(values, dict) else (values, 0)
            if isinstance(prompt, RowError):
                failed.append(row.destination(num_tokens))
                errors.append(prompt)
                continue
            assert isinstance(values, dict)
            destination = row.destination(num_tokens, prompt.is_truncated)
            try:
                request = self._tasks[row.ask].request(row.position, prompt, values, row.identity, row.samples.start)
            except BadRowError as error:
                failed.append(destination)
                errors.append(error.row_error())
                continue
            if self._followed:
                request = replace(request, follows=row.follows, is_followed=row.ask in self._followed)
            requests.append(request)
            destinations.append(destination)
        if len(self._tasks) > 1:
            width = sum(task.shape({})[0] for task in self._tasks)
            forks = groupby(requests, key=lambda request: request.row // width)
            requests = [fork for _, of_row in forks for fork in _as_forks(list(of_row))]
        shard = Shard.of(requests, np.array(destinations, DESTINATION))
        num_images = sum(len(request.images) for request in requests)
        num_bytes = sum(memoryview(each.data).nbytes for request in requests for each in request.encoder_inputs)
        digests = _digests(requests, shard.notes["ask"].tolist())
        return Built(shard, digests, np.array(failed, DESTINATION), errors, num_images, num_bytes)


def _as_forks(requests: list[Request]) -> list[Request]:
    """Tells the engine how much the questions about one row have in common. An encoder shares nothing."""
    first, *others = requests
    if not others or first.encoder_inputs:
        return requests
    length = min(num_shared_tokens(first.prompt, other.prompt) for other in others)
    return [replace(request, fork_length=length) for request in requests]


def _digests(requests: list[Request], asks: list[int]) -> list[bytes]:
    """Rows with equal values were merged by their keys. Others differ, and may still give one prompt."""
    digests, described = [], dict[tuple[int, ...], bytes]()
    for request, ask in zip(requests, asks, strict=True):
        settings = request.decoding, request.choices, request.thinking, request.pooling
        if (ids := tuple(map(id, settings))) not in described:
            described[ids] = xxhash.xxh3_128_digest(ascii(settings).encode())
        media = [each.key for each in request.encoder_inputs] + [image.key for image in request.images]
        own = repr((ask, request.first_sample, media, request.row if request.identity else None)).encode()
        digests.append(xxhash.xxh3_128_digest(described[ids] + own + array("i", request.prompt).tobytes()))
    return digests


@dataclass(frozen=True)
class RequestRecipe:
    """What it takes to make a job's requests on another node."""

    job: Job
    make_task: TaskFactory
    prompts: list[PromptRecipe]
    reader: RowReader
    followed: set[int]

    def tasks(self) -> list[Task]:
        """Without the job's metrics, which may be functions that only the driver can import."""
        tasks, first = [], self.prompts[0]
        for name, alone in self.job.plain_jobs.items():
            if not alone.eval.is_perplexity:
                alone = alone.model_copy(update={"eval": alone.eval.model_copy(update={"metrics": None})})
            no_rows = Input([], first.schema, None)
            tasks.append(self.make_task(alone, first.models, first.chat, no_rows, self.job.questions.get(name)))
        return tasks


class RequestService(RequestMaker):
    """In a prompt worker."""

    def __init__(self, recipe: RequestRecipe, probe: Work, expected: list[bytes]) -> None:
        """Refuses to serve unless the requests for `probe` have the digests that the driver's have."""
        super().__init__(recipe.tasks(), make_prompts(recipe.prompts), recipe.reader, recipe.followed)
        if self.build(probe).digests != expected:
            raise ValueError("it builds other prompts than the driver. Install the same libraries on every node")

    def serve(self, work: Work) -> Any:
        return compressed(self.build(work))

"""Reads many rows' files at once. Rows come back in their order, except that a slow one lets the others pass."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from pipeline.prompts.media.files import OverBudgetError, with_media
from pipeline.prompts.media.roots import MediaRoots
from pipeline.storage.files import File

Tag = TypeVar("Tag")
Fetched = tuple[dict[str, Any], int]  # as `with_media` gives it

MAX_ROWS = 64
MAX_ROW_BYTES = 8 << 20  # a row with more is read in its turn, so that the rows in flight have a bound
PATIENCE_SECONDS = 0.5


class _Fetch(NamedTuple, Generic[Tag]):
    tag: Tag
    read: partial[Fetched]
    future: Future[Fetched]
    slow_at: float


class MediaFetcher(Generic[Tag]):
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_ROWS, "shardgen-media")
        self._in_order: deque[_Fetch[Tag]] = deque()
        self._slow: list[_Fetch[Tag]] = []

    @property
    def oldest(self) -> Tag | None:
        """Of the rows in flight."""
        return next((fetches[0].tag for fetches in (self._slow, self._in_order) if fetches), None)

    @property
    def is_full(self) -> bool:
        return len(self._in_order) + len(self._slow) >= MAX_ROWS

    def add(
        self, tag: Tag, row: dict[str, Any], references: list[str | bytes], beside: Sequence[File], roots: MediaRoots
    ) -> None:
        read = partial(with_media, row, references, beside, roots)
        future = self._threads.submit(read, MAX_ROW_BYTES)
        self._in_order.append(_Fetch(tag, read, future, time.monotonic() + PATIENCE_SECONDS))

    def take(self) -> Iterator[tuple[Tag, Fetched] | None]:
        """At least one row, of which one must be in flight. Gives None first if it will wait for a slow one."""
        while not (done := [fetch for fetch in self._slow if fetch.future.done()]):
            if not self._in_order:
                yield None
                wait([fetch.future for fetch in self._slow], return_when=FIRST_COMPLETED)
                continue
            first = self._in_order[0]
            is_done = wait([first.future], max(first.slow_at - time.monotonic(), 0)).done
            self._in_order.popleft()
            if is_done:
                yield _result(first)
                return
            self._slow.append(first)
        self._slow = [fetch for fetch in self._slow if not any(fetch is other for other in done)]
        yield from map(_result, done)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _result(fetch: _Fetch[Tag]) -> tuple[Tag, Fetched]:
    try:
        return fetch.tag, fetch.future.result()
    except OverBudgetError:
        return fetch.tag, fetch.read()

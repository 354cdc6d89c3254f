"""Reads ahead on a thread, so that actors are served while the next rows are tokenised."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """Stays one item ahead, and no more."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = iter(items)
        self._thread = ThreadPoolExecutor(1, "shardgen-input")
        self._next = self._thread.submit(self._read)

    @property
    def is_ready(self) -> bool:
        return self._next.done()

    def take(self) -> Item | None:
        """The next item, or None at the end. Raises what reading it raised."""
        item = self._next.result()
        if item is not None:
            self._next = self._thread.submit(self._read)
        return item

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self) -> Item | None:
        return next(self._items, None)

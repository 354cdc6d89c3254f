"""Reads ahead on a thread, so that actors are served while the next rows are tokenised."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Generic, TypeVar

Item = TypeVar("Item")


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

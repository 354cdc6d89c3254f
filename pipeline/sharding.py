"""Orders requests so that those with a common prefix reach the same actor together."""

from collections import deque
from operator import attrgetter

from cachelib.prefix import common_prefix_length
from workers.messages import Request


class ShardQueue:
    def __init__(self) -> None:
        self._requests: deque[Request] = deque()

    def __len__(self) -> int:
        return len(self._requests)

    def extend(self, requests: list[Request]) -> None:
        """Sorting by tokens makes neighbours of the prompts that share the most."""
        self._requests.extend(sorted(requests, key=attrgetter("prompt")))

    def take(self, size: int) -> list[Request]:
        """About `size` requests. The cut moves by up to a quarter, to where the least is shared."""
        queue = self._requests
        if size < len(queue):
            ends = range(size - size // 4, min(size + size // 4, len(queue) - 1) + 1)
            size = min(ends, key=lambda end: (self._shared_across(end), abs(end - size)))
        return [queue.popleft() for _ in range(min(size, len(queue)))]

    def _shared_across(self, end: int) -> int:
        """In doublings: a few more shared tokens are not worth an uneven cut."""
        return common_prefix_length(self._requests[end - 1].prompt, self._requests[end].prompt).bit_length()

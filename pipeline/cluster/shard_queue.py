"""Orders requests so that those with a common prefix reach the same actor together."""

from bisect import bisect_left
from collections import deque
from itertools import accumulate, islice

from cachelib.tokens import TOKEN_BYTES
from workers.protocol.requests import Request
from workers.protocol.wire import num_shared_bytes, prompt_bytes

INSEPARABLE = 64  # more doublings than any prompt has


class ShardQueue:
    """Sizes count sequences: a row's samples or beams, for each window of a recording."""

    def __init__(self) -> None:
        self._requests: deque[Request] = deque()
        self.size = 0

    def extend(self, requests: list[Request]) -> None:
        """Sorting makes neighbours of the prompts that share most, and of encoder inputs that need least padding."""
        self._requests.extend(sorted(requests, key=_order))
        self.size += sum(request.num_sequences for request in requests)

    def put_back(self, requests: list[Request]) -> None:
        self._requests.extendleft(reversed(requests))
        self.size += sum(request.num_sequences for request in requests)

    def take(self, size: int) -> list[Request]:
        """Requests of about this size in all. The cut moves by up to a quarter, to where the least is shared."""
        queue = self._requests
        count = bisect_left(list(accumulate(request.num_sequences for request in islice(queue, size))), size) + 1
        if count < len(queue):
            first, last = count - count // 4, min(count + count // 4, len(queue) - 1)
            # In sorted order, no two neighbours share less than the two ends do.
            least = self._shared(first - 1, last)
            ends = sorted(range(first, last + 1), key=lambda end: abs(end - count))
            count = next((end for end in ends if self._shared(end - 1, end) <= least), count)
        shard = [queue.popleft() for _ in range(min(count, len(queue)))]
        self.size -= sum(request.num_sequences for request in shard)
        return shard

    def _shared(self, first: int, second: int) -> int:
        """In doublings: a few more shared tokens are not worth an uneven cut. Keeping a row's questions together is."""
        request = self._requests[first]
        num_shared = num_shared_bytes(prompt_bytes(request), prompt_bytes(self._requests[second])) // TOKEN_BYTES
        return INSEPARABLE if 0 < request.fork_length <= num_shared else num_shared.bit_length()


def _order(request: Request) -> bytes:
    """Bytes compare fastest, and put equal beginnings side by side as tokens would."""
    key = prompt_bytes(request)
    for encoder_input in reversed(request.encoder_inputs):
        key = (2**32 - 1 - encoder_input.length).to_bytes(4) + encoder_input.key + key
    return key

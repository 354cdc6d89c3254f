"""Requests as they travel: a prompt leaves out the tokens that it shares with the one before it."""

import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from workers.messages import Request

TOKEN_BYTES = array("i").itemsize
# The number of bytes in common with the prompt before, and the bytes after those.
FrontCoded = tuple[int, bytes]


def pack_shard(requests: list[Request]) -> bytes:
    """Shards are sorted, so each prefix is sent once. Plain pickle is several times faster than Ray's."""
    prompts = front_code(request.prompt for request in requests)
    return pickle.dumps([vars(request) | {"prompt": prompt} for request, prompt in zip(requests, prompts, strict=True)])


def unpack_shard(shard: bytes) -> list[Request]:
    rows = pickle.loads(shard)
    prompts = front_decode(fields["prompt"] for fields in rows)
    return [Request(**fields | {"prompt": prompt}) for fields, prompt in zip(rows, prompts, strict=True)]


def front_code(prompts: Iterable[Sequence[int]]) -> Iterator[FrontCoded]:
    previous = b""
    for prompt in prompts:
        current = array("i", prompt).tobytes()
        shared = num_shared_bytes(previous, current)
        yield shared, current[shared:]
        previous = current


def front_decode(prompts: Iterable[FrontCoded]) -> Iterator["array[int]"]:
    current = b""
    for shared, rest in prompts:
        current = current[:shared] + rest
        yield array("i", current)


def num_shared_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    return num_shared_bytes(array("i", first).tobytes(), array("i", second).tobytes()) // TOKEN_BYTES


def num_shared_bytes(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return int((np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)).argmax())

"""Requests as they travel: a prompt leaves out the tokens that it shares with the one before it."""

import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence

from workers.messages import Request

TOKEN_BYTES = array("i").itemsize
BLOCK_BYTES = 256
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
    """Without NumPy, which would give up the GIL, and wait for it again, for every row."""
    length, start = min(len(first), len(second)), 0
    while start + BLOCK_BYTES < length and first.startswith(second[start : start + BLOCK_BYTES], start):
        start += BLOCK_BYTES
    end = min(start + BLOCK_BYTES, length)
    differences = int.from_bytes(first[start:end]) ^ int.from_bytes(second[start:end])
    return end - (differences.bit_length() + 7) // 8

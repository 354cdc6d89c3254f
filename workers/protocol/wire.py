"""Serializes requests and reports. The driver handles every row of a cluster, so both formats are cheap for it.

A prompt leaves out the tokens that it shares with the one before it. An answer's tokens arrive as one
array: as Python integers, they would take a third of the driver's time.
"""

import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

import numpy as np

from cachelib.tokens import TOKEN_BYTES
from workers.protocol.engine import Report
from workers.protocol.requests import Request, Result, Sample

BLOCK_BYTES = 256
# The number of bytes in common with the prompt before, and the bytes after those.
FrontCoded = tuple[int, bytes]
# As tuples, the fields after the first two cost half of what their objects would.
_rest_of_request = attrgetter(*(field.name for field in fields(Request)[2:]))
_rest_of_sample = attrgetter(*(field.name for field in fields(Sample)[2:]))


def serialize_shard(requests: list[Request]) -> bytes:
    """Shards are sorted, so each prefix is sent once. Plain pickle is several times faster than Ray's."""
    prompts = list(front_code([request.prompt for request in requests]))
    return pickle.dumps(([request.row for request in requests], prompts, list(map(_rest_of_request, requests))))


def deserialize_shard(shard: bytes) -> list[Request]:
    rows, prompts, rests = pickle.loads(shard)
    return [Request(row, prompt, *rest) for row, prompt, rest in zip(rows, front_decode(prompts), rests, strict=True)]


def serialize_report(report: Report) -> bytes:
    results = []
    for result in report.results:
        outcome: Any = result.outcome
        if isinstance(outcome, list):
            outcome = [
                (sample.text, array("i", sample.tokens).tobytes(), _rest_of_sample(sample)) for sample in outcome
            ]
        results.append((result.row, outcome, result.detected_tokens))
    return pickle.dumps((replace(report, results=[]), results))


def deserialize_report(serialized: bytes) -> Report:
    unpickled: tuple[Report, list[Any]] = pickle.loads(serialized)
    report, results = unpickled
    for row, outcome, detected_tokens in results:
        if isinstance(outcome, list):
            outcome = [Sample(text, _token_array(tokens), *rest) for text, tokens, rest in outcome]
        report.results.append(Result(row, outcome, detected_tokens))
    return report


def _token_array(tokens: bytes) -> Any:
    return np.frombuffer(tokens, np.int32)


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


def prompt_bytes(request: Request) -> bytes:
    """The tokens, with each image's key in place of its first ones, so that prompts differ where their images do."""
    tokens = array("i", request.prompt).tobytes()
    for image in request.images:
        start, key = image.start * TOKEN_BYTES, image.key[: (image.end - image.start) * TOKEN_BYTES]
        tokens = tokens[:start] + key + tokens[start + len(key) :]
    return tokens


def num_shared_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    return num_shared_bytes(array("i", first).tobytes(), array("i", second).tobytes()) // TOKEN_BYTES


def num_shared_bytes(first: bytes, second: bytes) -> int:
    """It avoids NumPy, which would release the GIL and wait for it again for every row."""
    length, start = min(len(first), len(second)), 0
    while start + BLOCK_BYTES < length and first.startswith(second[start : start + BLOCK_BYTES], start):
        start += BLOCK_BYTES
    end = min(start + BLOCK_BYTES, length)
    differences = int.from_bytes(first[start:end]) ^ int.from_bytes(second[start:end])
    return end - (differences.bit_length() + 7) // 8

"""Requests and results in columns, as the driver keeps them and as they travel."""

import pickle
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from cachelib.tokens import TOKEN_BYTES
from workers.protocol.engine import Report
from workers.protocol.requests import Answer, Request, Result, RowError, Sample, Scores, Vector

BLOCK_BYTES = 256
CODEC = "lz4"  # neighbours in a shard begin alike, so it carries each prefix about once

_SENT_NUMBERS = ("row", "first_sample", "fork_length", "follows", "is_followed")
NUMBERS = np.dtype([(name, np.int64) for name in (*_SENT_NUMBERS, "num_sequences", "num_input_tokens")])
# The columns of `Shard.objects`. Requests share one tuple of equal settings, and one prefix, so each is pickled once.
# A prompt is its prefix and then its suffix. `ORDER` is the suffix too, unless there are images or encoder inputs.
PREFIX, SUFFIX, IDENTITY, SETTINGS, ORDER = range(5)
_SETTINGS = ("decoding", "encoder_inputs", "detected_prefix", "choices", "images", "thinking", "pooling")
_numbers_of, _settings_of = attrgetter(*NUMBERS.names or ()), attrgetter(*_SETTINGS)

_SAMPLE = pa.struct(
    {
        "text": pa.string(),
        "tokens": pa.list_(pa.int32()),
        "finish_reason": pa.string(),
        "logprobs": pa.list_(pa.float64()),
        "top_logprobs": pa.list_(pa.list_(pa.struct({"token": pa.int32(), "logprob": pa.float64()}))),
        "reasoning": pa.string(),
        "answer_start": pa.int32(),
        "num_skipped_characters": pa.int32(),
    }
)
# A row for each `Result`, with one of the last four columns set.
RESULTS = pa.schema(
    {
        "row": pa.int64(),
        "samples": pa.list_(_SAMPLE),
        "scores": pa.struct(
            {"logprobs": pa.list_(pa.float64()), "is_likeliest": pa.list_(pa.bool_()), "reasoning_sample": _SAMPLE}
        ),
        "vector": pa.binary(),
        "error": pa.struct({"kind": pa.string(), "message": pa.string(), "is_transient": pa.bool_()}),
    }
)


@dataclass(frozen=True)
class Shard:
    """Some requests. What has no fixed size is held by reference, so choosing or joining them copies no prompt."""

    numbers: npt.NDArray[np.void]  # [requests] of `NUMBERS`
    objects: npt.NDArray[np.object_]  # [requests, 5]
    notes: npt.NDArray[Any]  # [requests]: the driver's own, which no actor gets

    @classmethod
    def of(cls, requests: Sequence[Request], notes: npt.NDArray[Any] | None = None) -> "Shard":
        objects, shared = np.empty((len(requests), 5), object), dict[tuple[int, ...], tuple[Any, ...]]()
        prompts, prefix = [array("i", request.prompt).tobytes() for request in requests], b""
        if prompts and not any(request.images or request.encoder_inputs for request in requests):
            # In whole blocks, so that the shards of one job mostly have equal prefixes.
            prefix = prompts[0][: num_shared_bytes(min(prompts), max(prompts)) // BLOCK_BYTES * BLOCK_BYTES]
        for place, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            suffix, settings = prompt[len(prefix) :], _settings_of(request)
            objects[place, SETTINGS] = shared.setdefault(tuple(map(id, settings)), settings)
            objects[place, PREFIX], objects[place, SUFFIX] = prefix, suffix
            objects[place, IDENTITY], objects[place, ORDER] = request.identity, _order(request, suffix)
        numbers = np.array(list(map(_numbers_of, requests)), NUMBERS)
        return cls(numbers, objects, np.zeros(len(requests), bool) if notes is None else notes)

    @classmethod
    def joined(cls, shards: Sequence["Shard"]) -> "Shard":
        if len(shards := [shard for shard in shards if len(shard)]) < 2:
            return shards[0] if shards else NO_REQUESTS
        columns = zip(*((shard.numbers, shard.objects, shard.notes) for shard in shards), strict=True)
        return cls(*(_joined(arrays) for arrays in columns))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, chosen: slice | npt.NDArray[Any]) -> "Shard":
        if isinstance(chosen, slice):
            return Shard(self.numbers[chosen], self.objects[chosen], self.notes[chosen])
        # `take` copies whole records, where indexing goes field by field.
        places = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Shard(self.numbers.take(places), self.objects.take(places, axis=0), self.notes.take(places))

    @property
    def rows(self) -> npt.NDArray[np.int64]:
        return self.numbers["row"]

    @property
    def num_sequences(self) -> int:
        return int(self.numbers["num_sequences"].sum())

    def requests(self) -> list[Request]:
        return _requests(self.numbers, self.objects[:, :ORDER].T.tolist())

    def by_settings(self) -> list[tuple[Request, npt.NDArray[np.intp]]]:
        """The places of the requests that have the same settings, and one of them."""
        ids = np.fromiter(map(id, self.objects[:, SETTINGS]), np.uint64, len(self))
        order = np.argsort(ids, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
        return list(zip(self[np.array([group[0] for group in groups])].requests(), groups, strict=True))

    def sorted(self) -> "Shard":
        """Makes neighbours of the prompts that share most, and of encoder inputs that need least padding."""
        prefixes, keys = self.objects[:, PREFIX], self.objects[:, ORDER]
        keys = (keys if len(set(prefixes.tolist())) == 1 else prefixes + keys).tolist()
        return self[np.array(sorted(range(len(keys)), key=keys.__getitem__), np.intp)]

    def num_shared_tokens(self, first: int, second: int) -> int:
        """Of two requests' prompts. Behind an encoder, nothing is shared."""
        if self.objects[first, SETTINGS][_SETTINGS.index("encoder_inputs")]:
            return 0
        prompts = (self.objects[place, PREFIX] + self.objects[place, ORDER] for place in (first, second))
        return num_shared_bytes(*prompts) // TOKEN_BYTES


NO_REQUESTS = Shard.of([])


def _joined(arrays: Sequence[npt.NDArray[Any]]) -> npt.NDArray[Any]:
    """Records are joined as plain bytes, since NumPy would compare their fields for each array."""
    if not (kind := arrays[0].dtype).names:
        return np.concatenate(arrays)
    return np.concatenate([each.view(f"V{kind.itemsize}") for each in arrays]).view(kind)


def _order(request: Request, prompt: bytes) -> bytes:
    """Bytes compare fastest, and put equal beginnings side by side as tokens would.

    Each image's key takes the place of its first tokens, so that prompts differ where their images do.
    """
    for image in request.images:
        start, key = image.start * TOKEN_BYTES, image.key[: (image.end - image.start) * TOKEN_BYTES]
        prompt = prompt[:start] + key + prompt[start + len(key) :]
    for encoder_input in reversed(request.encoder_inputs):
        prompt = (2**32 - 1 - encoder_input.length).to_bytes(4) + encoder_input.key + prompt
    return prompt


def _requests(numbers: npt.NDArray[np.void], objects: list[list[Any]]) -> list[Request]:
    requests = []
    for counts, prefix, suffix, identity, settings in zip(numbers.tolist(), *objects, strict=True):
        fields = dict(zip(_SENT_NUMBERS, counts, strict=False)) | dict(zip(_SETTINGS, settings, strict=True))
        requests.append(Request(prompt=array("i", prefix + suffix), identity=identity, **fields))
    return requests


def compressed(value: object) -> bytes:
    """Plain pickle is several times faster than Ray's."""
    pickled = pickle.dumps(value, protocol=5)
    return len(pickled).to_bytes(8) + bytes(pa.compress(pickled, CODEC, asbytes=True))


def decompressed(content: bytes) -> Any:
    return pickle.loads(pa.decompress(memoryview(content)[8:], int.from_bytes(content[:8]), CODEC))


def serialize_shard(shard: Shard) -> bytes:
    return compressed((shard.numbers.tobytes(), shard.objects[:, :ORDER].T.tolist()))


def deserialize_shard(content: bytes) -> list[Request]:
    numbers, objects = decompressed(content)
    return _requests(np.frombuffer(numbers, NUMBERS), objects)


def serialize_report(report: Report) -> bytes:
    return pickle.dumps((replace(report, results=[]), results_batch(report.results).serialize().to_pybytes()))


def deserialize_report(content: bytes) -> tuple[Report, pa.Table]:
    """The report without its results, and those."""
    report, results = pickle.loads(content)
    return report, pa.Table.from_batches([pa.ipc.read_record_batch(pa.py_buffer(results), RESULTS)])


def results_batch(results: list[Result]) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist([{"row": each.row} | _cells(each.outcome) for each in results], RESULTS)


def _cells(outcome: Answer | RowError) -> dict[str, Any]:
    match outcome:
        case RowError():
            return {"error": vars(outcome)}
        case Vector():
            return {"vector": outcome.values}
        case Scores(reasoning_sample=sample):
            return {"scores": vars(outcome) | {"reasoning_sample": sample and vars(sample)}}
        case _:
            return {"samples": list(map(vars, outcome))}


def outcomes_in(results: pa.Table) -> list[Answer | RowError]:
    """For what cannot be done by columns."""
    outcomes: list[Answer | RowError] = []
    for cells in results.to_pylist():
        if cells["error"]:
            outcomes.append(RowError(**cells["error"]))
        elif scores := cells["scores"]:
            sample = scores.pop("reasoning_sample")
            outcomes.append(Scores(**scores, reasoning_sample=sample and _sample(sample)))
        elif cells["vector"] is not None:
            outcomes.append(Vector(cells["vector"]))
        else:
            outcomes.append(list(map(_sample, cells["samples"])))
    return outcomes


def _sample(fields: dict[str, Any]) -> Sample:
    if fields["top_logprobs"]:
        fields["top_logprobs"] = [[(each["token"], each["logprob"]) for each in top] for top in fields["top_logprobs"]]
    return Sample(**fields)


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

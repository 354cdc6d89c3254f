"""Pools the final states of a prompt's tokens into one vector.

Every mode but `max` is a weighted sum. So a prompt may run in chunks, whose results the host adds up.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from cachelib.arrays import Floats, Ints, offsets_of, ranges
from cachelib.transfer import upload
from workers.engine.scheduler import Scheduler
from workers.engine.step import ScheduledSequences
from workers.models.heads import Projection
from workers.protocol.requests import PoolingMode, Request, RowError, Vector


def pool(states: torch.Tensor, requests: Sequence[Request], starts: Ints, ends: Ints) -> torch.Tensor:
    """Float32 [requests, modes, width], from the states at each request's positions from `starts` to `ends`.

    The requests have the same modes. Each sum is taken in the order of its tokens, whatever else the step holds.
    """
    poolings = [request.pooling for request in requests if request.pooling]
    counts, positions = ends - starts, ranges(starts, ends - starts)
    first = np.array([pooling.first_token for pooling in poolings]).repeat(counts)
    length = np.array([len(request.prompt) for request in requests]).repeat(counts)
    offsets, pooled = upload(offsets_of(counts), states.device, torch.long), []
    for mode in poolings[0].modes:
        weights = upload(_weights(mode, positions, first, length).astype(np.float32), states.device)[:, None]
        terms = states.float().masked_fill(weights == 0, -torch.inf) if mode == "max" else states * weights
        pooled.append(torch.segment_reduce(terms, "max" if mode == "max" else "sum", offsets=offsets, unsafe=True))
    return torch.stack(pooled, 1)


def _weights(mode: PoolingMode, positions: Ints, first: Ints, length: Ints) -> npt.NDArray[Any]:
    """The arrays have a value for each token. `first` and `length` are those of its prompt."""
    is_pooled, count = positions >= first, length - first
    weights: dict[PoolingMode, npt.NDArray[Any]] = {
        "cls": positions == first,
        "lasttoken": positions == length - 1,
        "max": is_pooled,
        "mean": is_pooled / count,
        "mean_sqrt_len_tokens": is_pooled / np.sqrt(count),
        "weightedmean": is_pooled * (positions + 1) / (count * (first + 1 + length) / 2),
    }
    return weights[mode]


def as_outcome(values: Floats, projection: Projection) -> Vector | RowError:
    vector = projection(torch.from_numpy(values.reshape(1, -1))).numpy()
    if not np.isfinite(vector).all():
        return RowError("worker", "the model's output is not finite; set model.dtype to bfloat16 or float32")
    return Vector(vector.tobytes())


class Pooler:
    """For a decoder, whose "logits" are its final states."""

    def __init__(self, scheduler: Scheduler, projection: Projection) -> None:
        self._cache, self._sequences, self._projection = scheduler.cache, scheduler.sequences, projection

    def launch(self, work: ScheduledSequences, logits: torch.Tensor) -> torch.Tensor:
        """An engine with a head has no other consumer of logits, so all are of these sequences."""
        requests = [self._sequences[sequence_id].group.request for sequence_id in work.ids.tolist()]
        return pool(logits, requests, work.ends - work.num_logits, work.ends)

    def collect(self, work: ScheduledSequences, values: npt.NDArray[Any]) -> None:
        self._cache.commit(work.ids, work.ends - work.starts)
        # After a preemption, a prompt starts again at or before the first token that is pooled.
        is_first = work.starts <= self._sequences.first_logit_position(work.ids)
        for place, sequence_id in enumerate(work.ids.tolist()):
            group, pooled = self._sequences[sequence_id].group, values[place].copy()
            assert group.request.pooling
            if not is_first[place]:
                earlier = np.asarray(group.search)
                is_max = np.array(group.request.pooling.modes)[:, None] == "max"
                pooled = np.where(is_max, np.maximum(earlier, pooled), earlier + pooled)
            group.search = pooled
            if work.ends[place] == group.prompt_length:
                self._sequences.end(group, as_outcome(pooled, self._projection))

"""Cuts a step's spans into tasks that can all run at once.

Each task gives a partial result for each of its queries, so a shared prefix, a query's own keys
and the pieces of a long context are all alike. A last kernel merges each query's partials.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from workers.kernels.plan import AttentionPlan

NARROW_QUERIES = 4  # decodes and short drafts, which are bound by memory and take small tiles
SPLIT_KEYS = 512
ENOUGH_SPANS = 64  # with this many, and several heads each, a GPU is full without splitting
Numbers = npt.NDArray[np.int32]


@dataclass(frozen=True)
class Tasks:
    """A task is a span's five numbers, and then where its partials begin."""

    narrow: Numbers  # [tasks, 6]
    wide: Numbers
    partials: Numbers  # those of the first query, then of the second, and so on
    partial_starts: Numbers  # [queries + 1], into `partials`

    @classmethod
    def of(cls, plan: AttentionPlan) -> "Tasks":
        spans = np.array([span for spans in plan.passes for span in spans], np.int64)
        if len(spans) < ENOUGH_SPANS:
            pieces = -((spans[:, 3] - spans[:, 4]) // SPLIT_KEYS)
            spans = spans.repeat(pieces, axis=0)
            spans[:, 3] += _counting(pieces) * SPLIT_KEYS
            spans[:, 4] = np.minimum(spans[:, 4], spans[:, 3] + SPLIT_KEYS)
        sizes = spans[:, 1] - spans[:, 0]
        tasks = np.column_stack([spans, np.cumsum(sizes) - sizes]).astype(np.int32)
        queries = spans[:, 0].repeat(sizes) + _counting(sizes)
        starts = np.concatenate([[0], np.cumsum(np.bincount(queries))])
        partials = np.argsort(queries, kind="stable").astype(np.int32)
        return cls(tasks[sizes <= NARROW_QUERIES], tasks[sizes > NARROW_QUERIES], partials, starts.astype(np.int32))


def _counting(sizes: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """0 to size - 1 for each size, end to end."""
    return np.asarray(np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes).repeat(sizes))

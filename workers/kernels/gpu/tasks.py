"""Cuts a step's spans into tasks that can all run at once.

Each task gives a partial result for each of its queries, so a shared prefix, a query's own keys
and the pieces of a long context are all alike. A last kernel merges each query's partials.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from workers.kernels.plan import AttentionPlan

NARROW_QUERIES = 4  # decodes and short drafts, which are bound by memory and take small tiles
SPLIT_KEYS = 512
ENOUGH_SPANS = 64  # with this many, and several heads each, a GPU is full without splitting
MOST_SPLITS = 192
TASK_NUMBERS = 6  # a span's five, and then where its partials begin
NO_SLOT = -1
Numbers = npt.NDArray[np.int32]


class Room(NamedTuple):
    """How much a step's launches cover. They skip what is spare, so a recorded step can serve smaller ones."""

    queries: int
    slots: int
    narrow: int  # tasks
    wide: int
    partials: int

    def holds(self, other: "Room") -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))

    @property
    def lengths(self) -> list[int]:
        """Of the arrays before the block tables. Triton compiles again for one that is not aligned to 16 bytes."""
        tasks = (self.narrow * TASK_NUMBERS, self.wide * TASK_NUMBERS)
        return [each + -each % 4 for each in (self.queries, self.slots, *tasks, self.partials, self.queries + 1)]


@dataclass(frozen=True)
class Tasks:
    plan: AttentionPlan
    narrow: Numbers  # [tasks, TASK_NUMBERS]
    wide: Numbers
    partials: Numbers  # those of the first query, then of the second, and so on
    partial_starts: Numbers  # [queries + 1], into `partials`

    @classmethod
    def of(cls, plan: AttentionPlan) -> "Tasks":
        spans = np.concatenate(plan.passes)
        if len(spans) < ENOUGH_SPANS:
            keys = spans[:, 4] - spans[:, 3]
            piece_keys = max(SPLIT_KEYS, int(keys.sum()) // MOST_SPLITS + 1)
            pieces = -(-keys // piece_keys)
            spans = spans.repeat(pieces, axis=0)
            spans[:, 3] += _counting(pieces) * piece_keys
            spans[:, 4] = np.minimum(spans[:, 4], spans[:, 3] + piece_keys)
        sizes = spans[:, 1] - spans[:, 0]
        tasks = np.column_stack([spans, np.cumsum(sizes) - sizes]).astype(np.int32)
        queries = spans[:, 0].repeat(sizes) + _counting(sizes)
        starts = np.concatenate([[0], np.cumsum(np.bincount(queries))]).astype(np.int32)
        partials = np.argsort(queries, kind="stable").astype(np.int32)
        return cls(plan, tasks[sizes <= NARROW_QUERIES], tasks[sizes > NARROW_QUERIES], partials, starts)

    @property
    def room(self) -> Room:
        return Room(
            len(self.plan.positions), len(self.plan.slots), len(self.narrow), len(self.wide), len(self.partials)
        )

    def packed(self, room: Room) -> Numbers:
        """All that the kernels read, for one copy to the device."""
        plan, lengths = self.plan, room.lengths
        numbers = np.zeros(sum(lengths) + len(plan.block_tables), np.int32)
        positions, slots, narrow, wide, partials, starts, tables = np.split(numbers, np.cumsum(lengths))
        # A spare task has no queries, and a spare query no partials.
        slots[:], starts[:], tables[:] = NO_SLOT, len(self.partials), plan.block_tables
        for place, own in (
            (positions, plan.positions),
            (slots, plan.slots),
            (narrow, self.narrow.ravel()),
            (wide, self.wide.ravel()),
            (partials, self.partials),
            (starts, self.partial_starts),
        ):
            place[: len(own)] = own
        return numbers


def _counting(sizes: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """0 to size - 1 for each size, end to end."""
    return np.asarray(np.arange(sizes.sum()) - (np.cumsum(sizes) - sizes).repeat(sizes))

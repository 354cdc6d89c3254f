"""Pads a step's host arrays to the fixed sizes and places that a recorded graph reads."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cachelib.arrays import Ints
from workers.kernels.gpu.staging import aligned_starts
from workers.kernels.interface import StepAttention
from workers.kernels.plan import (
    FIRST_PARTIAL,
    MAX_PARTIALS,
    NO_PARTIAL,
    QUERY_END,
    QUERY_START,
    SPAN_COLUMNS,
    TABLE_START,
    AttentionPlan,
    Tiling,
)

MAX_TABLE_ENTRIES = 1 << 22  # of all groups: 512 rows of 128k tokens
# For each KV head. More would mostly find no span; with fewer than there are spans, a program takes several.
MAX_CASCADE_PROGRAMS, MAX_LAST_PROGRAMS = 64, 512
NO_SLOT = -1


@dataclass(frozen=True)
class ArraySpec:
    """An int32 array that a graph reads. A step gives its first rows, and the rest are `fill`."""

    fill: int = 0
    shape: Callable[[int], tuple[int, ...]] = lambda size: (size,)  # in a graph of this many tokens


class PaddedArrays:
    """The layout for one size: the named arrays, each group's plan, and last all block tables, which are not padded."""

    def __init__(self, size: int, specs: Mapping[str, ArraySpec], groups: Sequence[int], tiling: Tiling) -> None:
        self._size, self._names, self._groups = size, list(specs), groups
        self._tiling, self._num_passes = tiling, tiling.max_cascade_passes + 2  # with the split-KV pass and the last
        all_specs: dict[Hashable, ArraySpec] = dict(specs.items())
        for group in groups:
            all_specs[group, "positions"] = ArraySpec()
            all_specs[group, "last_keys"] = ArraySpec()
            all_specs[group, "slots"] = ArraySpec(NO_SLOT)
            all_specs[group, "span_counts"] = ArraySpec(0, lambda _: (self._num_passes,))
            all_specs[group, 0] = ArraySpec(0, lambda _: (MAX_PARTIALS, SPAN_COLUMNS))
            for index in range(1, self._num_passes):  # no query is in two spans of a pass
                all_specs[group, index] = ArraySpec(0, lambda _: (size, SPAN_COLUMNS))
        self._shapes = {key: spec.shape(size) for key, spec in all_specs.items()}
        *starts, self._tables_start = aligned_starts(map(math.prod, self._shapes.values()))
        self._starts = dict(zip(all_specs, starts, strict=True))
        self._filled = np.zeros(self._tables_start, np.int32)
        for key, spec in all_specs.items():
            self._filled[self._place(key)] = spec.fill
        # A spare token attends to no keys. That gives zeros, where stale memory might give NaN.
        self._spare_spans = np.zeros((size, SPAN_COLUMNS), np.int32)
        self._spare_spans[:, QUERY_START], self._spare_spans[:, QUERY_END] = np.arange(size), np.arange(size) + 1
        self._spare_spans[:, FIRST_PARTIAL] = NO_PARTIAL

    @property
    def max_length(self) -> int:
        return self._tables_start + (MAX_TABLE_ENTRIES if self._groups else 0)

    def stage(self, plans: Mapping[int, AttentionPlan], arrays: Mapping[str, Ints]) -> Ints | None:
        """None if the step does not fit."""
        length = self._tables_start + sum(len(plans[group].block_tables) for group in self._groups)
        if length > self.max_length:
            return None
        staged = np.empty(length, np.int32)
        staged[: self._tables_start] = self._filled
        parts: dict[Hashable, Ints] = {name: arrays[name] for name in self._names}
        table_start = 0
        for group in self._groups:
            plan = plans[group]
            if len(plan.passes) >= self._num_passes:
                return None
            staged[self._tables_start + table_start :][: len(plan.block_tables)] = plan.block_tables
            parts |= self._plan_parts(group, plan, table_start)
            table_start += len(plan.block_tables)
        for key, part in parts.items():
            if len(part) > self._shapes[key][0]:
                return None
            staged[self._place(key)].reshape(self._shapes[key])[: len(part)] = part
        return staged

    def stage_blank(self) -> Ints:
        """A step whose tokens are all spare."""
        nothing = np.zeros(0, np.int32)
        plan = AttentionPlan(nothing, nothing, nothing, nothing, [self._spare_spans[:0]])
        arrays = {name: np.zeros((0, *self._shapes[name][1:]), np.int32) for name in self._names}
        staged = self.stage(dict.fromkeys(self._groups, plan), arrays)
        assert staged is not None
        return staged

    def arrays(self, buffer: torch.Tensor) -> dict[str, torch.Tensor]:
        return {name: buffer[self._place(name)].view(self._shapes[name]) for name in self._names}

    def steps(self, buffer: torch.Tensor) -> dict[int, StepAttention]:
        from workers.kernels.gpu.step import Pass, TritonStep

        cascade = [min(self._size, MAX_CASCADE_PROGRAMS)] * (self._num_passes - 2)
        num_programs = [self._tiling.parallel_spans, *cascade, min(self._size, MAX_LAST_PROGRAMS)]
        steps: dict[int, StepAttention] = {}
        for group in self._groups:
            passes = [Pass(buffer[self._place((group, index))], count) for index, count in enumerate(num_programs)]
            positions, last_keys, slots, span_counts = (
                buffer[self._place((group, name))] for name in ("positions", "last_keys", "slots", "span_counts")
            )
            steps[group] = TritonStep(
                positions, last_keys, slots, buffer[self._tables_start :], span_counts, passes, self._tiling.split_keys
            )
        return steps

    def _plan_parts(self, group: int, plan: AttentionPlan, table_start: int) -> dict[Hashable, Ints]:
        *cascade, last = plan.passes
        passes = dict(enumerate([plan.splits, *cascade]))
        passes[self._num_passes - 1] = np.concatenate([last, self._spare_spans[len(plan.positions) :]])
        shift = np.zeros(SPAN_COLUMNS, np.int32)
        shift[TABLE_START] = table_start
        parts: dict[Hashable, Ints] = {(group, index): spans + shift for index, spans in passes.items() if len(spans)}
        parts[group, "span_counts"] = np.array([len(passes.get(index, ())) for index in range(self._num_passes)])
        parts[group, "positions"], parts[group, "last_keys"] = plan.positions, plan.last_keys
        parts[group, "slots"] = plan.slots
        return parts

    def _place(self, key: Hashable) -> slice:
        return slice(self._starts[key], self._starts[key] + math.prod(self._shapes[key]))

"""Scores with 95% intervals, in bounded memory.

Every score is a function of sums over input rows. So rows can be pooled into a fixed number of
random buckets, and the bootstrap draws buckets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from jobs.scoring.intervals import Bounds, bootstrap, gaffke, tango, wilson

BUCKETS = 2000
Numbers = npt.NDArray[np.float64]
Interval = dict[str, float | None]


def ratio(sums: Numbers) -> float:
    return float(sums[0] / sums[1]) if sums[1] else math.nan


@dataclass(frozen=True)
class Measure:
    """One metric on some input rows."""

    counts: Numbers  # [rows, k]; NaN in a row that cannot be scored
    combine: Callable[[Numbers], float] = ratio  # from the counts' sums

    @classmethod
    def mean_of(cls, values: Numbers) -> "Measure":
        return cls(np.stack([values, np.ones_like(values)], 1))

    @property
    def is_scored(self) -> npt.NDArray[np.bool_]:
        return np.asarray(~np.isnan(self.counts).any(1))


class Sums:
    def __init__(self, combine: Callable[[Numbers], float]) -> None:
        self._combine, self._random = combine, np.random.default_rng(0)
        self.buckets: Numbers | None = None
        self._is_share = self._is_bounded = combine is ratio
        self.num_rows = 0

    @property
    def totals(self) -> Numbers:
        return np.zeros(0) if self.buckets is None else np.asarray(self.buckets.sum(0))

    def add(self, counts: Numbers) -> None:
        counts = counts[~np.isnan(counts).any(1)]
        self.num_rows += len(counts)
        self._is_bounded = self._is_bounded and _is_mean_of_fractions(counts)
        self._is_share = self._is_share and self._is_bounded and bool(np.isin(counts[:, 0], (0, 1)).all())
        if self.buckets is None or self.num_rows - len(counts) <= BUCKETS:  # until now, each row has had its own
            counts = counts if self.buckets is None else np.concatenate([self.buckets, counts])
            self.buckets = counts if self.num_rows <= BUCKETS else np.zeros((BUCKETS, counts.shape[1]))
        if self.num_rows > BUCKETS:
            np.add.at(self.buckets, self._random.integers(BUCKETS, size=len(counts)), counts)

    def interval(self) -> Interval:
        if self.buckets is None or not self.num_rows:
            return {"value": None, "low": None, "high": None}
        value = self._combine(self.totals)
        if self._is_share:
            return _interval(value, wilson(value, self.num_rows))
        if self._is_bounded:
            return _interval(value, gaffke(self.buckets, 0, 1))
        return _interval(value, bootstrap(self.buckets, self._combine))


def paired_difference(before: Numbers, after: Numbers, combine: Callable[[Numbers], float]) -> Interval:
    """From one metric's counts for the same rows, all of which are scored."""
    if not len(before) or combine is not ratio or not _is_mean_of_fractions(np.vstack([before, after])):
        sums = Sums(lambda totals: combine(totals[before.shape[1] :]) - combine(totals[: before.shape[1]]))
        sums.add(np.hstack([before, after]))
        return sums.interval()
    gains = after[:, 0] - before[:, 0]
    if np.isin([before[:, 0], after[:, 0]], (0, 1)).all():
        return _interval(float(gains.mean()), tango(int((gains > 0).sum()), int((gains < 0).sum()), len(gains)))
    sums = Sums(ratio)
    sums.add(Measure.mean_of(gains).counts)
    assert sums.buckets is not None
    return _interval(float(gains.mean()), gaffke(sums.buckets, -1, 1))


def describe(interval: Interval, sign: str = "") -> str:
    value, low, high = (None if number is None else f"{number:{sign}.4f}" for number in interval.values())
    if value is None:
        return "no row could be scored"
    return f"{value} (too few rows differ for an interval)" if low is None else f"{value} (95%: {low} to {high})"


def _is_mean_of_fractions(counts: Numbers) -> bool:
    return bool(((counts[:, 0] >= 0) & (counts[:, 0] <= 1) & (counts[:, 1] == 1)).all())


def _interval(value: float, bounds: Bounds) -> Interval:
    numbers = {"value": value, "low": np.minimum(bounds[0], value), "high": np.maximum(bounds[1], value)}
    return {name: float(number) if math.isfinite(number) else None for name, number in numbers.items()}

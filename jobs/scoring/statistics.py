"""Scores with 95% intervals, in bounded memory.

Every score is a function of sums over input rows. So rows can be pooled into a fixed number of
random buckets, and the bootstrap draws buckets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

BUCKETS = 2000
RESAMPLES = 1000
Z = 1.959964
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
        self._buckets: Numbers | None = None
        self._is_share = combine is ratio
        self.num_rows = 0

    @property
    def totals(self) -> Numbers:
        return np.zeros(0) if self._buckets is None else np.asarray(self._buckets.sum(0))

    def add(self, counts: Numbers) -> None:
        counts = counts[~np.isnan(counts).any(1)]
        self.num_rows += len(counts)
        self._is_share = self._is_share and bool(np.isin(counts[:, 0], (0, 1)).all() and (counts[:, 1] == 1).all())
        if self._buckets is None or self.num_rows - len(counts) <= BUCKETS:  # until now, each row has had its own
            counts = counts if self._buckets is None else np.concatenate([self._buckets, counts])
            self._buckets = counts if self.num_rows <= BUCKETS else np.zeros((BUCKETS, counts.shape[1]))
        if self.num_rows > BUCKETS:
            np.add.at(self._buckets, self._random.integers(BUCKETS, size=len(counts)), counts)

    def interval(self) -> Interval:
        if self._buckets is None or not self.num_rows:
            return {"value": None, "low": None, "high": None}
        value, count = self._combine(self.totals), len(self._buckets)
        if self._is_share:
            low, high = _wilson(value, self.num_rows)
        else:
            weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
            draws = np.array([self._combine(sums) for sums in weights @ self._buckets])
            draws = draws[np.isfinite(draws)]
            low, high = np.percentile(draws, (2.5, 97.5)).tolist() if len(draws) else (value, value)
        bounds = {"value": value, "low": min(low, value), "high": max(high, value)}
        return {name: number if math.isfinite(number) else None for name, number in bounds.items()}


def describe(interval: Interval, sign: str = "") -> str:
    value, low, high = (None if number is None else f"{number:{sign}.4f}" for number in interval.values())
    return "no row could be scored" if value is None else f"{value} (95%: {low} to {high})"


def _wilson(share: float, count: int) -> tuple[float, float]:
    """Unlike the bootstrap, it has a width when every row is right, or none."""
    centre = share + Z**2 / (2 * count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return max((centre - reach) / (1 + Z**2 / count), 0), min((centre + reach) / (1 + Z**2 / count), 1)

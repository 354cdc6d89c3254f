"""Scores with 95% intervals, in bounded memory. An interval stays honest when nearly all rows have one score.

Every score is a function of sums over input rows. So rows can be pooled into a fixed number of
random buckets, and the bootstrap draws buckets.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

RESAMPLES = 1000
Z = 1.959964
BISECTIONS = 50
BUCKETS = 2000
Numbers = npt.NDArray[np.float64]
Indexes = npt.NDArray[np.intp]
Bounds = tuple[float, float]
Interval = dict[str, float | None]


def wilson(share: float, count: int) -> Bounds:
    """For rows that are right or wrong."""
    centre = share + Z**2 / (2 * count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return max((centre - reach) / (1 + Z**2 / count), 0), min((centre + reach) / (1 + Z**2 / count), 1)


def tango(gained: int, lost: int, count: int) -> Bounds:
    """Tango's score interval, for the difference of two shares on the same rows."""
    return -_tango_high(lost, gained, count), _tango_high(gained, lost, count)


def _tango_high(gained: int, lost: int, count: int) -> float:
    inside, outside = (gained - lost) / count, 1.0
    for _ in range(BISECTIONS):
        difference = (inside + outside) / 2
        # The likeliest share of lost rows, given this difference, is the root of a quadratic.
        linear = (2 * count - gained + lost) * difference - gained - lost
        discriminant = linear**2 + 8 * count * lost * difference * (1 - difference)
        lost_share = (math.sqrt(max(discriminant, 0)) - linear) / (4 * count)
        variance = count * (2 * lost_share + difference * (1 - difference))
        if (gained - lost - count * difference) ** 2 <= Z**2 * variance:
            inside = difference
        else:
            outside = difference
    return outside


def gaffke(buckets: Numbers, lowest: float, highest: float) -> Bounds:
    """For a mean of bounded scores: a Bayesian bootstrap, with one more row at the end of the range.

    `buckets` is [buckets, 2]: the scores' sum, and their number.
    """
    weights = np.random.default_rng(0).exponential(size=(RESAMPLES, len(buckets) + 1))
    (totals, counts), unseen = (weights[:, 1:] @ buckets).T, weights[:, 0]
    lows, highs = ((totals + unseen * score) / (counts + unseen) for score in (lowest, highest))
    return float(np.percentile(lows, 2.5)), float(np.percentile(highs, 97.5))


def bootstrap(buckets: Numbers, combine: Callable[[Numbers], float]) -> Bounds:
    """NaN if so few rows differ that a bound would be the most extreme draw, which says nothing of unseen rows."""
    count = len(buckets)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    draws = np.array([combine(sums) for sums in weights @ buckets])
    if not len(draws := draws[np.isfinite(draws)]):
        return math.nan, math.nan
    low, high = np.percentile(draws, (2.5, 97.5)).tolist()
    if np.isclose([low, high], [draws.min(), draws.max()], rtol=1e-12, atol=1e-12).any():
        return math.nan, math.nan
    return low, high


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

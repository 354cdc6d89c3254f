"""95% intervals. Each stays honest when all rows, or nearly all, have one score."""

import math
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

RESAMPLES = 1000
Z = 1.959964
BISECTIONS = 50
Numbers = npt.NDArray[np.float64]
Bounds = tuple[float, float]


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

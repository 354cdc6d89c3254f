"""Finds the lowest confidence at which the accepted rows are shown to reach a target precision.

Trying every threshold and keeping the best would pass by luck far more often than one time in twenty. So thresholds
are tried in a fixed order, from the highest down, by an exact binomial test, until one fails (fixed-sequence testing).
A mistake among the first few rows would end that at once. So the sequence starts afresh at a few places, which share
the allowed risk, and a start that is reached without a failure adds its share to the one before (the fallback
procedure). The chance that any threshold passes wrongly then stays within the risk.
"""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from scipy.special import betainc

from jobs.scoring.statistics import Numbers

RISK = 0.05
GROWTH = 3  # each start has this many times the rows of the one before
MIN_ROWS_TO_EXTRAPOLATE = 10
MAX_REFERENCES_SUGGESTED = 10**6


@dataclass(frozen=True)
class Candidates:
    """For each distinct confidence, from the highest down: the rows that it accepts, and the mistakes among them."""

    confidence: Numbers
    rows: Numbers
    mistakes: Numbers

    @classmethod
    def of(cls, confidence: Numbers, is_right: npt.NDArray[np.bool_]) -> "Candidates":
        values, places, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
        return cls(-values, np.cumsum(counts, dtype=float), np.cumsum(np.bincount(places, ~is_right, len(values))))


def fewest_references(target: float, risk: float = RISK) -> int:
    """That can show the target, if none is a mistake."""
    return math.ceil(math.log(risk) / math.log(target))


def lowest_passing(candidates: Candidates, target: float) -> int | None:
    """The index of a candidate."""
    sizes = _starts(candidates.rows[-1], target)
    starts = np.searchsorted(candidates.rows, sizes).tolist()
    p_values = _p_values(candidates.rows, candidates.mistakes, target)
    lowest, risk = None, 0.0
    for start, end in zip(starts, [*starts[1:], len(p_values)], strict=False):
        risk += RISK / len(starts)
        num_passed = int(np.logical_and.accumulate(p_values[start:end] <= risk).sum())
        if num_passed:
            lowest = start + num_passed - 1
        if start + num_passed < end:
            risk = 0.0
    return lowest


def references_needed(candidates: Candidates, target: float) -> int | None:
    """How many would show the target, with the confidences and the mistakes of these. None if no number would."""
    total = candidates.rows[-1]
    is_used = candidates.rows >= min(MIN_ROWS_TO_EXTRAPOLATE, total)
    confidence, rows, mistakes = candidates.confidence[is_used], candidates.rows[is_used], candidates.mistakes[is_used]
    count = max(int(total) + 1, fewest_references(target))
    while count <= MAX_REFERENCES_SUGGESTED:
        scaled = Candidates(confidence, rows * count / total, mistakes * count / total)
        if lowest_passing(scaled, target) is not None:
            return count
        count = math.ceil(count * 1.1)
    return None


def _starts(num_rows: float, target: float) -> list[int]:
    """As many as fit. The first has just enough rows to pass with its share of the risk."""
    starts: list[int] = []
    while True:
        first = fewest_references(target, RISK / (len(starts) + 1))
        more = [first * GROWTH**power for power in range(len(starts) + 1)]
        if more[-1] > num_rows:
            return starts
        starts = more


def _p_values(rows: Numbers, mistakes: Numbers, target: float) -> Numbers:
    """The chance of so few mistakes if the precision were only `target`: the binomial distribution function."""
    return np.where(mistakes < rows, betainc(np.maximum(rows - mistakes, 1e-9), mistakes + 1, target), 1.0)

"""How far confidence can be trusted, from the rows that have a reference. Memory does not grow with the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.special import expit

from jobs.scoring.statistics import Indexes, Measure, Numbers

# Evenly spaced in log-odds, since confidences crowd near 1. The first takes every row.
THRESHOLDS = np.concatenate([[0], expit(np.linspace(-12, 17, 2901))])
BINS = 10
MAX_POINTS = 100
NUM_MISTAKES = 10


def calibration_error(confidence: Numbers, is_right: Numbers, has_answer: npt.NDArray[np.bool_]) -> Measure:
    """Its counts are three for each bin of confidence: the rows, their confidence, and those that are right."""
    by_bin = np.zeros((len(confidence), 3, BINS))
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    by_bin[np.arange(len(confidence)), :, bins] = np.stack([has_answer, confidence, is_right], 1)
    return Measure(by_bin.reshape(len(confidence), 3 * BINS), _error_of_bins)


def _error_of_bins(sums: Numbers) -> float:
    rows, confidence, right = sums.reshape(3, -1)
    return float(abs(confidence - right).sum() / rows.sum()) if rows.any() else np.nan


def describe_bins(sums: Numbers) -> list[dict[str, float]]:
    """From the sums of the counts of `calibration_error`."""
    return [
        {"from": number / BINS, "rows": int(rows), "confidence": total / rows, "accuracy": right / rows}
        for number, (rows, total, right) in enumerate(sums.reshape(3, -1).T.tolist())
        if rows
    ]


class ConfidenceFigures:
    def __init__(self) -> None:
        self._by_threshold = np.zeros((2, len(THRESHOLDS)))  # rows, and those that are right
        self._mistakes: list[tuple[float, int, list[int], list[int]]] = []
        self._num_rows = 0

    def add(self, confidence: Numbers, known: Indexes, picked: Indexes, is_scored: npt.NDArray[np.bool_]) -> None:
        """The rows of the next part."""
        rows = np.flatnonzero(is_scored)
        confidence, is_right = confidence[rows], (known == picked).all(1)[rows]
        places = np.searchsorted(THRESHOLDS, confidence, "right") - 1
        self._by_threshold += [np.bincount(places, weights, len(THRESHOLDS)) for weights in (None, is_right)]
        wrong = np.flatnonzero(~is_right)
        for index in wrong[np.argsort(-confidence[wrong], kind="stable")[:NUM_MISTAKES]].tolist():
            row = int(rows[index])
            self._mistakes.append((-confidence[index], self._num_rows + row, picked[row].tolist(), known[row].tolist()))
        self._mistakes = sorted(self._mistakes)[:NUM_MISTAKES]
        self._num_rows += len(is_scored)

    def mistakes(self, shown: Callable[[list[int]], Any]) -> list[dict[str, Any]]:
        """The most confident ones. `shown` names a row's answer or reference."""
        return [
            {"row": row, "confidence": -float(negated), "predicted": shown(picked), "reference": shown(known)}
            for negated, row, picked, known in self._mistakes
        ]

    def precision_curve(self) -> list[dict[str, float]]:
        """From the highest threshold down, at about equal steps in the share that is accepted."""
        rows, right = self._by_threshold[:, ::-1].cumsum(1)
        if not rows[-1]:
            return []
        places = np.unique(np.searchsorted(rows, np.linspace(0, rows[-1], MAX_POINTS + 1)[1:]))
        points = zip(THRESHOLDS[::-1][places], rows[places] / rows[-1], right[places] / rows[places], strict=True)
        return [
            dict(zip(("threshold", "share_accepted", "precision"), map(float, each), strict=True)) for each in points
        ]

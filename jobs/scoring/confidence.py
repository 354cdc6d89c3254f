"""How far confidence can be trusted, from the rows that have a reference. Memory does not grow with the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.special import expit

from jobs.scoring.statistics import Indexes, Numbers

# Evenly spaced in log-odds, since confidences crowd near 1. The first takes every row.
THRESHOLDS = np.concatenate([[0], expit(np.linspace(-12, 17, 2901))])
MAX_POINTS = 100
NUM_MISTAKES = 10


class ConfidenceFigures:
    def __init__(self, num_bins: int) -> None:
        self._bins = np.zeros((3, num_bins))  # rows, their confidence, and those that are right
        self._by_threshold = np.zeros((2, len(THRESHOLDS)))  # rows, and those that are right
        self._mistakes: list[tuple[float, int, list[int], list[int]]] = []
        self._num_rows = 0

    def add(self, confidence: Numbers, known: Indexes, picked: Indexes, is_scored: npt.NDArray[np.bool_]) -> None:
        """The rows of the next part."""
        rows, num_bins = np.flatnonzero(is_scored), self._bins.shape[1]
        confidence, is_right = confidence[rows], (known == picked).all(1)[rows]
        bins = np.minimum(confidence * num_bins, num_bins - 1).astype(int)
        self._bins += [np.bincount(bins, weights, num_bins) for weights in (None, confidence, is_right)]
        places = np.searchsorted(THRESHOLDS, confidence, "right") - 1
        self._by_threshold += [np.bincount(places, weights, len(THRESHOLDS)) for weights in (None, is_right)]
        wrong = np.flatnonzero(~is_right)
        for index in wrong[np.argsort(-confidence[wrong], kind="stable")[:NUM_MISTAKES]].tolist():
            row = int(rows[index])
            self._mistakes.append((-confidence[index], self._num_rows + row, picked[row].tolist(), known[row].tolist()))
        self._mistakes = sorted(self._mistakes)[:NUM_MISTAKES]
        self._num_rows += len(is_scored)

    def figures(self, shown: Callable[[list[int]], Any]) -> dict[str, Any]:
        """`shown` names a row's answer or reference."""
        num_bins = self._bins.shape[1]
        return {
            "calibration": [
                {"from": number / num_bins, "rows": int(rows), "confidence": total / rows, "accuracy": right / rows}
                for number, (rows, total, right) in enumerate(self._bins.T.tolist())
                if rows
            ],
            "precision_curve": self._curve(),
            "confident_mistakes": [
                {"row": row, "confidence": -float(negated), "predicted": shown(picked), "reference": shown(known)}
                for negated, row, picked, known in self._mistakes
            ],
        }

    def _curve(self) -> list[dict[str, float]]:
        """From the highest threshold down, at about equal steps in the share that is accepted."""
        rows, right = self._by_threshold[:, ::-1].cumsum(1)
        if not rows[-1]:
            return []
        places = np.unique(np.searchsorted(rows, np.linspace(0, rows[-1], MAX_POINTS + 1)[1:]))
        points = zip(THRESHOLDS[::-1][places], rows[places] / rows[-1], right[places] / rows[places], strict=True)
        return [
            dict(zip(("threshold", "share_accepted", "precision"), map(float, each), strict=True)) for each in points
        ]

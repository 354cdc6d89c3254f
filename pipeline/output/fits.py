"""What was fitted to a question's labels. `_job.json` keeps it, so that a top-up changes no earlier label."""

from typing import Any

from pydantic import BaseModel


class Parameters(BaseModel, frozen=True):
    """Corrected probabilities are `softmax(log(p) / temperature + bias)`.

    A row has one distribution over all the labels, or for tags a distribution over no and yes for each.
    """

    bias: list[list[float]]  # [distributions, options]
    temperature: list[float]  # [distributions]


class Correction(BaseModel, frozen=True):
    settings: dict[str, Any]  # the job's keys that it was fitted under
    rows: int
    parameters: Parameters
    folds: list[Parameters] = []  # for cross-validation: each was fitted without the rows of its fold


class Threshold(BaseModel, frozen=True):
    settings: dict[str, Any]
    confidence: float | None  # the lowest that is accepted; None if the target could not be shown
    references: int
    precision: float | None = None  # of the references that are accepted
    references_needed: int | None = None  # if the target could not be shown, and more references may show it


class Fit(BaseModel, frozen=True):
    correction: Correction | None = None
    threshold: Threshold | None = None

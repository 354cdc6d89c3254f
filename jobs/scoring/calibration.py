"""`label.calibrate` and `label.target_precision`: what is fitted to a whole output, and the columns that it gives."""

import logging
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from jobs.scoring import corrections
from jobs.scoring.labels import HELD_OUT, PROBABILITIES, LabelScorer, probability_matrix
from jobs.scoring.statistics import Indexes, Numbers
from jobs.scoring.threshold import Candidates, fewest_references, lowest_passing, references_needed
from pipeline.errors import JobError, suggestion
from pipeline.output.fits import Correction, Fit, Parameters, Threshold
from pipeline.output.reader import FinishedOutput
from pipeline.spec.scoring import MAX_CALIBRATED_CHOICES, LabelSpec
from pipeline.task import UNCALIBRATED, Calibration, uncalibrated

log = logging.getLogger("shardgen")

MIN_ROWS = 20
MIN_ROWS_PER_LABEL = 2
# A larger output is fitted on a random sample.
MAX_PROBABILITIES = 8_000_000
MAX_REFERENCES = 20_000


class _Sample(NamedTuple):
    answers: pa.Table  # the model's own
    known: Indexes  # see `LabelScorer.known`


def calibration_for(spec: LabelSpec, scorer: LabelScorer) -> "LabelCalibration | None":
    return LabelCalibration(spec, scorer) if spec.is_fitted else None


class LabelCalibration(Calibration):
    def __init__(self, spec: LabelSpec, scorer: LabelScorer) -> None:
        self._spec, self._scorer, self._corrects = spec, scorer, spec.calibrate != "none"
        if self._corrects and len(scorer.labels) > MAX_CALIBRATED_CHOICES:
            raise JobError(f"label.calibrate takes up to {MAX_CALIBRATED_CHOICES:,} labels; remove it")
        self._prior = self._checked_prior() if spec.calibrate == "prior" else None
        self._correction_settings = {
            "calibrate": spec.calibrate,
            "prior": None if self._prior is None else self._prior.tolist(),
            "reference_column": spec.reference_column if spec.calibrate == "references" else None,
        }
        self._threshold_settings = self._correction_settings | {
            "target_precision": spec.target_precision,
            "reference_column": spec.reference_column,
        }
        columns = scorer.answer_columns
        self.corrected = tuple(columns) if self._corrects else ()
        self._held_out = scorer.scored_names if spec.calibrate == "references" else []
        added = {"needs_review": pa.bool_()} if spec.target_precision else {}
        self.schema = pa.schema(added | {HELD_OUT + name: columns[name] for name in self._held_out})
        self.fit = Fit()

    @property
    def is_fitted(self) -> bool:
        has_threshold = self.fit.threshold or not self._spec.target_precision
        return bool(has_threshold and (self.fit.correction or not self._corrects))

    def restore(self, stored: Fit) -> None:
        correction, threshold = stored.correction, stored.threshold
        if correction and correction.settings != self._correction_settings:
            correction = None
        if threshold and threshold.settings != self._threshold_settings:
            threshold = None
        self.fit = Fit(correction=correction, threshold=threshold)

    def lacks_probabilities(self, answers: pa.Table) -> npt.NDArray[np.bool_]:
        if not self._corrects or not self._scorer.is_tree:
            return np.zeros(len(answers), bool)
        return np.asarray((probability_matrix(answers[PROBABILITIES]) == 0).any(1))

    def apply(self, answers: pa.Table) -> dict[str, pa.Array]:
        scorer, correction = self._scorer, self.fit.correction
        columns = held_out = {name: answers[name] for name in (*self.corrected, "confidence")}
        if correction:
            has_answer, probabilities = answers["confidence"].is_valid().to_numpy(), scorer.distributions(answers)
            columns = scorer.decide(corrections.corrected(probabilities, correction.parameters), has_answer)
            if correction.folds:
                held_out = scorer.decide(corrections.cross_validated(probabilities, correction.folds), has_answer)
        found = {name: columns[name] for name in self.corrected}
        if self._spec.target_precision:
            lowest = self.fit.threshold.confidence if self.fit.threshold else None
            confidence = np.asarray(columns["confidence"], np.float64)
            found["needs_review"] = pa.array(~(confidence >= (np.inf if lowest is None else lowest)))
        return found | {HELD_OUT + name: held_out[name] for name in self._held_out}

    def fit_to(self, output: FinishedOutput) -> None:
        everything, references = self._samples(output)
        if self._corrects and not self.fit.correction:
            self.fit = Fit(correction=self._correction(everything, references))
            if not self.fit.correction:
                return
        if (target := self._spec.target_precision) and not self.fit.threshold:
            self.fit = Fit(correction=self.fit.correction, threshold=self._threshold(references, target))

    def figures(self, output: FinishedOutput) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        if correction := self.fit.correction:
            figures["correction"] = {"method": self._spec.calibrate, "rows": correction.rows}
            figures["correction"] |= self._scorer.describe(correction.parameters)
            figures["uncalibrated"] = self._scorer.before_calibration(output)
        if self._spec.target_precision:
            figures["review"] = self._review(output)
        return figures

    def _checked_prior(self) -> Numbers:
        """[distributions, options]"""
        labels, given = self._scorer.labels, self._spec.prior
        if isinstance(given, dict):
            if unknown := [label for label in given if label not in labels]:
                raise JobError(f"label.prior: {unknown[0]!r} is not a label{suggestion(unknown[0], labels)}")
            if lacking := [label for label in labels if label not in given]:
                raise JobError(f"label.prior gives no share for {lacking[0]!r}; give one for every label")
            given = [given[label] for label in labels]
        if given is not None and len(given) != len(labels):
            raise JobError(f"label.prior has {len(given)} shares for {len(labels)} labels; give one for each")
        return self._scorer.prior(given)

    def _samples(self, output: FinishedOutput) -> tuple[_Sample, _Sample]:
        """Of the rows with an answer, and of those of them with a reference."""
        scorer, generator = self._scorer, np.random.default_rng(0)
        names = list(scorer.answer_columns) if self._corrects else [scorer.answer_name, "confidence"]
        shown = [scorer.prefix + name for name in names]
        stored = [*shown, *(scorer.prefix + UNCALIBRATED + name for name in names)]  # the latter, if a part has them
        max_rows = MAX_PROBABILITIES // len(scorer.labels) if self._corrects else MAX_REFERENCES
        needs_everything = self._prior is not None and not self.fit.correction
        pools = _Pool(max_rows if needs_everything else 0), _Pool(min(max_rows, MAX_REFERENCES))
        num_incomplete = 0
        for part in output.read([*stored, *scorer.reference_columns]):
            answers, known = uncalibrated(part, scorer.prefix).select(shown).rename_columns(names), scorer.known(part)
            is_incomplete = self.lacks_probabilities(answers)
            is_usable = answers["confidence"].is_valid().to_numpy() & ~is_incomplete
            num_incomplete += int(is_incomplete.sum())
            draws = np.where(is_usable, generator.random(len(part)), np.inf)
            pools[0].add(_Sample(answers, known), draws)
            pools[1].add(_Sample(answers, known), np.where(known[:, 0] >= 0, draws, np.inf))
        if num_incomplete:
            log.warning(
                "%d rows that are kept from earlier runs lack the probabilities of some labels. They cannot be "
                "calibrated to those labels until the input has them again",
                num_incomplete,
            )
        return pools[0].sample(), pools[1].sample()

    def _correction(self, everything: _Sample, references: _Sample) -> Correction | None:
        sample = references if self._prior is None else everything
        probabilities, known = self._scorer.distributions(sample.answers), sample.known
        if self._prior is None:
            is_choice = (known < probabilities.shape[2]).all(1)
            probabilities, known = probabilities[is_choice], known[is_choice]
        num_rows, needed = len(probabilities), max(MIN_ROWS, MIN_ROWS_PER_LABEL * len(self._scorer.labels))
        unchanged = "The labels stay as the model gave them, until a run has enough"
        if num_rows < needed:
            what = "rows with a reference" if self._prior is None else "rows"
            log.warning("label.calibrate needs %d %s, and has only %d. %s", needed, what, num_rows, unchanged)
            return None
        folds: list[Parameters] = []
        if self._prior is not None:
            parameters = corrections.fit_to_prior(probabilities, self._prior)
        elif (known == known[0]).all() or not np.ptp(corrections.folds_of(probabilities)):
            log.warning("label.calibrate needs rows with different texts and references; all are alike. %s", unchanged)
            return None
        else:
            parameters, folds = corrections.fit_with_folds(probabilities, known)
        return Correction(settings=self._correction_settings, rows=num_rows, parameters=parameters, folds=folds)

    def _threshold(self, references: _Sample, target: float) -> Threshold | None:
        """None if there are too few references for any test, so that a later run may try."""
        count = len(references.answers)
        if count < (fewest := fewest_references(target)):
            log.warning(
                "label.target_precision: every row needs review, because %d references cannot show a precision of %g. "
                "That takes %d if all of them are right, and more if some are not",
                *(count, target, fewest),
            )
            return None
        columns = dict(zip(references.answers.column_names, references.answers.columns, strict=True))
        columns |= self.apply(references.answers)
        judged = HELD_OUT if self._held_out else ""
        is_right = (self._scorer.picks(columns[judged + self._scorer.answer_name]) == references.known).all(1)
        candidates = Candidates.of(np.asarray(columns[f"{judged}confidence"], np.float64), is_right)
        found: dict[str, Any] = {"settings": self._threshold_settings, "references": count}
        if (index := lowest_passing(candidates, target)) is None:
            return Threshold(**found, confidence=None, references_needed=references_needed(candidates, target))
        precision = 1 - candidates.mistakes[index] / candidates.rows[index]
        return Threshold(**found, confidence=candidates.confidence[index], precision=precision)

    def _review(self, output: FinishedOutput) -> dict[str, Any]:
        target, threshold = self._spec.target_precision, self.fit.threshold
        flags = [part.column(0).drop_null().to_numpy() for part in output.read([f"{self._scorer.prefix}needs_review"])]
        to_review, total = sum(int(each.sum()) for each in flags), sum(map(len, flags))
        if threshold and threshold.confidence is None:
            advice = "Even the most confident of them fall short of it, so lower it, or improve the prompt or the model"
            if threshold.references_needed:
                advice = f"About {threshold.references_needed:,} references like them would be enough"
            log.warning(
                "label.target_precision: every row needs review, because the %s references of the stored fit do not "
                "show a precision of %g. %s. After adding references, run once with output.refit=true",
                *(f"{threshold.references:,}", target, advice),
            )
        return {
            "target_precision": target,
            "threshold": threshold.confidence if threshold else None,
            "share_accepted": 1 - to_review / total if total else 0.0,
            "rows_to_review": to_review,
            **(threshold.model_dump(include={"references", "precision", "references_needed"}) if threshold else {}),
        }


class _Pool:
    """A random sample: it keeps the rows with the lowest random draws, in memory for about twice its size."""

    def __init__(self, size: int) -> None:
        self._size, self._cutoff = size, np.inf if size else 0.0
        self._samples: list[_Sample] = []
        self._draws: list[Numbers] = []

    def add(self, sample: _Sample, draws: Numbers) -> None:
        rows = np.flatnonzero(draws < self._cutoff)
        self._samples.append(_Sample(sample.answers.take(rows), sample.known[rows]))
        self._draws.append(draws[rows])
        if sum(map(len, self._draws)) > 2 * self._size:
            self.sample()

    def sample(self) -> _Sample:
        draws = np.concatenate(self._draws)
        if len(draws) > self._size:
            self._cutoff = float(np.partition(draws, self._size)[self._size])
        rows = np.flatnonzero(draws < self._cutoff)
        answers = pa.concat_tables(sample.answers for sample in self._samples).take(rows)
        sample = _Sample(answers, np.concatenate([sample.known for sample in self._samples])[rows])
        self._samples, self._draws = [sample], [draws[rows]]
        return sample

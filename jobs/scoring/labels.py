"""The distribution of labels and, where the right ones are known, how good they are."""

import logging
from collections import Counter
from copy import copy
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.choices import Numbering, as_text, read_columns
from jobs.scoring.confidence import ConfidenceFigures, calibration_error, describe_bins
from jobs.scoring.scorer import Scorer, ScoreSums
from jobs.scoring.statistics import Indexes, Measure, Numbers
from pipeline.errors import BadRowError, JobError
from pipeline.output.fits import Parameters
from pipeline.output.reader import FinishedOutput
from pipeline.sources.combined import Input
from pipeline.sources.features import ClassLabel, label_names
from pipeline.sources.source import folded
from pipeline.spec.job import Job
from pipeline.task import UNCALIBRATED

log = logging.getLogger("shardgen")

FAILED, OTHER = "(error)", "(not a choice)"
LOW_MASS = 0.05
UNKNOWN, NO_PICK = -1, -2  # the index of a missing reference, and of the answer of an error row
PROBABILITIES = "label_probabilities"
HELD_OUT = "_held_out."  # before a column that is corrected by a fit which did not see the row
MIN_PROBABILITY = float(np.finfo(np.float32).tiny)  # of a label that was scored; one that was skipped has 0
Column: TypeAlias = pa.Array | pa.ChunkedArray


@dataclass
class _Agreement:
    """How the answers compare with the references, in the parts so far."""

    by_label: npt.NDArray[np.int64]  # [3, labels]: right answers, answers, and references
    by_confidence: ConfidenceFigures = field(default_factory=ConfidenceFigures)
    confusion: Counter[tuple[int, ...]] = field(default_factory=Counter)
    num_strays: int = 0  # references that are none of the labels


class LabelScorer(Scorer):
    """A row has one distribution, over all labels. Arrays keep an axis for it, because tags have one each."""

    answer_name, answer_type = "predicted_label", pa.string()

    def __init__(self, job: Job, schema: pa.Schema, labels: list[str] | None = None) -> None:
        """`labels` are a classifier's own. Its user does not choose their case, so a reference's does not count."""
        super().__init__(job, schema)
        chosen = labels or job.label.choices
        assert isinstance(chosen, list)
        self.labels, self._is_classifier = chosen, bool(labels)
        self.is_tree = not labels and not job.label.multi  # the labels were scored as alternatives, in one search
        self._labels_name = "the checkpoint's labels" if labels else "label.choices"
        self._numbers = {label: number for number, label in enumerate(self.labels)}
        self._reference = self.input_column("label.reference_column", job.label.reference_column)
        self._by_folded = {folded(label): label for label in self.labels}
        names = label_names(schema, self._reference or "")
        if names and not self._are_indexes(names):
            self._check_names(names)
        by_label = pa.struct([(label, pa.float32()) for label in self.labels])
        self.answer_columns = {self.answer_name: self.answer_type, "confidence": pa.float32(), PROBABILITIES: by_label}
        self.derived_schema = pa.schema({"accuracy": pa.float64()} if self._reference else {})
        self.derivation = repr(self._reference)
        self.prediction_column = self.prefix + self.answer_name
        self.reference_columns = [self._reference, f"{self.prefix}finish_reason"] if self._reference else []
        self.scored_names = [self.answer_name, "confidence"]
        self._version = HELD_OUT if job.label.calibrate == "references" else ""  # of those columns

    @property
    def reads(self) -> list[str]:  # type: ignore[override]
        scored = (self.prefix + self._version + name for name in self.scored_names)
        return [self.prediction_column, *scored, *self.reference_columns]

    def distributions(self, answers: pa.Table) -> Numbers:
        """[rows, distributions, options], without a zero."""
        return np.fmax(probability_matrix(answers[PROBABILITIES]), MIN_PROBABILITY)[:, None]

    def decide(self, distributions: Numbers, has_answer: npt.NDArray[np.bool_]) -> dict[str, pa.Array]:
        """`answer_columns`"""
        shares = distributions[:, 0]
        return {
            self.answer_name: pa.array(self.labels).take(pa.array(shares.argmax(1), mask=~has_answer)),
            "confidence": pa.array(shares.max(1).astype(np.float32), mask=~has_answer),
            PROBABILITIES: self._by_label(shares, has_answer),
        }

    def answers_from(self, probabilities: Numbers) -> dict[str, pa.Array]:
        """`answer_columns`, from the model's own probabilities, [rows, labels]."""
        return self.decide(probabilities[:, None], np.ones(len(probabilities), bool))

    def picks(self, answers: Column) -> Indexes:
        """[rows, distributions]: the index of each row's answer."""
        return np.asarray(pc.index_in(answers, pa.array(self.labels)).fill_null(NO_PICK), np.intp)[:, None]

    def known(self, table: pa.Table) -> Indexes:
        """[rows, distributions]: the index of each row's reference. It is past the last for one that is no choice."""
        if not self._reference:
            return np.full((len(table), 1), UNKNOWN)
        column, rows = table[self._reference], np.arange(len(table))
        if pa.types.is_string(column.type) or pa.types.is_integer(column.type):  # each value is read once
            distinct = column.unique()
            column, rows = distinct, np.asarray(pc.index_in(column, distinct))
        known = self._indexes(self.values(pa.table({self._reference: column}), self._reference))[rows]
        known[self.is_skipped(table)] = UNKNOWN
        return known

    def prior(self, shares: list[float] | None) -> Numbers:
        """[distributions, options]"""
        given = np.array([shares or [1.0] * len(self.labels)])
        if shares and abs(given.sum() - 1) > 0.02:
            raise JobError(f"label.prior: the shares add up to {given.sum():.3g}; make them add up to 1")
        return np.asarray(given / given.sum())

    def describe(self, parameters: Parameters) -> dict[str, Any]:
        bias = dict(zip(self.labels, parameters.bias[0], strict=True))
        return {"temperature": parameters.temperature[0], "bias": bias}

    def before_calibration(self, finished: FinishedOutput) -> dict[str, Any]:
        """The counts and the scores of the model's own labels."""
        before = copy(self)
        before._version, before.group_column = UNCALIBRATED, None
        before.prediction_column = self.prefix + UNCALIBRATED + self.answer_name
        counts, sums = np.zeros(len(self.labels), np.int64), before.score_sums()
        for part in finished.read(before.columns()):
            counts += self._label_counts(self.picks(part[before.prediction_column]))
            sums.add(part)
        return {"counts": dict(zip(self.labels, counts.tolist(), strict=True)), "metrics": sums.figures()["metrics"]}

    def check_references(self, data: Input) -> None:
        """Raises `JobError` if they are letters or count from 1. Stops reading at one that shows otherwise."""
        if not self._reference or self.labels[0].isdecimal():
            return
        last = None
        for (value,) in read_columns(data, self._reference):
            text = as_text(value).strip()
            if isinstance(value, ClassLabel) or text == "0" or self._named(text):
                return
            if text == str(len(self.labels)) or (text.isalpha() and Numbering().choice(text, self.labels)):
                last = text
        if last:
            raise JobError(
                f"'{self._reference}' has the reference {last!r}, and none that is 0 or one of {self._labels_name}. "
                "Give each label's text or its index from 0, which input.query can compute"
            )

    def known_answer(self, row: dict[str, Any]) -> str:
        if (label := self._known(row.get(self._reference or ""))) in (None, OTHER):
            raise BadRowError(
                f"its '{self._reference}' is not one of label.choices; mend it, or set prompt.few_shot.answer"
            )
        return str(label)

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        if not self._reference:
            return []
        known = self.known(inputs)
        is_right = (known == self.picks(answers[self.answer_name])).all(1)
        return [pa.array(is_right.astype(np.float64), mask=known[:, 0] == UNKNOWN)]

    def measure(self, part: pa.Table) -> dict[str, Measure]:
        if not self._reference:
            return {}
        known, picked, confidence = self._judged(part)
        is_right = (known == picked).all(1).astype(np.float64)
        measures = {
            "accuracy": Measure.mean_of(is_right),
            **self._f1_measures(self._as_flags(known), self._as_flags(picked)),
            "calibration_error": calibration_error(confidence, is_right, picked[:, 0] != NO_PICK),
        }
        for measure in measures.values():
            measure.counts[known[:, 0] == UNKNOWN] = np.nan
        return measures

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        counts = np.zeros((2, len(self.labels)), np.int64)  # of earlier rows, and of new ones
        num_answered = np.zeros(2, np.int64)  # likewise
        total_mass, num_masses = 0.0, 0
        sums, agreement = self.score_sums(), _Agreement(np.zeros((3, len(self.labels)), np.int64))
        parts = finished.read([*self.columns(), *([f"{self.prefix}label_mass"] if self.is_tree else [])])
        for part, is_new in zip(parts, finished.new_rows, strict=True):
            picks = self.picks(part[self.prediction_column])
            counts += self._label_counts(picks[~is_new]), self._label_counts(picks[is_new])
            num_answered += np.bincount(is_new[picks[:, 0] != NO_PICK], minlength=2)
            sums.add(part)
            if self.is_tree:
                masses = self.numbers(part, "label_mass")
                total_mass += float(np.nansum(masses))
                num_masses += int(np.isfinite(masses).sum())
            if self._reference:
                self._add_to(agreement, part)
        old, new = (Counter(dict(zip(self.labels, each, strict=True))) for each in counts.tolist())
        labels = distribution(self.labels, new, old) | self._denominators(*num_answered.tolist())
        labels["mean_mass"] = mass = total_mass / num_masses if num_masses else None
        if mass is not None and mass < LOW_MASS:
            log.warning("the labels hold %.2g of the probability: the model wants to say something else", mass)
        if self._reference:
            labels |= self._figures_of(agreement, sums)
        return self._scores_in(sums) | {"labels": labels}

    def _denominators(self, num_old: int, num_new: int) -> dict[str, Any]:
        """Figures for turning counts into shares. The counts of labels add up to the rows, so they need none."""
        return {}

    def _add_to(self, agreement: _Agreement, part: pa.Table) -> None:
        known, picked, confidence = self._judged(part)
        is_known = known[:, 0] != UNKNOWN
        agreement.by_confidence.add(confidence, known, picked, is_known & (picked[:, 0] != NO_PICK))
        known, picked = known[is_known], picked[is_known]
        is_picked, applies = self._as_flags(picked), self._as_flags(known)
        agreement.by_label += [flags.sum(0) for flags in (is_picked & applies, is_picked, applies)]
        agreement.num_strays += int(self._is_stray(known).sum())
        agreement.confusion.update(self._confusion(known, picked))

    def _figures_of(self, agreement: _Agreement, sums: ScoreSums) -> dict[str, Any]:
        if strays := agreement.num_strays:
            log.warning(
                "%d rows' '%s' is not one of %s; they count as wrong", strays, self._reference, self._labels_name
            )
        by_label = {
            label: {
                "precision": hits / picks if picks else None,
                "recall": hits / references if references else None,
                "references": references,
            }
            for label, (hits, picks, references) in zip(self.labels, agreement.by_label.T.tolist(), strict=True)
        }
        return {
            "by_label": by_label,
            "confusion": self._nested(agreement.confusion),
            "calibration": describe_bins(sums.totals("calibration_error")),
            "precision_curve": agreement.by_confidence.precision_curve(),
            "confident_mistakes": agreement.by_confidence.mistakes(self._shown),
        }

    def _judged(self, part: pa.Table) -> tuple[Indexes, Indexes, Numbers]:
        """Each row's reference, its answer, and its confidence."""
        picked = self.picks(part[self.prefix + self._version + self.answer_name])
        return self.known(part), picked, np.nan_to_num(self.numbers(part, f"{self._version}confidence"))

    def _indexes(self, references: list[Any]) -> Indexes:
        labels = map(self._known, references)
        size = len(self.labels)
        found = [UNKNOWN if label is None else self._numbers.get(label, size) for label in labels]
        return np.array(found, np.intp)[:, None]

    def _as_flags(self, indexes: Indexes) -> npt.NDArray[np.bool_]:
        """[rows, labels]"""
        return np.asarray(indexes == np.arange(len(self.labels)))

    def _label_counts(self, indexes: Indexes) -> Indexes:
        return np.bincount(indexes[indexes >= 0], minlength=len(self.labels) + 1)[:-1]

    def _is_stray(self, known: Indexes) -> npt.NDArray[np.bool_]:
        return np.asarray(known[:, 0] == len(self.labels))

    def _f1_measures(self, known: npt.NDArray[np.bool_], picked: npt.NDArray[np.bool_]) -> dict[str, Measure]:
        """For each label: twice the hits, and its references and picks together."""
        return {"macro_f1": Measure(np.hstack([2.0 * (known & picked), np.add(known, picked, dtype=float)]), _macro_f1)}

    def _confusion(self, known: Indexes, picked: Indexes) -> Counter[tuple[int, ...]]:
        return Counter(zip(known[:, 0].tolist(), picked[:, 0].tolist(), strict=True))

    def _shown(self, indexes: list[int]) -> Any:
        return FAILED if indexes[0] == NO_PICK else self.labels[indexes[0]] if indexes[0] < len(self.labels) else OTHER

    def _nested(self, confusion: Counter[tuple[int, ...]]) -> dict[str, dict[str, int]]:
        nested: dict[str, dict[str, int]] = {}
        for known, picked in sorted(confusion, key=lambda pair: (pair[0], pair[1] == NO_PICK, pair[1])):
            nested.setdefault(self._shown([known]), {})[self._shown([picked])] = confusion[known, picked]
        return nested

    def _by_label(self, probabilities: Numbers, has_answer: npt.NDArray[np.bool_]) -> pa.Array:
        columns = list(np.ascontiguousarray(probabilities.T, np.float32))
        return pa.StructArray.from_arrays(columns, self.labels, mask=pa.array(~has_answer))

    @staticmethod
    def _are_indexes(names: list[str]) -> bool:
        return names == list(map(str, range(len(names))))

    def _check_names(self, names: list[str]) -> None:
        """A name may be no choice, or a choice no name. With both, they are probably one label spelt in two ways."""
        unpaired = [name for name in names if folded(name) not in self._by_folded]
        if unpaired and not self._by_folded.keys() <= set(map(folded, names)):
            column, example = self._reference, ", ".join(f"'CHOICE FOR {name}'" for name in names[:10])
            example += ", ..." if len(names) > 10 else ""
            raise JobError(
                f"the label {unpaired[0]!r} of '{column}' is not one of {self._labels_name}. "
                + ("Pair" if self._is_classifier else "Use the column's names as the choices, or pair")
                + " them in input.query: "
                f'SELECT * REPLACE ([{example}]["{column}" + 1] AS "{column}") FROM input'
            )

    def _named(self, text: str) -> str | None:
        return text if text in self._numbers else self._by_folded.get(folded(text)) if self._is_classifier else None

    def _known(self, value: Any) -> str | None:
        """None for a row without a known label."""
        if isinstance(value, ClassLabel) and not self._are_indexes(value.names):
            return value.name if value.name in self._numbers else self._by_folded.get(folded(value.name), OTHER)
        if value is None or not (text := as_text(value).strip()):
            return None
        if label := self._named(text):
            return label
        # An index, as in the Hub's data sets; but among choices such as 1 to 5, a 0 is none.
        is_index = text.isdecimal() and len(text) < 10 and not self.labels[0].isdecimal()
        return self.labels[int(text)] if is_index and int(text) < len(self.labels) else OTHER


def probability_matrix(column: Column) -> Numbers:
    """[rows, labels], with NaN in an error row."""
    return np.stack([np.asarray(each, np.float32) for each in column.flatten()], 1).astype(np.float64)


def distribution(labels: list[str], new_rows: Counter[str], old_rows: Counter[str]) -> dict[str, Any]:
    """After a top-up, also how far the new rows' labels are from the earlier ones'."""
    new, old = (np.array([counts[label] for label in labels]) for counts in (new_rows, old_rows))
    figures: dict[str, Any] = {"counts": dict(zip(labels, (new + old).tolist(), strict=True))}
    if new.any() and old.any():
        figures["new_counts"] = dict(zip(labels, new.tolist(), strict=True))
        figures["shift"] = float(abs(new / new.sum() - old / old.sum()).sum() / 2)
    return figures


def _macro_f1(sums: Numbers) -> float:
    """Over the labels that are known or picked at least once."""
    hits, appearances = sums.reshape(2, -1)
    return float((hits[appearances > 0] / appearances[appearances > 0]).mean()) if appearances.any() else np.nan

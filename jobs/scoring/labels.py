"""The distribution of labels and, where the right ones are known, how good they are."""

import logging
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from jobs.scoring.choices import Numbering, as_text, read_columns
from jobs.scoring.scorer import Scorer
from jobs.scoring.statistics import Measure, Numbers
from pipeline.errors import BadRowError, JobError
from pipeline.output.reader import FinishedOutput
from pipeline.sources.combined import Input
from pipeline.sources.features import ClassLabel, label_names
from pipeline.sources.source import folded
from pipeline.spec.job import Job

log = logging.getLogger("shardgen")

BINS = 10
FAILED, OTHER = "(error)", "(not a choice)"
LOW_MASS = 0.05


class LabelScorer(Scorer):
    def __init__(self, job: Job, schema: pa.Schema, labels: list[str] | None = None) -> None:
        """`labels` are a classifier's own. Its user does not choose their case, so a reference's does not count."""
        super().__init__(job, schema)
        chosen = labels or job.label.choices
        assert isinstance(chosen, list)
        self._labels, self._is_classifier = chosen, bool(labels)
        self._labels_name = "the checkpoint's labels" if labels else "label.choices"
        self._numbers = {label: number for number, label in enumerate(self._labels)}
        self._reference = self.input_column("label.reference_column", job.label.reference_column)
        self._by_folded = {folded(label): label for label in self._labels}
        names = label_names(schema, self._reference or "")
        if names and not self._are_indexes(names):
            self._check_names(names)
        self.derived_schema = pa.schema({"accuracy": pa.float64()} if self._reference else {})
        self.derivation = repr(self._reference)
        self.prediction_column = f"{self.prefix}predicted_label"
        self.reads = [self.prediction_column, f"{self.prefix}confidence", *filter(None, [self._reference])]

    def check_references(self, data: Input) -> None:
        """Raises `JobError` if they are letters or count from 1. Stops reading at one that shows otherwise."""
        if not self._reference or self._labels[0].isdecimal():
            return
        last = None
        for (value,) in read_columns(data, self._reference):
            text = as_text(value).strip()
            if isinstance(value, ClassLabel) or text == "0" or self._named(text):
                return
            if text == str(len(self._labels)) or (text.isalpha() and Numbering().choice(text, self._labels)):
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
        pairs = zip(self._references(inputs), answers["predicted_label"].to_pylist(), strict=True)
        return [pa.array([None if known is None else float(known == picked) for known, picked in pairs], pa.float64())]

    def measure(self, part: pa.Table) -> dict[str, Measure]:
        if not self._reference:
            return {}
        references, rows, size = self._references(part), np.arange(len(part)), len(self._labels)
        known = np.array([self._numbers.get(reference or OTHER, size) for reference in references], np.intp)
        picked = np.array(
            [self._numbers.get(label, size) for label in part[self.prediction_column].to_pylist()], np.intp
        )
        is_right = ((known == picked) & (known < size)).astype(np.float64)
        by_label = np.zeros((len(part), 2, size + 1))  # twice the hits; known and picked together
        by_label[rows, 0, known] = 2 * is_right
        by_label[rows, 1, known] += 1
        by_label[rows, 1, picked] += 1
        confidence = np.nan_to_num(self.numbers(part, "confidence"))
        by_bin = np.zeros((len(part), 3, BINS))  # rows, confidence, right
        by_bin[rows, :, np.minimum(confidence * BINS, BINS - 1).astype(int)] = np.stack(
            [picked < size, confidence, is_right], 1
        )
        measures = {
            "accuracy": Measure.mean_of(is_right),
            "macro_f1": Measure(by_label[:, :, :size].reshape(len(part), 2 * size), _macro_f1),
            "calibration_error": Measure(by_bin.reshape(len(part), 3 * BINS), _calibration_error),
        }
        for measure in measures.values():
            measure.counts[[reference is None for reference in references]] = np.nan
        return measures

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        counts: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
        confusion: Counter[tuple[str, str]] = Counter()
        bins, masses = np.zeros(3 * BINS), np.zeros(2)
        parts = finished.read([*self.columns(), *([] if self._is_classifier else [f"{self.prefix}label_mass"])])
        for part, is_new in zip(parts, finished.new_rows, strict=True):
            picks = part[self.prediction_column].to_pylist()
            mass = np.zeros(0) if self._is_classifier else self.numbers(part, "label_mass")
            for (new, label), count in Counter(zip(is_new.tolist(), picks, strict=True)).items():
                counts[new][label] += count if label else 0
            masses += np.nansum(mass), np.isfinite(mass).sum()
            if self._reference:
                confusion.update(
                    (known, pick or FAILED) for known, pick in zip(self._references(part), picks, strict=True) if known
                )
                bins += np.nansum(self.measure(part)["calibration_error"].counts, 0)
        labels = distribution(self._labels, counts[True], counts[False])
        labels["mean_mass"] = masses[0] / masses[1] if masses[1] else None
        if self._reference:
            labels |= {"confusion": self._nested(confusion), "calibration": _reliability(bins)}
        if masses[1] and labels["mean_mass"] < LOW_MASS:
            log.warning(
                "the labels hold %.2g of the probability: the model wants to say something else", labels["mean_mass"]
            )
        if strays := sum(count for (known, _), count in confusion.items() if known == OTHER):
            log.warning(
                "%d rows' '%s' is not one of %s; they count as wrong", strays, self._reference, self._labels_name
            )
        return super().conclude(finished) | {"labels": labels}

    def _nested(self, confusion: Counter[tuple[str, str]]) -> dict[str, dict[str, int]]:
        nested: dict[str, dict[str, int]] = {}
        for pair in sorted(confusion, key=lambda pair: [self._numbers.get(label, len(self._labels)) for label in pair]):
            nested.setdefault(pair[0], {})[pair[1]] = confusion[pair]
        return nested

    def _references(self, table: pa.Table) -> list[str | None]:
        return [self._known(value) for value in self.values(table, str(self._reference))]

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
        is_index = text.isdecimal() and len(text) < 10 and not self._labels[0].isdecimal()
        return self._labels[int(text)] if is_index and int(text) < len(self._labels) else OTHER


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


def _calibration_error(sums: Numbers) -> float:
    rows, confidence, right = sums.reshape(3, -1)
    return float(abs(confidence - right).sum() / rows.sum()) if rows.any() else np.nan


def _reliability(sums: Numbers) -> list[dict[str, float]]:
    return [
        {"from": number / BINS, "rows": int(rows), "confidence": confidence / rows, "accuracy": right / rows}
        for number, (rows, confidence, right) in enumerate(sums.reshape(3, -1).T.tolist())
        if rows
    ]

"""Labels of which any number may apply to a row."""

import ast
import re
from collections import Counter
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.choices import as_text, read_columns
from jobs.scoring.labels import (
    MIN_PROBABILITY,
    NO_PICK,
    OTHER,
    PROBABILITIES,
    UNKNOWN,
    Column,
    LabelScorer,
    probability_matrix,
)
from jobs.scoring.statistics import Indexes, Measure, Numbers
from pipeline.errors import BadRowError, JobError
from pipeline.output.fits import Parameters
from pipeline.sources.combined import Input

STRAY = 2  # in a first column that stands for the tags which are no choice
MIN_DOUBT = 2.0**-25  # below this, a float32 probability rounds to 1
ROWS_CHECKED = 10_000
SEPARATORS = re.compile(r"[,;|\n]")


class TagScorer(LabelScorer):
    """Each tag has a distribution over no (0) and yes (1). A row is right if all its tags are."""

    answer_name, answer_type = "predicted_labels", pa.list_(pa.string())

    def distributions(self, answers: pa.Table) -> Numbers:
        yes = probability_matrix(answers[PROBABILITIES])
        return np.stack([np.fmax(1 - yes, MIN_DOUBT), np.fmax(yes, MIN_PROBABILITY)], 2)

    def decide(self, distributions: Numbers, has_answer: npt.NDArray[np.bool_]) -> dict[str, pa.Array]:
        applies = (distributions[:, :, 1] > distributions[:, :, 0]) & has_answer[:, None]
        offsets = np.concatenate([[0], applies.sum(1).cumsum()]).astype(np.int32)
        tags = pa.array(self.labels).take(applies.nonzero()[1])
        return {
            self.answer_name: pa.ListArray.from_arrays(offsets, tags, mask=pa.array(~has_answer)),
            "confidence": pa.array(distributions.max(2).prod(1).astype(np.float32), mask=~has_answer),
            PROBABILITIES: self._by_label(distributions[:, :, 1], has_answer),
        }

    def answers_from(self, probabilities: Numbers) -> dict[str, pa.Array]:
        return self.decide(np.stack([1 - probabilities, probabilities], 2), np.ones(len(probabilities), bool))

    def picks(self, answers: Column) -> Indexes:
        picks = np.zeros((len(answers), len(self.labels)), np.intp)
        tags = pc.index_in(pc.list_flatten(answers), pa.array(self.labels))
        picks[np.asarray(pc.list_parent_indices(answers)), np.asarray(tags)] = 1
        picks[np.asarray(answers.is_null())] = NO_PICK
        return picks

    def prior(self, shares: list[float] | None) -> Numbers:
        if shares is None:
            raise JobError("calibrate: prior needs label.prior for tags: the share of rows that each tag applies to")
        return np.array([[1 - share, share] for share in shares])

    def describe(self, parameters: Parameters) -> dict[str, Any]:
        return {
            "temperature": dict(zip(self.labels, parameters.temperature, strict=True)),
            "bias": {label: yes - no for label, (no, yes) in zip(self.labels, parameters.bias, strict=True)},
        }

    def check_references(self, data: Input) -> None:
        """Raises `JobError` for lists of flags, such as [0, 1, 0], which would be read as indexes."""
        for (value,) in islice(read_columns(data, self._reference), ROWS_CHECKED) if self._reference else ():
            texts = list(map(as_text, self._tags_in(value) or ()))
            if len(set(texts)) < len(texts) and set(texts) <= {"0", "1", "true", "false"}:
                raise JobError(
                    f"'{self._reference}' has the reference {value!r}. Give the tags that apply, by text or by "
                    "index, and not a flag for each; input.query can compute them"
                )

    def known_answer(self, row: dict[str, Any]) -> str:
        (known,) = self._indexes([row.get(self._reference or "")]).tolist()
        if known[0] == UNKNOWN or STRAY in known:
            raise BadRowError(
                f"its '{self._reference}' is not a list of label.choices; mend it, or set prompt.few_shot.answer"
            )
        return "\n".join(verdict(label, bool(applies)) for label, applies in zip(self.labels, known, strict=True))

    def _denominators(self, num_old: int, num_new: int) -> dict[str, Any]:
        return {"multi": True, "rows": num_old + num_new, "new_rows": num_new}

    def _indexes(self, references: list[Any]) -> Indexes:
        known = np.zeros((len(references), len(self.labels)), np.intp)
        for row, tags in enumerate(map(self._tags_in, references)):
            if tags is None:
                known[row] = UNKNOWN
                continue
            labels = [label for label in map(self._known, tags) if label is not None]
            known[row, [self._numbers[label] for label in labels if label in self._numbers]] = 1
            known[row, 0] += STRAY * (OTHER in labels)
        return known

    def _tags_in(self, value: Any) -> list[Any] | None:
        """From a list, or from text as spreadsheets have it: `a, b`, `["a", "b"]`, or pandas' `['a', 'b']`."""
        if value is None or isinstance(value, list):
            return value
        if not isinstance(value, str) or self._named(value := value.strip()):
            return [value]
        if not value.startswith("["):
            return SEPARATORS.split(value) if value else None
        try:
            return list(ast.literal_eval(re.sub(r"(?<=')\s+(?=')", ", ", value)))  # NumPy prints no commas
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return SEPARATORS.split(value.strip("[]"))

    def _as_flags(self, indexes: Indexes) -> npt.NDArray[np.bool_]:
        return np.asarray((indexes > 0) & (indexes % STRAY == 1))

    def _label_counts(self, indexes: Indexes) -> Indexes:
        return np.asarray(self._as_flags(indexes).sum(0))

    def _is_stray(self, known: Indexes) -> npt.NDArray[np.bool_]:
        return np.asarray(known[:, 0] >= STRAY)

    def _f1_measures(self, known: npt.NDArray[np.bool_], picked: npt.NDArray[np.bool_]) -> dict[str, Measure]:
        totals = np.stack([2.0 * (known & picked).sum(1), known.sum(1) + picked.sum(1)], 1)
        return {"micro_f1": Measure(totals), **super()._f1_measures(known, picked)}

    def _confusion(self, known: Indexes, picked: Indexes) -> Counter[tuple[int, ...]]:
        return Counter()

    def _shown(self, indexes: list[int]) -> Any:
        tags = [label for label, index in zip(self.labels, indexes, strict=True) if index % STRAY]
        return [*tags, OTHER] if indexes[0] >= STRAY else tags


def verdict(tag: str, applies: bool) -> str:
    """What the model is taken to answer about one tag."""
    return f"{tag}: {'yes' if applies else 'no'}"

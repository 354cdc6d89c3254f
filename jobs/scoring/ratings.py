"""Labels that are all numbers, whose probabilities also give an expected score."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.choices import as_text
from jobs.scoring.labels import PROBABILITIES, UNKNOWN, Column, LabelScorer, probability_matrix
from jobs.scoring.scorer import ScoreSums
from jobs.scoring.statistics import Interval, Measure, Numbers, Z
from jobs.scoring.tags import TagScorer
from pipeline.spec.job import Job


def label_scorer(job: Job, schema: pa.Schema) -> LabelScorer:
    assert isinstance(job.label.choices, list)
    if job.label.multi:
        return TagScorer(job, schema)
    is_rating = job.label.method == "exact" and not any(math.isnan(number_in(text)) for text in job.label.choices)
    return RatingScorer(job, schema) if is_rating else LabelScorer(job, schema)


def number_in(text: str) -> float:
    """NaN unless it is a finite number."""
    try:
        return number if math.isfinite(number := float(text)) else math.nan
    except ValueError:
        return math.nan


class RatingScorer(LabelScorer):
    def __init__(self, job: Job, schema: pa.Schema) -> None:
        super().__init__(job, schema)
        self._ratings = np.array(list(map(number_in, self.labels)))
        self.derived_schema = self.derived_schema.insert(0, pa.field("score", pa.float32()))
        self.scored_names.append(PROBABILITIES)

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        scores = pa.array(self._expected(answers[PROBABILITIES]).astype(np.float32), from_pandas=True)
        return [scores, *super().derive(inputs, answers)]

    def measure(self, part: pa.Table) -> dict[str, Measure]:
        if not self._reference:
            return {}
        scores, references = self.pairs(part)
        return super().measure(part) | {"mean_absolute_error": Measure.mean_of(abs(scores - references))}

    def score_sums(self) -> ScoreSums:
        return _WithRanks(self) if self._reference else super().score_sums()

    def _expected(self, probabilities: Column) -> Numbers:
        return np.asarray(probability_matrix(probabilities) @ self._ratings)

    def pairs(self, part: pa.Table) -> Numbers:
        """[2, rows]: scores and references. A reference may lie between two choices."""
        references = np.array([number_in(as_text(value)) for value in self.values(part, str(self._reference))])
        references[self.known(part)[:, 0] == UNKNOWN] = np.nan
        return np.stack([self._expected(part[self.prefix + self._version + PROBABILITIES]), references])


class _WithRanks(ScoreSums):
    """Ranks are not sums over rows, so the pairs are held in memory."""

    def __init__(self, scorer: RatingScorer) -> None:
        super().__init__(scorer)
        self._ratings = scorer
        self._pairs: dict[str | None, list[Numbers]] = defaultdict(list)  # by group, or under None without groups

    def add(self, part: pa.Table) -> None:
        super().add(part)
        pairs = self._ratings.pairs(part)
        if not self._ratings.group_column:
            self._pairs[None].append(pairs)
            return
        names = self._ratings.group_names(part)
        for name in np.unique(names).tolist():
            self._pairs[name].append(pairs[:, names == name])

    def figures(self) -> dict[str, Any]:
        figures = super().figures()
        by_group = {name: np.hstack(pairs) for name, pairs in self._pairs.items()}
        if figures["metrics"]:
            all_pairs = np.hstack([np.zeros((2, 0)), *by_group.values()])
            figures["metrics"]["rank_correlation"] = rank_correlation(all_pairs)
        for name, group in figures["groups"].items():
            group["metrics"]["rank_correlation"] = rank_correlation(by_group[name])
        return figures


def rank_correlation(pairs: Numbers) -> Interval:
    """Spearman's, with Bonett and Wright's interval."""
    ranks = np.array([pc.rank_quantile(pa.array(each)) for each in pairs[:, ~np.isnan(pairs).any(0)]])  # ties share one
    if (count := ranks.shape[1]) < 2 or not np.ptp(ranks, axis=1).all():
        return {"value": None, "low": None, "high": None}
    value = float(np.corrcoef(ranks)[0, 1])
    if count < 4 or abs(value) > 1 - 1e-12:
        return {"value": value, "low": None, "high": None}
    centre, reach = math.atanh(value), Z * math.sqrt((1 + value**2 / 2) / (count - 3))
    return {"value": value, "low": math.tanh(centre - reach), "high": math.tanh(centre + reach)}

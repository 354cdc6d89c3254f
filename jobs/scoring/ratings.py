"""Labels that are all numbers, whose probabilities also give an expected score."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.choices import as_text
from jobs.scoring.labels import PROBABILITIES, UNKNOWN, Column, LabelScorer, probability_matrix
from jobs.scoring.statistics import Interval, Measure, Numbers, Z
from jobs.scoring.tags import TagScorer
from pipeline.output.reader import FinishedOutput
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
        scores, references = self._pairs(part)
        return super().measure(part) | {"mean_absolute_error": Measure.mean_of(abs(scores - references))}

    def scores(self, finished: FinishedOutput) -> dict[str, Any]:
        """Ranks are not sums over rows, so the pairs are held in memory."""
        figures = super().scores(finished)
        if not figures["metrics"]:
            return figures
        pairs, groups = [], []
        numbers = {name: number for number, name in enumerate(figures["groups"])}
        for part in finished.read(self.columns()):
            pairs.append(self._pairs(part))
            groups += [np.array([numbers[name] for name in self.group_names(part).tolist()])] if numbers else []
        all_pairs, group_of = np.hstack(pairs), np.concatenate([[], *groups])
        figures["metrics"]["rank_correlation"] = rank_correlation(all_pairs)
        for name, number in numbers.items():
            figures["groups"][name]["metrics"]["rank_correlation"] = rank_correlation(all_pairs[:, group_of == number])
        return figures

    def _expected(self, probabilities: Column) -> Numbers:
        return np.asarray(probability_matrix(probabilities) @ self._ratings)

    def _pairs(self, part: pa.Table) -> Numbers:
        """[2, rows]: scores and references. A reference may lie between two choices."""
        references = np.array([number_in(as_text(value)) for value in self.values(part, str(self._reference))])
        references[self.known(part)[:, 0] == UNKNOWN] = np.nan
        return np.stack([self._expected(part[self.prefix + self._version + PROBABILITIES]), references])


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

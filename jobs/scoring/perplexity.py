"""Perplexity by token: of each row, and of all the rows' tokens together."""

import math

import numpy as np
import pyarrow as pa

from jobs.scoring.scorer import Scorer
from jobs.scoring.statistics import Measure, ratio
from pipeline.spec.job import Job

COUNTS = ("log_likelihood", "num_scored_tokens")


class PerplexityScorer(Scorer):
    derived_schema = pa.schema({"perplexity": pa.float64()})
    derivation = ""

    def __init__(self, job: Job, schema: pa.Schema) -> None:
        super().__init__(job, schema)
        self.prediction_column = f"{self.prefix}perplexity"
        self.reads = [self.prefix + name for name in (*COUNTS, "perplexity")]

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        likelihoods, counts = (answers[name].to_numpy() for name in COUNTS)
        return [pa.array(np.exp(-likelihoods / counts), pa.float64(), from_pandas=True)]

    def measure(self, part: pa.Table) -> dict[str, Measure]:
        counts = np.stack([self.numbers(part, name) for name in COUNTS], 1)
        return {"perplexity": Measure(counts, lambda sums: math.exp(-ratio(sums)))}

"""`shardgen compare`: two outputs, row by row."""

import json
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jobs.scoring.answers import AnswerScorer
from jobs.scoring.labels import LabelScorer
from jobs.scoring.perplexity import PerplexityScorer
from jobs.scoring.scorer import Scorer
from jobs.scoring.statistics import Measure, describe, paired_difference
from pipeline.errors import JobError
from pipeline.output.job_record import JobRecord
from pipeline.output.manifest import Manifest
from pipeline.output.reader import read_parts
from pipeline.output.summary import Summary
from pipeline.resume.keys import digest, id_digest
from pipeline.sources.source import schema_from_text, take_rows
from pipeline.spec.job import Job
from pipeline.storage.store import Store

MAX_CHARACTERS_SHOWN = 60
MAX_LISTED = 20

Output = Summary | str | os.PathLike[str]


class Comparison(dict[str, Any]):
    """Holds what `shardgen compare --json` prints, and prints as `shardgen compare` does."""

    def __str__(self) -> str:
        return describe_comparison(self, MAX_LISTED)


class _Run:
    def __init__(self, output: Output) -> None:
        self.store = output._store if isinstance(output, Summary) else Store(os.fspath(output))
        record, manifest = JobRecord.read(self.store), Manifest.read(self.store)
        if record is None or not manifest.is_complete or not manifest.columns:
            raise JobError(f"{self.store} is not the output of a finished run; check the path, or run its job again")
        self.job, self.inputs = Job(**record.job), schema_from_text(manifest.columns)
        self.scorer = _scorer_for(self.job, self.inputs)

    def read(self, key_columns: list[str], by_id: bool) -> "_Rows":
        prefix, scorer = self.job.output.prefix, self.scorer
        answer = scorer.prediction_column if scorer else f"{prefix}generated_text"
        columns = dict.fromkeys([*key_columns, f"{prefix}sample_index", answer, *(scorer.columns() if scorer else ())])
        rows, copies = _Rows({}, [], {}), Counter[bytes]()
        measured: list[dict[str, Measure]] = []
        for part in filter(len, read_parts(self.store, list(columns))):
            starts = np.flatnonzero(part[f"{prefix}sample_index"].to_numpy() == 0)
            for values in take_rows(part.select(key_columns), starts).to_pylist():
                key = id_digest(values[key_columns[0]]) if by_id else digest(values, key_columns)
                copies[key] += 1
                rows.numbers[key, copies[key]] = len(rows.numbers)
                rows.names.append(values[key_columns[0]] if by_id else len(rows.numbers))
            answers = part[answer].to_pylist()
            rows.answers += (answers[start:end] for start, end in zip(starts, [*starts[1:], len(part)], strict=True))
            if scorer:
                measured.append(scorer.measure(part))
        for name, first in (measured[0] if measured else {}).items():
            rows.measures[name] = Measure(
                np.concatenate([measures[name].counts for measures in measured]), first.combine
            )
        return rows


@dataclass
class _Rows:
    numbers: dict[tuple[bytes, int], int]
    names: list[Any]
    measures: dict[str, Measure]

    def __post_init__(self) -> None:
        self.answers: list[list[Any]] = []


def compare(first: Output, second: Output) -> Comparison:
    """Two finished runs, each given by its summary or its output folder, on the rows that they share."""
    runs = _Run(first), _Run(second)
    shared = [name for name in runs[0].inputs.names if name in runs[1].inputs.names]
    id_column = next((run.job.input.id_column for run in runs if run.job.input.id_column in shared), None)
    a, b = (run.read([id_column] if id_column else shared, bool(id_column)) for run in runs)
    if not shared or not (pairs := [(number, b.numbers[key]) for key, number in a.numbers.items() if key in b.numbers]):
        raise JobError(
            f"{runs[0].store} and {runs[1].store} have no row in common; "
            "run both on one input, or give them an input.id_column"
        )
    in_a, in_b = np.array(pairs).T
    metrics, changes = {}, None
    for name in (name for name in a.measures if name in b.measures):
        before, after, combine = a.measures[name].counts[in_a], b.measures[name].counts[in_b], a.measures[name].combine
        is_scored = a.measures[name].is_scored[in_a] & b.measures[name].is_scored[in_b]
        metrics[name] = {
            "a": combine(before[is_scored].sum(0)) if is_scored.any() else None,
            "b": combine(after[is_scored].sum(0)) if is_scored.any() else None,
            "rows": int(is_scored.sum()),
            "difference": paired_difference(before[is_scored], after[is_scored], combine),
        }
        if changes is None:  # rows flip by the first metric
            scores = [list(map(combine, pair)) for pair in zip(before, after, strict=True)]
            changes = {index: pair for index, pair in enumerate(scores) if abs(pair[0] - pair[1]) > 1e-9}
    differing = [index for index, (i, j) in enumerate(pairs) if a.answers[i] != b.answers[j]]
    found = {
        "a": str(runs[0].store),
        "b": str(runs[1].store),
        "paired_by": id_column or "row",
        "rows": len(pairs),
        "rows_only_in_a": len(a.numbers) - len(pairs),
        "rows_only_in_b": len(b.numbers) - len(pairs),
        "rows_with_other_answers": len(differing),
        "metrics": metrics,
        "flipped": [
            {
                "row": a.names[in_a[index]],
                "a": a.answers[in_a[index]],
                "b": b.answers[in_b[index]],
                "scores": (changes or {}).get(index),
            }
            for index in (differing if changes is None else changes)
        ],
    }
    return Comparison(found)


def describe_comparison(found: dict[str, Any], max_listed: int) -> str:
    lines = [
        f"A: {found['a']}\nB: {found['b']}",
        f"{found['rows']:,} rows in both ({found['rows_only_in_a']:,} only in A, "
        f"{found['rows_only_in_b']:,} only in B); {found['rows_with_other_answers']:,} have another answer",
    ]
    for name, metric in found["metrics"].items():
        if metric["rows"]:
            lines.append(
                f"{name}: A {metric['a']:.4f}, B {metric['b']:.4f}; B - A = {describe(metric['difference'], '+')}"
            )
    flipped = found["flipped"]
    if found["metrics"]:
        rises = sum(row["scores"][1] > row["scores"][0] for row in flipped)
        lines.append(
            f"{len(flipped):,} rows flipped on {next(iter(found['metrics']))}: "
            f"{rises:,} higher in B, {len(flipped) - rises:,} lower"
        )
    for row in flipped[:max_listed]:
        scores = " ({:.3g} -> {:.3g})".format(*row["scores"]) if row["scores"] else ""
        lines.append(f"  {found['paired_by']} {_short([row['row']])}: {_short(row['a'])} -> {_short(row['b'])}{scores}")
    if len(flipped) > max_listed:
        lines.append(f"  and {len(flipped) - max_listed:,} more; --json lists all")
    return "\n".join(lines)


def _scorer_for(job: Job, inputs: pa.Schema) -> Scorer | None:
    if job.task == "generate":
        return None
    if job.task == "label":
        return LabelScorer(job, inputs)
    return PerplexityScorer(job, inputs) if job.eval.is_perplexity else AnswerScorer(job, inputs, to_derive=False)


def _short(samples: list[Any]) -> str:
    text = json.dumps(samples[0] if len(samples) == 1 else samples, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_CHARACTERS_SHOWN else f"{text[:MAX_CHARACTERS_SHOWN]}..."

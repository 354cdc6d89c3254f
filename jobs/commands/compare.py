"""`shardgen compare`: two outputs, row by row."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from jobs.scoring.answers import AnswerScorer
from jobs.scoring.fields import FieldScorer
from jobs.scoring.labels import LabelScorer
from jobs.scoring.perplexity import PerplexityScorer
from jobs.scoring.scorer import Scorer
from jobs.scoring.statistics import Measure, describe, paired_difference
from jobs.structured.constraint import field_kinds
from pipeline.errors import JobError
from pipeline.output.job_record import JobRecord
from pipeline.output.manifest import Manifest
from pipeline.output.names import SUMMARY
from pipeline.output.reader import FinishedOutput, read_parts
from pipeline.output.summary import Summary
from pipeline.resume.columns import QuestionOutput
from pipeline.resume.keys import digest
from pipeline.resume.row_reader import row_id
from pipeline.sources.source import Values, schema_from_text, take_rows
from pipeline.spec.job import Job
from pipeline.storage.store import Store

MAX_CHARACTERS_SHOWN = 60
MAX_LISTED = 20

Output = Summary | str | os.PathLike[str]


class Comparison(dict[str, Any]):
    """Holds what `shardgen compare --json` prints, and prints as `shardgen compare` does."""

    def __str__(self) -> str:
        return describe_comparison(self, MAX_LISTED)


class _Pair(NamedTuple):
    name: Any  # the row's id, or its number in A
    in_a: int
    in_b: int


@dataclass
class _Answers:
    """Of a job, or of one of its questions, by input row."""

    samples: list[list[Any]]
    measures: dict[str, Measure]


class _Run:
    def __init__(self, output: Output) -> None:
        self.store = output._store if isinstance(output, Summary) else Store(os.fspath(output))
        record, manifest = JobRecord.read(self.store), Manifest.read(self.store)
        if record is None or not manifest.is_complete or not manifest.columns:
            raise JobError(f"{self.store} is not the output of a finished run; check the path, or run its job again")
        self.job, self.inputs = Job(**record.job), schema_from_text(manifest.columns)
        self._questions = record.questions
        self.omitted = {name for part in manifest.parts for name in part.omitted}
        self._parts = [part for part in manifest.parts if part.rows]

    def row_values(self, columns: list[str]) -> Iterator[Values]:
        if lacking := [name for name in columns if name in self.omitted]:
            raise JobError(
                f"rows are paired by the column '{lacking[0]}', which output.columns left out of {self.store}; "
                "add it to that list, or give both jobs one input.id_column"
            )
        sample_index = [] if self.job.questions else [f"{self.job.output.prefix}sample_index"]
        for part in read_parts(self.store, [*columns, *sample_index], self._parts):
            starts = _row_starts(part, self.job) if sample_index else np.arange(len(part))
            yield from take_rows(part.select(columns), starts).to_pylist()

    def _classifier_scorer(self) -> Scorer:
        labels = (self.store.read_json(SUMMARY) or {}).get("labels", {}).get("counts")
        if not labels:
            raise JobError(f"{self.store} holds numbers, and compare takes labels or text; join the outputs in a query")
        return LabelScorer(self.job, self.inputs, list(labels))

    def answers(self, question: str | None) -> _Answers:
        job, output = self.job, FinishedOutput(self.store, self._parts, [])
        scorer = self._classifier_scorer() if job.head else _scorer_for(job, question, self.inputs)
        if question:
            job = job.asking(question)
            output = QuestionOutput(self.store, self._parts, [], question=self._questions[question].stored_as)
        answer = scorer.prediction_column if scorer else f"{job.output.prefix}generated_text"
        columns = dict.fromkeys([f"{job.output.prefix}sample_index", answer, *(scorer.columns() if scorer else ())])
        answers = _Answers([], {})
        measured: list[dict[str, Measure]] = []
        for part in output.read(list(columns)):
            samples = part[answer].to_pylist()
            answers.samples += (samples[start:end] for start, end in pairwise([*_row_starts(part, job), len(part)]))
            if scorer:
                measured.append(scorer.measure(part))
        for name, first in (measured[0] if measured else {}).items():
            counts = np.concatenate([measures[name].counts for measures in measured])
            answers.measures[name] = Measure(counts, first.combine)
        return answers


def compare(first: Output, second: Output) -> Comparison:
    """Two finished runs, each given by its summary or its output folder, on the rows that they share."""
    a, b = _Run(first), _Run(second)
    questions = [name for name in a.job.questions if name in b.job.questions]
    if (a.job.questions or b.job.questions) and not questions:
        raise JobError(f"{a.store} and {b.store} have no question in common; questions are compared by name")
    shared = [name for name in a.inputs.names if name in b.inputs.names]
    candidates = (run.job.input.id_columns for run in (a, b))
    id_columns = next((names for names in candidates if names and set(names) <= set(shared)), [])
    rows_a, rows_b = (_rows_by_key(run, shared, id_columns) for run in (a, b))
    pairs = [_Pair(name, number, rows_b[key][1]) for key, (name, number) in rows_a.items() if key in rows_b]
    if not shared or not pairs:
        raise JobError(
            f"{a.store} and {b.store} have no row in common; run both on one input, or give them an input.id_column"
        )
    found = Comparison(
        a=str(a.store),
        b=str(b.store),
        paired_by=", ".join(id_columns) or "row",
        rows=len(pairs),
        rows_only_in_a=len(rows_a) - len(pairs),
        rows_only_in_b=len(rows_b) - len(pairs),
    )
    if questions:
        found["questions"] = {name: _differences(a.answers(name), b.answers(name), pairs) for name in questions}
        found["questions_not_in_both"] = sorted(a.job.questions.keys() ^ b.job.questions.keys())
    else:
        found |= _differences(a.answers(None), b.answers(None), pairs)
    return found


def _rows_by_key(run: _Run, shared: list[str], id_columns: list[str]) -> dict[tuple[bytes, int], tuple[Any, int]]:
    """What each row is called, and its number."""
    rows, copies = {}, Counter[bytes]()
    for number, values in enumerate(run.row_values(id_columns or shared)):
        key = row_id(values, id_columns) if id_columns else digest(values, shared)
        copies[key] += 1
        name = [values[column] for column in id_columns] or [number + 1]
        rows[key, copies[key]] = name[0] if len(name) == 1 else name, number
    return rows


def _differences(a: _Answers, b: _Answers, pairs: list[_Pair]) -> dict[str, Any]:
    in_a, in_b = [pair.in_a for pair in pairs], [pair.in_b for pair in pairs]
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
    differing = [index for index, pair in enumerate(pairs) if a.samples[pair.in_a] != b.samples[pair.in_b]]
    return {
        "rows_with_other_answers": len(differing),
        "metrics": metrics,
        "flipped": [
            {
                "row": pairs[index].name,
                "a": a.samples[in_a[index]],
                "b": b.samples[in_b[index]],
                "scores": (changes or {}).get(index),
            }
            for index in (differing if changes is None else changes)
        ],
    }


def describe_comparison(found: dict[str, Any], max_listed: int) -> str:
    lines = [
        f"A: {found['a']}\nB: {found['b']}",
        f"{found['rows']:,} rows in both ({found['rows_only_in_a']:,} only in A, "
        f"{found['rows_only_in_b']:,} only in B)",
    ]
    if "questions" not in found:
        lines[-1] += f"; {found['rows_with_other_answers']:,} have another answer"
        lines += _describe_differences(found, found["paired_by"], max_listed)
    for name, differences in found.get("questions", {}).items():
        lines.append(f"{name}: {differences['rows_with_other_answers']:,} have another answer")
        lines += (f"  {line}" for line in _describe_differences(differences, found["paired_by"], max_listed))
    if found.get("questions_not_in_both"):
        lines.append(f"not asked in both: {', '.join(found['questions_not_in_both'])}")
    return "\n".join(lines)


def _describe_differences(found: dict[str, Any], paired_by: str, max_listed: int) -> list[str]:
    lines = [
        f"{name}: A {metric['a']:.4f}, B {metric['b']:.4f}; B - A = {describe(metric['difference'], '+')}"
        for name, metric in found["metrics"].items()
        if metric["rows"]
    ]
    flipped = found["flipped"]
    if found["metrics"]:
        rises = sum(row["scores"][1] > row["scores"][0] for row in flipped)
        lines.append(
            f"{len(flipped):,} rows flipped on {next(iter(found['metrics']))}: "
            f"{rises:,} higher in B, {len(flipped) - rises:,} lower"
        )
    for row in flipped[:max_listed]:
        scores = " ({:.3g} -> {:.3g})".format(*row["scores"]) if row["scores"] else ""
        lines.append(f"  {paired_by} {_short([row['row']])}: {_short(row['a'])} -> {_short(row['b'])}{scores}")
    if len(flipped) > max_listed:
        lines.append(f"  and {len(flipped) - max_listed:,} more; --json lists all")
    return lines


def _scorer_for(job: Job, question: str | None, inputs: pa.Schema) -> Scorer | None:
    if question:
        job, reference = job.asking(question), job.questions[question].reference_column
        if job.decoding.json_schema is not None:
            return FieldScorer(job, inputs, field_kinds(job.decoding), reference)
    if job.task == "generate":
        return None
    if job.task == "label":
        return LabelScorer(job, inputs)
    return PerplexityScorer(job, inputs) if job.eval.is_perplexity else AnswerScorer(job, inputs, to_derive=False)


def _row_starts(part: pa.Table, job: Job) -> npt.NDArray[np.intp]:
    return np.flatnonzero(part[f"{job.output.prefix}sample_index"].to_numpy() == 0)


def _short(samples: list[Any]) -> str:
    text = json.dumps(samples[0] if len(samples) == 1 else samples, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_CHARACTERS_SHOWN else f"{text[:MAX_CHARACTERS_SHOWN]}..."

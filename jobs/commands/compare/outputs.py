"""Reads finished outputs for a comparison, and finds the rows that they share."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from jobs.scoring.answers import AnswerScorer
from jobs.scoring.fields import FieldScorer
from jobs.scoring.labels import LabelScorer
from jobs.scoring.perplexity import PerplexityScorer
from jobs.scoring.ratings import label_scorer
from jobs.scoring.scorer import Scorer, row_starts
from jobs.scoring.statistics import Measure
from jobs.scoring.tags import TagScorer
from jobs.structured.constraint import field_kinds
from pipeline.errors import JobError
from pipeline.output.job_record import JobRecord
from pipeline.output.manifest import Manifest
from pipeline.output.names import SUMMARY
from pipeline.output.reader import FinishedOutput, read_parts
from pipeline.resume.keys import digest
from pipeline.resume.question_output import QuestionOutput
from pipeline.resume.row_reader import row_id
from pipeline.sources.source import Values, schema_from_text, take_rows
from pipeline.spec.input import CHUNK_COLUMNS
from pipeline.spec.job import Job
from pipeline.storage.store import Store

Rows = npt.NDArray[np.intp]


@dataclass(frozen=True)
class SharedRows:
    paired_by: str
    names: list[Any]  # each row's id, or its number in the first output
    positions: list[Rows]  # in each output
    num_rows: list[int]  # of each output, shared or not


@dataclass(frozen=True)
class Answers:
    """Of a job, or of one of its questions, by input row."""

    samples: list[list[Any]]
    measures: dict[str, Measure]
    prompt_tokens: int
    generated_tokens: int


class UnfinishedError(JobError):
    pass


class Output:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        record, manifest = JobRecord.read(self.store), Manifest.read(self.store)
        if record is None or not manifest.is_complete or not manifest.columns:
            raise UnfinishedError(f"{store} is not the output of a finished run; check the path, or run its job again")
        self.job, self.inputs = Job(**record.job), schema_from_text(manifest.columns)
        self.record, self.summary = record, store.read_json(SUMMARY) or {}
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
            starts = row_starts(part, self.job.output.prefix) if sample_index else np.arange(len(part))
            yield from take_rows(part.select(columns), starts).to_pylist()

    def _classifier_scorer(self) -> Scorer:
        labels = self.summary.get("labels", {}).get("counts")
        if not labels:
            raise JobError(f"{self.store} holds numbers, and compare takes labels or text; join the outputs in a query")
        return (TagScorer if self.summary["labels"].get("multi") else LabelScorer)(self.job, self.inputs, list(labels))

    def answers(self, question: str | None, rows: Rows) -> Answers:
        job, output = self.job, FinishedOutput(self.store, self._parts, [])
        scorer = self._classifier_scorer() if job.head else _scorer_for(job, question, self.inputs)
        if question:
            job = job.asking(question)
            output = QuestionOutput(self.store, self._parts, [], question=self.record.questions[question].stored_as)
        prefix = job.output.prefix
        answer = scorer.prediction_column if scorer else f"{prefix}generated_text"
        own = [f"{prefix}{name}" for name in ("sample_index", "num_input_tokens", "num_generated_tokens")]
        samples: list[list[Any]] = []
        measured, tokens = [], []
        for part in output.read(list(dict.fromkeys([*own, answer, *(scorer.columns() if scorer else ())]))):
            texts, starts = part[answer].to_pylist(), row_starts(part, prefix)
            samples += (texts[start:end] for start, end in pairwise([*starts, len(part)]))
            prompt, generated = (part[name].fill_null(0).to_numpy().astype(np.int64) for name in own[1:])
            tokens.append(np.stack([prompt[starts], np.add.reduceat(generated, starts)], 1))
            measured.append(scorer.measure(part) if scorer else {})
        measures = {
            name: Measure(np.concatenate([each[name].counts for each in measured])[rows], first.combine)
            for name, first in measured[0].items()
        }
        return Answers([samples[row] for row in rows], measures, *np.concatenate(tokens)[rows].sum(0).tolist())

    def seconds_for(self, num_rows: int) -> tuple[float | None, bool]:
        """The model's time for so many rows, and whether that is scaled from a run that computed another number."""
        timed = self.summary if self.summary.get("actors") else self.summary.get("last_computation") or {}
        computed = timed.get("rows_computed")
        if computed and (questions := timed.get("questions", {}).values()):  # it may have answered only some of them
            asked = sum(timed["rows"] - figures.get("rows_skipped", 0) for figures in questions)
            computed = timed["rows"] * sum(figures["rows_computed"] for figures in questions) / max(asked, 1)
        if not computed:
            return None, False
        return round(float(timed["generation_seconds"] * num_rows / computed), 3), bool(computed != num_rows)


def shared_rows(outputs: list[Output]) -> SharedRows:
    """In the order of the first output."""
    columns = [name for name in outputs[0].inputs.names if all(name in output.inputs.names for output in outputs)]
    candidates = (output.job.input.id_columns for output in outputs)
    id_columns = next((names for names in candidates if names and set(names) <= set(columns)), [])
    if id_columns and any(output.job.input.chunk for output in outputs):  # another tokenizer or size cuts elsewhere
        id_columns = list(dict.fromkeys([*id_columns, *(name for name in CHUNK_COLUMNS if name in columns)]))
    names: list[Any] = []
    first = {}
    for key, name in _keys_and_names(outputs[0], columns, id_columns):
        first[key] = len(names)
        names.append(name)
    positions, num_rows = np.full((len(outputs), len(names)), -1), [len(names)]
    positions[0] = np.arange(len(names))
    for output, found in zip(outputs[1:], positions[1:], strict=True):
        in_first = np.array([first.get(key, -1) for key, _ in _keys_and_names(output, columns, id_columns)], np.intp)
        found[in_first[in_first >= 0]] = np.flatnonzero(in_first >= 0)
        num_rows.append(len(in_first))
    positions = positions[:, (positions >= 0).all(0)]
    if not columns or not positions.size:
        raise JobError(
            f"{listed(outputs)} have no row in common; run them on one input, or give them an input.id_column"
        )
    return SharedRows(", ".join(id_columns) or "row", [names[row] for row in positions[0]], list(positions), num_rows)


def listed(outputs: list[Output]) -> str:
    return " and ".join(str(output.store) for output in outputs) if len(outputs) <= 2 else "these outputs"


def _keys_and_names(
    output: Output, columns: list[str], id_columns: list[str]
) -> Iterator[tuple[tuple[bytes, int], Any]]:
    copies = Counter[bytes]()
    for number, values in enumerate(output.row_values(id_columns or columns), 1):
        key = row_id(values, id_columns) if id_columns else digest(values, columns)
        copies[key] += 1
        name = [values[column] for column in id_columns] or [number]
        yield (key, copies[key]), name[0] if len(name) == 1 else name


def _scorer_for(job: Job, question: str | None, inputs: pa.Schema) -> Scorer | None:
    if question:
        job, reference = job.asking(question), job.questions[question].reference_column
        if job.decoding.json_schema is not None:
            return FieldScorer(job, inputs, field_kinds(job.decoding), reference)
    if job.task == "generate":
        return None
    if job.task == "label":
        return label_scorer(job, inputs)
    return PerplexityScorer(job, inputs) if job.eval.is_perplexity else AnswerScorer(job, inputs, to_derive=False)

"""Finds the answer in a generated text or a picked choice, and scores it against a reference column."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import regex

from jobs.scoring.metrics import BUILT_IN, Metric, built_in, last_number, users_metric
from jobs.scoring.scorer import Scorer
from jobs.scoring.statistics import Measure
from pipeline.errors import BadRowError, JobError, suggestion
from pipeline.sources.features import ClassLabel
from pipeline.spec import scoring
from pipeline.spec.job import Job

RULES = 2  # raise it when a score's definition changes, so that stored answers are scored again
OF_CHOICES = ("accuracy", "accuracy_norm")
PASS_AT = re.compile(r"pass@([1-9]\d{0,17})")


def extract_all(pattern: str | None, texts: Iterable[str]) -> dict[str, str | None]:
    """Each text's answer, or None if it has no match."""
    return {text: text.strip() if pattern is None else _last_match(pattern, text) for text in dict.fromkeys(texts)}


def _last_match(pattern: str, text: str) -> str | None:
    try:
        matches = list(regex.finditer(pattern, text, timeout=scoring.MAX_PATTERN_SECONDS))
    except TimeoutError:
        raise JobError(
            f"eval.extract: the pattern '{pattern}' takes longer than the limit of {scoring.MAX_PATTERN_SECONDS} s on "
            f"{text[:80]!r}. A repeat inside a repeat, as in (\\d+,?)+, is the usual cause. "
            "Mend it and run again, which generates nothing twice"
        ) from None
    if not matches:
        return None
    last = next((match for match in reversed(matches) if match[0]), matches[-1])
    return str(next((group for group in last.groups() if group is not None), last[0])).strip()


class AnswerScorer(Scorer):
    def __init__(self, job: Job, schema: pa.Schema, *, to_derive: bool = True) -> None:
        super().__init__(job, schema)
        spec = job.eval
        self._reference = self.input_column("eval.reference_column", spec.reference_column or scoring.DEFAULT_REFERENCE)
        self._choices = self.input_column("eval.choices_column", spec.choices_column)
        self._pattern = spec.extract
        self._metrics: dict[str, Metric | None] = {}  # None for those that need more than a row's text
        for name in spec.metrics or (OF_CHOICES if spec.choices_column else ["exact_match"]):
            column, metric = self._find(name, job, to_derive)
            if column in self._metrics:
                raise JobError(f"eval.metrics has two metrics named '{column}'; remove or rename one")
            self._metrics[column] = metric
        matches = {name: metric for name, metric in self._metrics.items() if metric and metric.is_match}
        self._match_name, self._match = next(iter(matches.items()), ("exact_match", built_in("exact_match")))
        self.derived_schema = pa.schema({"prediction": pa.string(), **dict.fromkeys(self._metrics, pa.float64())})
        versions = [metric.version for metric in self._metrics.values() if metric]
        self.derivation = repr((RULES, self._reference, spec.extract, spec.metrics, versions))
        self.prediction_column = f"{self.prefix}prediction"
        self.reads = [
            *filter(None, (self._reference, self._choices)),
            *(self.prefix + name for name in self.derived_schema.names),
        ]

    def known_answer(self, row: dict[str, Any]) -> str:
        """For a worked example: the whole reference, reasoning included."""
        if not (references := self._whole_references(row)):
            raise BadRowError(f"it has no usable '{self._reference}'; add one, or set prompt.few_shot.answer")
        return references[0]

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        rows = self.rows(inputs, [name for name in (self._reference, self._choices) if name])
        references = self._references(rows)
        picks = {name: self._picks(name, rows, answers) for name in OF_CHOICES} if self._choices else {}
        if self._choices:
            predictions = picks["accuracy"]
        else:
            pairs = zip(answers["generated_text"].to_pylist(), answers["error"].to_pylist(), strict=True)
            texts = [None if error else text for text, error in pairs]
            found = extract_all(self._pattern, (text for text in texts if text is not None))
            predictions = [None if text is None else found[text] for text in texts]
        starts = [*np.flatnonzero(answers["sample_index"].to_numpy() == 0).tolist(), len(rows)]
        columns = [pa.array(predictions, pa.string())]
        for name, metric in self._metrics.items():
            if metric:
                scores = [_score(metric, *pair) for pair in zip(predictions, references, strict=True)]
            elif name in picks:
                scores = [
                    float(pick in wanted) if wanted else None
                    for pick, wanted in zip(picks[name], references, strict=True)
                ]
            else:
                scores = []
                for start, end in pairwise(starts):  # every sample gets its row's score
                    scores += [self._over_samples(name, predictions[start:end], references[start])] * (end - start)
            columns.append(pa.array(scores, pa.float64()))
        return columns

    def measure(self, part: pa.Table) -> dict[str, Measure]:
        """A row counts once, with the mean over its samples."""
        starts, measures = self.row_starts(part), {}
        sizes = np.diff(starts, append=len(part))[:, None]
        for name, metric in self._metrics.items():
            measure = Measure.mean_of(self.numbers(part, name))
            if metric and metric.counts:
                rows, width = self.rows(part, self.reads), len(metric.counts("", ["a"]))
                pairs = zip((row[self.prediction_column] or "" for row in rows), self._references(rows), strict=True)
                counts = [metric.counts(text, wanted) if wanted else [math.nan] * width for text, wanted in pairs]
                measure = Measure(np.array(counts, np.float64).reshape(-1, width), metric.combine)
            measures[name] = Measure(np.add.reduceat(measure.counts, starts) / sizes, measure.combine)
        return measures

    @staticmethod
    def _find(name: str, job: Job, to_derive: bool) -> tuple[str, Metric | None]:
        if name in OF_CHOICES and not job.eval.choices_column:
            raise JobError(f"eval.metrics: {name} needs eval.choices_column; for generated answers, use exact_match")
        if (match := PASS_AT.fullmatch(name)) and int(match[1]) > job.decoding.n:
            raise JobError(f"eval.metrics: {name} needs decoding.n of at least {match[1]}")
        if name in (*OF_CHOICES, "majority_vote") or match:
            return name, None
        if metric := built_in(name, job.eval.tokenizer):
            return name, metric
        if re.fullmatch(r"[\w.]+[:.]\w+", name):
            return re.split("[:.]", name)[-1], users_metric(name, to_run=to_derive)
        known = [*BUILT_IN, "majority_vote", "pass@1", *OF_CHOICES, "perplexity"]
        raise JobError(
            f"eval.metrics has no '{name}'{suggestion(name, known)}. Use module:function, or: {', '.join(known)}"
        )

    def _references(self, rows: list[dict[str, Any]]) -> list[list[str]]:
        references = list(map(self._whole_references, rows))
        if self._choices:
            return references
        found = extract_all(self._pattern, chain.from_iterable(references))
        return [[found[text] or text.strip() for text in texts] for texts in references]

    def _whole_references(self, row: dict[str, Any]) -> list[str]:
        """Empty if the row has none."""
        given = row.get(self._reference or "")
        values = [value for value in (given if isinstance(given, list) else [given]) if value is not None]
        if self._choices:
            try:
                choices = choices_in(row.get(self._choices), self._choices)
            except BadRowError:  # an error row, which counts as wrong
                return [str(value) for value in values]
            return [choice for value in values if (choice := choice_named(value, choices)) is not None]
        return [text for value in values if (text := as_text(value)).strip()]

    def _picks(self, name: str, rows: list[dict[str, Any]], answers: pa.Table) -> list[str | None]:
        assert self._choices
        picks: list[str | None] = []
        for row, logprobs in zip(rows, answers["choice_logprobs"].to_pylist(), strict=True):
            choices = choices_in(row[self._choices], self._choices) if logprobs else []
            if name == "accuracy_norm":  # by characters, as lm-evaluation-harness does
                logprobs = [
                    logprob / len(text) if text else -math.inf
                    for logprob, text in zip(logprobs or (), choices, strict=True)
                ]
            picks.append(choices[int(np.argmax(logprobs))] if choices else None)
        return picks

    def _over_samples(self, name: str, predictions: list[str | None], references: list[str]) -> float | None:
        assert self._match
        if not references:
            return None
        if match := PASS_AT.fullmatch(name):
            count = min(int(match[1]), len(predictions))
            wrong = sum((_score(self._match, text, references) or 0) < 1 for text in predictions)
            return 1 - math.comb(wrong, count) / math.comb(len(predictions), count)
        vote = last_number if self._match_name == "numeric_match" else str
        ballots = [(vote(text), text) for text in predictions if text is not None and vote(text) is not None]
        winners = Counter(ballot for ballot, _ in ballots).most_common(1)  # of equals, the first
        return _score(
            self._match, next((text for ballot, text in ballots if ballot == winners[0][0]), None), references
        )


def choices_in(value: Any, column: str) -> list[str]:
    """A list, or from a CSV file a list as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list) or not value or not all(isinstance(item, str | int | float) for item in value):
        raise BadRowError(f"'{column}' should be a list of one or more texts")
    return list(map(as_text, value))


def choice_named(reference: Any, choices: list[str]) -> str | None:
    """A number is an index. Text is a choice, or else an index as a CSV file holds it."""
    if isinstance(reference, ClassLabel):
        # Names such as A to D only number a row's choices.
        are_names = set(choices) <= set(reference.names)
        reference = reference.name if are_names else int(reference)
    text = as_text(reference).strip()
    if isinstance(reference, str | bool) and (same := [choice for choice in choices if choice.strip() == text]):
        return same[0]
    return choices[int(text)] if text.isdecimal() and len(text) < 10 and int(text) < len(choices) else None


def as_text(value: Any) -> str:
    if isinstance(value, ClassLabel):
        return value.name
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _score(metric: Metric, prediction: str | None, references: list[str]) -> float | None:
    if not references:
        return None
    return 0.0 if prediction is None and metric.counts is None else metric.score(prediction or "", references)

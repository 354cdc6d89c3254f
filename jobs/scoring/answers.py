"""Finds the answer in a generated text or a picked choice, and scores it against a reference column."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import regex

from jobs.scoring.choices import Numbering, as_text, choices_in, read_columns, references_in
from jobs.scoring.metrics import BUILT_IN, EXACT_MATCH, Metric, built_in, users_metric
from jobs.scoring.scorer import Scorer, row_starts
from jobs.scoring.statistics import Measure
from pipeline.errors import BadRowError, JobError, suggestion
from pipeline.sources.combined import Input
from pipeline.sources.source import Values
from pipeline.spec import scoring
from pipeline.spec.job import Job

RULES = 3  # raise it when a score's definition changes, so that stored answers are scored again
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
    def __init__(self, job: Job, schema: pa.Schema, data: Input | None = None, *, to_derive: bool = True) -> None:
        """Multiple choice needs `data` to derive: all its references decide how one is read."""
        super().__init__(job, schema)
        spec = job.eval
        self._choices = self.input_column("eval.choices_column", spec.choices_column)
        self._pattern = spec.extract
        self._metrics: dict[str, Metric | None] = {}  # None for those that need more than a row's text
        for name in spec.metrics or (OF_CHOICES if spec.choices_column else ["exact_match"]):
            column, metric = self._find(name, job, to_derive)
            if column in self._metrics:
                raise JobError(f"eval.metrics has two metrics named '{column}'; remove or rename one")
            self._metrics[column] = metric
        checkers = [metric.checker for metric in self._metrics.values() if metric and metric.checker]
        self.reads_whole_row = any(checker.takes_row for checker in checkers)
        self._match = next((metric for metric in self._metrics.values() if metric and metric.is_match), EXACT_MATCH)
        if (
            "majority_vote" in self._metrics
            and (checker := self._match.checker)
            and checker.takes_row
            and not spec.extract
        ):
            raise _cannot_vote(checker.path)
        used = [metric or self._match for metric in self._metrics.values()]
        is_optional = not to_derive or not (self._choices or any(map(_takes_reference, used)))
        self._reference: str | None = None
        if spec.reference_column or scoring.DEFAULT_REFERENCE in schema.names or not is_optional:
            self._reference = self.input_column(
                "eval.reference_column", spec.reference_column or scoring.DEFAULT_REFERENCE
            )
        self._numbering = Numbering()
        if data and self._reference and self._choices:
            self._numbering = Numbering.of(self._known_choices(data), self._reference, spec.first_choice_index)
        self.derived_schema = pa.schema({"prediction": pa.string(), **dict.fromkeys(self._metrics, pa.float64())})
        versions = [metric.version for metric in self._metrics.values() if metric]
        self.derivation = repr((RULES, self._reference, spec.extract, spec.metrics, versions, self._numbering))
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
        names = inputs.column_names if self.reads_whole_row else filter(None, (self._reference, self._choices))
        rows = self.rows(inputs, list(names))
        references = self._references(rows)
        picks = {name: self._picks(name, rows, answers) for name in OF_CHOICES} if self._choices else {}
        if self._choices:
            predictions = picks["accuracy"]
        else:
            pairs = zip(answers["generated_text"].to_pylist(), answers["error"].to_pylist(), strict=True)
            texts = [None if error else text for text, error in pairs]
            found = extract_all(self._pattern, (text for text in texts if text is not None))
            predictions = [None if text is None else found[text] for text in texts]
        starts = [*row_starts(answers).tolist(), len(rows)]
        columns = [pa.array(predictions, pa.string())]
        for name, metric in self._metrics.items():
            if metric:
                scores = [_score(metric, *each) for each in zip(predictions, references, rows, strict=True)]
            elif name in picks:
                scores = [
                    float(pick in wanted) if wanted else None
                    for pick, wanted in zip(picks[name], references, strict=True)
                ]
            else:
                scores = []
                for start, end in pairwise(starts):  # every sample gets its row's score
                    score = self._over_samples(name, predictions[start:end], references[start], rows[start])
                    scores += [score] * (end - start)
            columns.append(pa.array(scores, pa.float64()))
        return columns

    def measure(self, part: pa.Table) -> dict[str, Measure]:
        """A row counts once, with the mean over its samples."""
        starts, measures = row_starts(part, self.prefix), {}
        sizes = np.diff(starts, append=len(part))[:, None]
        for name, metric in self._metrics.items():
            measure = Measure.mean_of(self.numbers(part, name))
            if metric and metric.counts:
                rows, width = self.rows(part, self.reads), len(metric.counts("", ["a"]))
                pairs = zip((row[self.prediction_column] or "" for row in rows), self._references(rows), strict=True)
                counts = [metric.counts(text, wanted) if wanted else [math.nan] * width for text, wanted in pairs]
                measure = Measure(np.array(counts, np.float64).reshape(-1, width), metric.combine)
                measure.counts[self.is_skipped(part)] = np.nan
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
            return re.split("[:.]", name)[-1], users_metric(name) if to_derive else None  # stored scores need none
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
            named = (self._numbering.choice(value, choices) for value in references_in(given, choices))
            return [choice for choice in named if choice is not None]
        return [text for value in values if (text := as_text(value)).strip()]

    def _known_choices(self, data: Input) -> Iterator[tuple[Any, list[str]]]:
        for given, listed in read_columns(data, str(self._reference), str(self._choices)):
            with suppress(BadRowError):  # an error row
                choices = choices_in(listed, str(self._choices))
                yield from ((reference, choices) for reference in references_in(given, choices))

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

    def _over_samples(
        self, name: str, predictions: list[str | None], references: list[str], row: Values
    ) -> float | None:
        if not references and _takes_reference(self._match):
            return None
        scores = {text: _score(self._match, text, references, row) or 0 for text in dict.fromkeys(predictions)}
        if match := PASS_AT.fullmatch(name):
            count = min(int(match[1]), len(predictions))
            wrong = sum(scores[text] < 1 for text in predictions)
            return 1 - math.comb(wrong, count) / math.comb(len(predictions), count)
        votes: dict[str, int] = {}  # by the first sample with that answer
        for text in predictions:
            if text is not None and self._are_equal(text, text):  # else it has no answer
                first = next((other for other in votes if self._are_equal(text, other)), text)
                votes[first] = votes.get(first, 0) + 1
        if (checker := self._match.checker) and not self._pattern:
            # A checker that cannot take a sample as its reference shows in right samples that did not vote together.
            right = [text for text in scores if text is not None and scores[text] >= 1]
            if len(references) == 1 and not all(self._are_equal(text, right[0]) for text in right):
                raise _cannot_vote(checker.path)
        return scores[max(votes, key=votes.__getitem__)] if votes else 0  # of equals, the first

    def _are_equal(self, text: str, other: str) -> bool:
        checker = self._match.checker
        if checker and self._pattern and (text == other or checker.takes_row):
            return text == other
        try:
            return self._match.score(text, [other]) >= 1 and self._match.score(other, [text]) >= 1
        except JobError:
            if checker and not self._pattern:
                raise _cannot_vote(checker.path) from None
            return False


def _cannot_vote(path: str) -> JobError:
    return JobError(
        f"eval.metrics: majority_vote must know which samples give the same answer, and {path} cannot compare two "
        "samples; set eval.extract to a pattern that finds the answer, which generates nothing twice"
    )


def _takes_reference(metric: Metric) -> bool:
    return not metric.checker or metric.checker.takes_reference


def _score(metric: Metric, prediction: str | None, references: list[str], row: Values) -> float | None:
    if not references and _takes_reference(metric):
        return None
    if prediction is None and metric.counts is None:
        return 0.0
    if metric.checker:
        return metric.checker.score(prediction or "", references, row)
    return metric.score(prediction or "", references)

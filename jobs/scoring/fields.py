"""The fields of answers to a JSON schema: their distributions and, where the right values are known, their accuracy."""

import json
from collections import Counter
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from jobs.scoring.choices import as_text
from jobs.scoring.labels import FAILED, distribution
from jobs.scoring.scorer import Scorer, row_starts
from jobs.scoring.statistics import Measure
from pipeline.errors import BadRowError, JobError, suggestion
from pipeline.output.reader import FinishedOutput
from pipeline.sources.features import ClassLabel
from pipeline.sources.source import take_rows
from pipeline.sources.values import without_nulls
from pipeline.spec.job import Job

Path = tuple[str, ...]  # of a field, through nested objects; empty for an answer that is no object

MAX_VALUES = 100  # a field with more has no distribution
MAX_VALUE_CHARACTERS = 100
COUNTED_KINDS = ("string", "integer", "boolean", "array")
ACCURACY = ".accuracy"


class FieldScorer(Scorer):
    """`reference` is a column of whole answers, or a column for each of some fields. A null is an unknown value."""

    def __init__(
        self, job: Job, schema: pa.Schema, kinds: dict[Path, str], reference: str | dict[str, str] | None
    ) -> None:
        super().__init__(job, schema)
        self._kinds = kinds
        self._names_by_path = {path: ".".join(path) or "value" for path in kinds}
        self._sources = self._find_references(reference)
        self._references = list(dict.fromkeys(column for column, _ in self._sources.values()))
        for column in self._references:
            self.input_column("label.reference_column", column)
        matches = pa.struct([(self._names_by_path[path], pa.bool_()) for path in self._sources])
        self.derived_schema = pa.schema({"exact_match": pa.float64(), "field_matches": matches} if reference else {})
        self.derivation = repr(reference)
        self.prediction_column = f"{self.prefix}parsed"
        self.reads = [self.prefix + name for name in self.derived_schema.names]

    def known_answer(self, row: dict[str, Any]) -> str:
        """For a worked example."""
        answer: dict[str, Any] = {}
        for path in self._sources:
            if (value := self._known(row, path)) is None:
                continue
            if not path:
                return json.dumps(value, ensure_ascii=False, default=str)
            holder = answer
            for step in path[:-1]:
                holder = holder.setdefault(step, {})
            holder[path[-1]] = value
        if not answer:
            raise BadRowError("it has no known answer; give the question a reference_column, or a few_shot_answer")
        return json.dumps(answer, ensure_ascii=False, default=str)

    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]:
        if not self._sources:
            return []
        matches: list[dict[str, bool]] = []
        for row, answer in zip(self.rows(inputs, self._references), answers["parsed"].to_pylist(), strict=True):
            known = {path: value for path in self._sources if (value := self._known(row, path)) is not None}
            matches.append({self._names_by_path[path]: self._given(answer, path) == known[path] for path in known})
        whole = [float(all(row.values())) if row else None for row in matches]
        return [pa.array(whole, pa.float64()), pa.array(matches, self.derived_schema.field("field_matches").type)]

    def measure(self, part: pa.Table) -> dict[str, Measure]:
        """A row counts once, with the mean over its samples."""
        if not self._sources:
            return {}
        scores = {"exact_match": self.numbers(part, "exact_match")}
        for path, matches in zip(self._sources, part[f"{self.prefix}field_matches"].flatten(), strict=True):
            scores[self._names_by_path[path] + ACCURACY] = matches.cast(pa.float64()).to_numpy()
        starts = row_starts(part, self.prefix)
        sizes = np.diff(starts, append=len(part))
        return {name: Measure.mean_of(np.add.reduceat(values, starts) / sizes) for name, values in scores.items()}

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        sums = self.score_sums()
        tallies = {path: _Tally() for path, kind in self._kinds.items() if kind in COUNTED_KINDS}
        parts = finished.read(list(dict.fromkeys([*self.columns(), self.prediction_column, *self._references])))
        for part, new_rows in zip(parts, finished.new_rows, strict=True):
            sums.add(part)
            self._count_values(part, new_rows, tallies)
        figures, fields = self._scores_in(sums), {}
        for path, name in self._names_by_path.items():
            accuracy = figures["metrics"].pop(name + ACCURACY, None)
            labels = tallies[path].figures() if path in tallies else {}
            fields[name] = {"labels": labels, "metrics": {"accuracy": accuracy} if accuracy else {}}
        return figures | {"fields": fields}

    def _find_references(self, reference: str | dict[str, str] | None) -> dict[Path, tuple[str, Path]]:
        """For each scored field: a column, and the path within its values."""
        if not isinstance(reference, dict):
            return {path: (reference, path) for path in self._kinds} if reference else {}
        names = list(self._names_by_path.values())
        if unknown := [name for name in reference if name not in names]:
            raise JobError(
                f"label.reference_column names the field '{unknown[0]}', which the schema lacks"
                f"{suggestion(unknown[0], names)}. Its fields are: {', '.join(names)}"
            )
        return {path: (reference[name], ()) for path, name in self._names_by_path.items() if name in reference}

    def _known(self, row: dict[str, Any], path: Path) -> Any:
        """In the field's own type, although a CSV file holds every value as text."""
        column, inner_path = self._sources[path]
        value = row.get(column)
        value = _at(_from_json(value), inner_path) if inner_path else value
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        if self._kinds[path] == "string":
            return as_text(value).strip()
        if isinstance(value, ClassLabel) and self._kinds[path] != "integer":
            value = value.name
        if isinstance(value, str) and self._kinds[path] == "boolean":
            value = value.lower()
        return without_nulls(_from_json(value))

    def _given(self, answer: Any, path: Path) -> Any:
        value = _at(answer, path)
        if self._kinds[path] == "any":  # kept as JSON text
            value = _from_json(value)
        return value.strip() if isinstance(value, str) else without_nulls(value)

    def _count_values(self, part: pa.Table, new_rows: npt.NDArray[np.bool_], tallies: dict[Path, "_Tally"]) -> None:
        """A field with too many values loses its tally."""
        is_asked = ~self.is_skipped(part)
        part, new_rows = take_rows(part, np.flatnonzero(is_asked)), new_rows[is_asked]
        answers, rows = part[self.prediction_column].to_pylist(), self.rows(part, self._references)
        for path, tally in list(tallies.items()):
            is_compared = path in self._sources and self._kinds[path] != "array"
            for answer, row, is_new in zip(answers, rows, new_rows.tolist(), strict=True):
                given = None if answer is None else _texts(self._given(answer, path))
                tally.add(given, self._known(row, path) if is_compared else None, is_new)
            if tally.is_too_varied:
                del tallies[path]


class _Tally:
    def __init__(self) -> None:
        self._new: Counter[str] = Counter()
        self._old: Counter[str] = Counter()
        self._confusion: dict[str, Counter[str]] = {}

    @property
    def is_too_varied(self) -> bool:
        values = {*self._new, *self._old}
        is_any_long = any(len(value) > MAX_VALUE_CHARACTERS for value in values)
        return is_any_long or max(len(values), len(self._confusion)) > MAX_VALUES

    def add(self, given: list[str] | None, known: Any, is_new: bool) -> None:
        """`given` is None in an error row."""
        (self._new if is_new else self._old).update(given or ())
        if known is not None:
            self._confusion.setdefault(as_text(known), Counter()).update(given or [FAILED])

    def figures(self) -> dict[str, Any]:
        figures = distribution(sorted({*self._new, *self._old, *self._confusion}), self._new, self._old)
        if self._confusion:
            figures["confusion"] = {known: dict(picks) for known, picks in sorted(self._confusion.items())}
        return figures


def _texts(value: Any) -> list[str]:
    """Each item of a list counts."""
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in items]


def _at(value: Any, path: Path) -> Any:
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _from_json(value: Any) -> Any:
    """Text that is not JSON stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value

"""What every way of scoring offers, and the summary's figures from it."""

import logging
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from jobs.scoring.statistics import Indexes, Measure, Numbers, Sums
from pipeline.errors import JobError, missing_column
from pipeline.output.reader import FinishedOutput
from pipeline.sources.features import label_names, labelled_values
from pipeline.sources.values import python_values
from pipeline.spec.job import Job
from pipeline.task import SKIPPED

log = logging.getLogger("shardgen")

MAX_GROUPS = 1000


def row_starts(answers: pa.Table, prefix: str = "") -> Indexes:
    """The place of each input row's first sample."""
    return np.flatnonzero(answers[f"{prefix}sample_index"].to_numpy() == 0)


class Scorer(ABC):
    derived_schema: pa.Schema
    derivation: str  # changes when derived columns would
    reads_whole_row = False
    prediction_column: str
    reads: list[str]  # the output's columns that `measure` needs

    def __init__(self, job: Job, schema: pa.Schema) -> None:
        self.prefix, self._schema, self._names = job.output.prefix, schema, schema.names
        self._expects_unscored = job.label.is_fitted  # which is fitted to a few rows, for the sake of the others
        self.group_column = self.input_column("eval.group_column", job.eval.group_column)

    @abstractmethod
    def derive(self, inputs: pa.Table, answers: pa.Table) -> list[pa.Array]: ...

    @abstractmethod
    def measure(self, part: pa.Table) -> dict[str, Measure]: ...

    def input_column(self, key: str, name: str | None) -> str | None:
        if name is not None and self._names and name not in self._names:  # an empty file has no columns
            raise missing_column(key, name, self._names)
        return name if self._names else None

    def values(self, table: pa.Table, name: str) -> list[Any]:
        """With JSON text parsed, and with a ClassLabel's numbers knowing their names."""
        return labelled_values(table, name, label_names(self._schema, name))

    def rows(self, table: pa.Table, names: list[str]) -> list[dict[str, Any]]:
        columns = {name: self.values(table, name) for name in names}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(table))]

    def columns(self) -> list[str]:
        own = (self.prefix + name for name in ("sample_index", "finish_reason"))
        return list(dict.fromkeys([*own, *self.reads, *filter(None, [self.group_column])]))

    def is_skipped(self, part: pa.Table) -> npt.NDArray[np.bool_]:
        """For each sample, whether `when` left its question out."""
        if (reason := f"{self.prefix}finish_reason") not in part.column_names:  # it has only the input's columns
            return np.zeros(len(part), bool)
        return np.asarray(pc.equal(part[reason], SKIPPED))

    def numbers(self, part: pa.Table, name: str) -> Numbers:
        """Null is NaN."""
        return np.asarray(part[self.prefix + name].cast(pa.float64()).to_numpy(), np.float64)

    def group_names(self, part: pa.Table) -> npt.NDArray[np.str_]:
        return np.array(["null" if value is None else str(value) for value in python_values(part[self.group_column])])

    def score_sums(self) -> "ScoreSums":
        return ScoreSums(self)

    def conclude(self, finished: FinishedOutput) -> dict[str, Any]:
        """Figures for the summary, from one reading of the parts."""
        sums = self.score_sums()
        for part in finished.read(self.columns()):
            sums.add(part)
        return self._scores_in(sums)

    def _scores_in(self, sums: "ScoreSums") -> dict[str, Any]:
        figures = sums.figures()
        if (unscored := figures["rows_unscored"]) and not self._expects_unscored:
            log.warning("%d rows have nothing to be scored against, and are left out of the scores", unscored)
        return figures


class ScoreSums:
    """The scores of a whole output and of each group of its rows, which are summed a part at a time."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._num_rows = scorer, 0
        self._whole: dict[str, Sums] = {}
        self._groups: dict[str, dict[str, Sums]] = {}

    def add(self, part: pa.Table) -> None:
        """`part` has the scorer's `columns`."""
        measures, starts = self._scorer.measure(part), row_starts(part, self._scorer.prefix)
        self._num_rows += len(starts)
        _add(self._whole, measures, slice(None))
        if self._scorer.group_column:
            names = self._scorer.group_names(part)[starts]
            for name in np.unique(names).tolist():
                _add(self._groups.setdefault(name, {}), measures, names == name)
            if len(self._groups) > MAX_GROUPS:
                raise JobError(
                    f"eval.group_column has over {MAX_GROUPS:,} values; name a coarser one (the answers are kept)"
                )

    def totals(self, metric: str) -> Numbers:
        """The sums of its `Measure.counts`. Empty if there was no part."""
        return self._whole[metric].totals if self._whole else np.zeros(0)

    def figures(self) -> dict[str, Any]:
        unscored = self._num_rows - max((sums.num_rows for sums in self._whole.values()), default=self._num_rows)
        by_group = {
            name: {"rows": max(sums.num_rows for sums in by_metric.values()), "metrics": _intervals(by_metric)}
            for name, by_metric in sorted(self._groups.items())
        }
        return {"metrics": _intervals(self._whole), "groups": by_group, "rows_unscored": unscored}


def _add(sums: dict[str, Sums], measures: dict[str, Measure], rows: Any) -> None:
    for name, measure in measures.items():
        if name not in sums:
            sums[name] = Sums(measure.combine)
        sums[name].add(measure.counts[rows])


def _intervals(sums: dict[str, Sums]) -> dict[str, Any]:
    return {name: metric.interval() for name, metric in sums.items()}

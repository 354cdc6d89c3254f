"""Ranks any number of outputs by one metric, each with its paired difference from the best."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jobs.commands.compare.outputs import Answers
from jobs.scoring.statistics import Interval, Measure, Sums, paired_difference

LOWER_IS_BETTER = ("wer", "perplexity", "calibration_error", "mean_absolute_error")


class Ranking:
    """For a job, or for one question. It keeps of each output only the counts of the metric that ranks."""

    def __init__(self, metric: str | None, lower_is_better: bool) -> None:
        """Without a `metric`, it takes the first output's first."""
        self._metric, self._lower_is_better = metric, lower_is_better
        self._entries: list[dict[str, Any]] = []
        self._measures: list[Measure | None] = []
        self._digests: list[Any] = []

    def add(self, answers: Answers) -> None:
        self._metric = self._metric or next(iter(answers.measures), None)
        self._measures.append(answers.measures.get(self._metric or ""))
        self._digests.append(np.array([hash(repr(row)) for row in answers.samples]))
        values = {name: _value(measure, measure.is_scored) for name, measure in answers.measures.items()}
        tokens = {"prompt_tokens": answers.prompt_tokens, "generated_tokens": answers.generated_tokens}
        self._entries.append({"run": len(self._entries), "metrics": values, **tokens})

    @property
    def shared_metrics(self) -> list[str]:
        return [name for name in self._entries[0]["metrics"] if all(name in each["metrics"] for each in self._entries)]

    @property
    def has_metric(self) -> bool:
        return None not in self._measures

    def result(self) -> dict[str, Any]:
        """Without a metric that all have, the outputs stay in their order."""
        measures = [measure for measure in self._measures if measure]
        # An output without any score comes last, and takes no row from the others.
        masks = [measure.is_scored for measure in measures if self.has_metric and measure.is_scored.any()]
        is_scored = np.all(masks, axis=0) if masks else np.zeros(0, bool)
        metric = self._metric if is_scored.any() else None
        lower_is_better = bool(metric) and (self._lower_is_better or metric in LOWER_IS_BETTER)
        entries: list[dict[str, Any]] = [
            entry | {"rank": None, "score": None, "difference": None, "is_worse": None} for entry in self._entries
        ]
        if metric:
            entries = _ranked(entries, measures, is_scored, 1 if lower_is_better else -1)
        for entry in entries:
            is_other = self._digests[entry["run"]] != self._digests[entries[0]["run"]]
            entry["rows_with_other_answers"] = int(is_other.sum())
        return {"metric": metric, "lower_is_better": lower_is_better, "rows": int(is_scored.sum()), "entries": entries}


def _ranked(entries: list[dict[str, Any]], measures: list[Measure], is_scored: Any, sign: int) -> list[dict[str, Any]]:
    """`sign` is that of a difference for the worse."""
    for entry, measure in zip(entries, measures, strict=True):
        sums = Sums(measure.combine)
        sums.add(measure.counts[is_scored])
        entry["score"] = sums.interval()

    def badness(entry: dict[str, Any]) -> float:
        return math.inf if entry["score"]["value"] is None else round(sign * float(entry["score"]["value"]), 12)

    entries = sorted(entries, key=badness)
    best, ranks = measures[entries[0]["run"]], dict[float, int]()
    for place, entry in enumerate(entries, 1):
        entry["rank"] = ranks.setdefault(badness(entry), place)
        if place > 1 and entry["score"]["value"] is not None:
            counts = measures[entry["run"]].counts[is_scored]
            entry["difference"] = difference = paired_difference(best.counts[is_scored], counts, best.combine)
            nearest = difference["low" if sign > 0 else "high"]
            entry["is_worse"] = None if nearest is None else sign * nearest > 0
    return entries


def _value(measure: Measure, rows: Any) -> float | None:
    value = measure.combine(measure.counts[rows].sum(0)) if rows.any() else math.nan
    return float(value) if math.isfinite(value) else None


def describe_ranking(ranking: dict[str, Any], runs: list[dict[str, Any]]) -> Iterator[str]:
    metric, entries = ranking["metric"], ranking["entries"]
    if metric:
        order = "lowest" if ranking["lower_is_better"] else "highest"
        yield f"by {metric} on {ranking['rows']:,} rows, {order} first, with 95% intervals"
        table = [["", metric, "against the best"]]
        table += ([str(entry["rank"]), _interval(entry["score"]), _difference(entry)] for entry in entries)
    else:
        yield "no score that all outputs have, so they are not ranked"
        table = [["answers unlike the first's"], *([f"{entry['rows_with_other_answers']:,}"] for entry in entries)]
    table[0] += ["tokens in", "out", "seconds", "failed", ""]
    for row, entry in zip(table[1:], entries, strict=True):
        run = runs[entry["run"]]
        tokens = (f"{entry[name]:,}" for name in ("prompt_tokens", "generated_tokens"))
        row += [*tokens, seconds_of(run), f"{run['rows_failed']:,}", run["name"]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for *cells, name in table:
        yield "  ".join([*map(str.rjust, cells, widths), name]).rstrip()


def seconds_of(run: dict[str, Any]) -> str:
    return "" if run["seconds"] is None else f"{'~' if run['seconds_are_scaled'] else ''}{run['seconds']:,.1f}"


def _difference(entry: dict[str, Any]) -> str:
    return _interval(entry["difference"], "+") + (" *" if entry["is_worse"] else "  ") if entry["difference"] else ""


def _interval(interval: Interval, sign: str = "") -> str:
    value, low, high = ("none" if number is None else f"{number:{sign}.4f}" for number in interval.values())
    return f"{value} (no interval)" if interval["low"] is None else f"{value} ({low} to {high})"

"""`shardgen compare`: any number of outputs, on the rows that they share."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from jobs.commands.compare.outputs import Output, SharedRows, UnfinishedError, listed, shared_rows
from jobs.commands.compare.page import write_page
from jobs.commands.compare.pair import describe_pair, differences
from jobs.commands.compare.ranking import Ranking, describe_ranking
from pipeline.errors import JobError, suggestion
from pipeline.output.names import COMPARISON
from pipeline.output.summary import Summary, SweepSummary
from pipeline.output.sweep import is_sweep, runs_in
from pipeline.spec.job import Job
from pipeline.storage.store import Store

log = logging.getLogger("shardgen")

MAX_LISTED = 20
MAX_SETTING_CHARACTERS = 2000

AnyOutput = Summary | SweepSummary | str | os.PathLike[str]


class Comparison(dict[str, Any]):
    """Holds what `shardgen compare --json` prints, and prints as `shardgen compare` does."""

    def __str__(self) -> str:
        return self.describe(MAX_LISTED)

    def describe(self, max_listed: int) -> str:
        runs, rankings = self["runs"], self["rankings"]
        if "a" in self:
            lines = [describe_pair(self, max_listed)]
        else:
            lines = [f"{len(runs):,} output(s), on the {self['rows']:,} rows that all of them have"]
        if left_out := self["questions_left_out"]:
            lines.append(f"not asked in {'both' if len(runs) == 2 else 'all'}: {', '.join(left_out)}")
        if self["unfinished"]:
            lines.append(f"not finished, and left out: {', '.join(self['unfinished'])}")
        for ranking in rankings:
            heading, *table = describe_ranking(ranking, runs)
            lines += ["", f"{ranking['question']}: {heading}" if ranking["question"] else heading, *table]
        if any(entry["is_worse"] for ranking in rankings for entry in ranking["entries"]):
            lines.append("* worse than the best by more than chance explains")
        if any(run["seconds_are_scaled"] for run in runs):
            lines.append("~ scaled to these rows from the last run that computed any")
        return "\n".join(lines)


def compare(
    *outputs: AnyOutput,
    metric: str | None = None,
    lower_is_better: bool = False,
    html: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Ranks finished runs on the rows that they share. Of two, it also lists the rows that flipped.

    Each of `outputs` is a summary or a folder, of one run or of a sweep. `metric` ranks them, by default the first that
    they share. `html` names a file for a page with plots.
    """
    if html is not None and not os.fspath(html).lower().endswith(".html"):
        raise JobError(f"the page's name must end in .html, but it is {os.fspath(html)}")
    stores = [each._store if isinstance(each, Summary) else _store_of(each) for each in outputs]
    opened, unfinished = _open(stores)
    asked = [output.job.questions for output in opened]
    questions = [name for name in asked[0] if all(name in each for each in asked)]
    if any(asked) and not questions:
        raise JobError(f"{listed(opened)} have no question in common; questions are compared by name")
    shared = shared_rows(opened)
    found = Comparison(
        paired_by=shared.paired_by,
        rows=len(shared.names),
        runs=list(_describe_runs(opened, shared)),
        unfinished=unfinished,
        questions_left_out=sorted({name for each in asked for name in each} - set(questions)),
        rankings=[_rank(opened, shared, question, metric, lower_is_better) for question in questions or [""]],
    )
    if metric and not any(ranking["metric"] == metric for ranking in found["rankings"]):
        known = [name for ranking in found["rankings"] for name in ranking["shared_metrics"]]
        if metric in known:
            raise JobError(f"no row has a score for '{metric}' in all the outputs; rank them by another metric")
        raise JobError(
            f"the outputs do not all have scores for '{metric}'{suggestion(metric, known)}. "
            f"The metrics that they share are: {', '.join(dict.fromkeys(known)) or 'none'}"
        )
    if len(stores) == 2 and [output.store for output in opened] == stores:
        found |= _of_pair(opened, shared, questions)
    if html is not None:
        write_page(found, os.fspath(html))
    return found


def write_page_of_sweep(found: Comparison, outputs: list[str]) -> str | None:
    """Returns its path, if `outputs` is one sweep's folder, and that can be written to."""
    if len(outputs) > 1 or not is_sweep(Store(outputs[0])):
        return None
    try:
        write_page(found, path := f"{outputs[0].rstrip('/')}/{COMPARISON}")
    except JobError:
        log.warning("cannot write %s into the sweep's folder; --html names another place", COMPARISON)
        return None
    return path


def _store_of(output: Any) -> Store:
    if not isinstance(output, SweepSummary | str | os.PathLike):
        raise JobError(f"compare takes summaries or folders, each as an argument, not a {type(output).__name__}")
    return Store(output.output if isinstance(output, SweepSummary) else os.fspath(output))


def _open(stores: list[Store]) -> tuple[list[Output], list[str]]:
    """Also the names of a sweep's runs that have not finished."""
    opened, unfinished = [], []
    for store in stores:
        if not is_sweep(store):
            opened.append(Output(store, str(store)))
            continue
        for name in runs_in(store):
            inner = store.within(name)
            shown = name if len(stores) == 1 else str(inner)
            try:
                opened.append(Output(inner, shown))
            except UnfinishedError:
                unfinished.append(shown)
    if not opened:
        raise JobError(f"no run in {stores[0]} has finished; run its job" if stores else "name the outputs to compare")
    return opened, unfinished


def _rank(
    outputs: list[Output], shared: SharedRows, question: str, metric: str | None, lower_is_better: bool
) -> dict[str, Any]:
    def by(name: str | None) -> Ranking:
        ranking = Ranking(name, lower_is_better and metric in (None, name))
        for output, rows in zip(outputs, shared.positions, strict=True):
            ranking.add(output.answers(question, rows))
        return ranking

    ranking = by(metric)
    if not ranking.has_metric and ranking.shared_metrics:
        ranking = by(ranking.shared_metrics[0])
    return {"question": question or None, "shared_metrics": ranking.shared_metrics, **ranking.result()}


def _describe_runs(outputs: list[Output], shared: SharedRows) -> Iterator[dict[str, Any]]:
    settings = [dict(_flattened(output.job)) for output in outputs]
    keys = dict.fromkeys(key for each in settings for key in each if not key.startswith(("output.", "export")))
    differing = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
    if "model.name" in differing and "model.revision" in differing:
        differing.remove("model.revision")
    for output, own, num_rows in zip(outputs, settings, shared.num_rows, strict=True):
        seconds, are_scaled = output.seconds_for(len(shared.names))
        yield {
            "name": output.name,
            "output": str(output.store),
            "settings": {key: own.get(key, "null")[:MAX_SETTING_CHARACTERS] for key in differing},
            "rows": num_rows,
            "rows_failed": output.summary.get("rows_failed", 0),
            "seconds": seconds,
            "seconds_are_scaled": are_scaled,
        }


def _flattened(job: Job) -> Iterable[tuple[str, str]]:
    """Each key with dots, and its value as text."""
    sections = job.model_dump(mode="json")
    sections |= {f"questions.{name}": keys for name, keys in sections.pop("questions").items()}
    for name, keys in sections.items():
        values = {f"{name}.{key}": value for key, value in keys.items()} if isinstance(keys, dict) else {name: keys}
        for key, value in values.items():
            yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _of_pair(outputs: list[Output], shared: SharedRows, questions: list[str]) -> dict[str, Any]:
    def of(question: str | None) -> dict[str, Any]:
        a, b = (output.answers(question, rows) for output, rows in zip(outputs, shared.positions, strict=True))
        return differences(a, b, shared)

    found = {
        "a": str(outputs[0].store),
        "b": str(outputs[1].store),
        "rows_only_in_a": shared.num_rows[0] - len(shared.names),
        "rows_only_in_b": shared.num_rows[1] - len(shared.names),
    }
    if not questions:
        return found | of(None)
    return found | {"questions": {name: of(name) for name in questions}}

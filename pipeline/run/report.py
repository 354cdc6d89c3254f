"""Gathers what the report shows, and renders it. Jinja escapes every value."""

import json
from functools import cache
from importlib import resources
from itertools import pairwise
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import yaml

from pipeline.output.reader import FinishedOutput, read_part
from pipeline.resume.columns import OutputColumns
from pipeline.sources.source import take_rows
from pipeline.spec.explain import sections_of
from pipeline.spec.job import Job

BARS = 24
ROWS_SHOWN = 10
MAX_CELL_CHARACTERS = 600  # a longer cell shows both its ends, and can be opened
MAX_OPENED_CHARACTERS = 20_000
MAX_LABELS_IN_A_MATRIX = 100
LENGTHS = {"num_input_tokens": "Prompt length, in tokens", "num_generated_tokens": "Answer length, in tokens"}
TOO_BULKY = {
    "embedding",
    "generated_tokens",
    "logprobs",
    "top_logprobs",
    "label_probabilities",
    "truncated",
    "error_kind",
    *LENGTHS,
}
Histograms = dict[str, list[tuple[str, int]]]  # by title
Timeline = list[tuple[float, int, int]]  # seconds, rows and generated tokens so far


def render_report(
    summary: dict[str, Any],
    job: dict[str, Any],
    columns: OutputColumns,
    read: list[str],
    references: list[str],
    finished: FinishedOutput,
    histograms: dict[str, Histograms],
    timeline: Timeline,
) -> bytes:
    """`read` names the input's columns that the job reads, among them the `references` of labels.

    Columns that are not written are not shown. `histograms` are by question.
    """
    prefix = job["output"]["prefix"]
    too_bulky = TOO_BULKY
    if summary["questions"]:
        too_bulky = {f"{name}_{column}" for name in summary["questions"] for column in (*TOO_BULKY, "probabilities")}
    inputs = dict.fromkeys(columns.inputs.names)
    written, read_columns = set(columns.schema.names), set(read)
    shown = [name for name in inputs if name in read_columns and name in written]
    shown += (
        name for name in columns.schema.names if name not in inputs and name.removeprefix(prefix) not in too_bulky
    )
    texts = [name for name in inputs if name in read_columns and name in written and name not in references]
    all_labels = {"": summary["labels"]} | {name: each["labels"] for name, each in summary["questions"].items()}
    rows = {each["row"] for labels in all_labels.values() for each in labels.get("confident_mistakes", ())}
    page = _template().render(
        mistaken_rows=_rows_at(finished, texts, sorted(rows)),
        summary=summary,
        job=job,
        settings=yaml.safe_dump(_changed(job), allow_unicode=True, sort_keys=False, width=100),
        histograms=histograms.get("", {}),
        question_histograms=histograms,
        rates=_rates(timeline),
        samples=_samples(finished, shown, columns.error_columns, summary["rows_failed"] > 0),
        shortened=_shortened,
        max_labels=MAX_LABELS_IN_A_MATRIX,
    )
    return page.encode(errors="replace")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8"))


def _changed(job: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that are at their defaults."""

    def changed(keys: Any, fields: dict[str, Any]) -> Any:
        if isinstance(keys, list):  # of exports
            return [changed(each, fields) for each in keys]
        return {key: value for key, value in keys.items() if value != fields[key].default}

    sections = {name: changed(job[name], section.model_fields) for name, section in sections_of(Job).items()}
    task = {"questions": job["questions"]} if job["questions"] else {"task": job["task"]}
    return {**task, **{name: keys for name, keys in sections.items() if keys}}


def length_histograms(finished: FinishedOutput, prefix: str) -> Histograms:
    parts, charts = list(finished.read([prefix + name for name in LENGTHS])), {}
    for name, title in LENGTHS.items():
        lengths = np.concatenate([np.zeros(0, np.int32), *(part[prefix + name].to_numpy() for part in parts)])
        if len(lengths := lengths[lengths > 0]):
            low, width = int(lengths.min()), int(np.ptp(lengths)) // BARS + 1
            starts = range(low, int(lengths.max()) + 1, width)
            names = (f"{start:,}" if width == 1 else f"{start:,} to {start + width - 1:,}" for start in starts)
            charts[title] = list(zip(names, np.bincount((lengths - low) // width).tolist(), strict=True))
    return charts


def _rates(timeline: Timeline) -> dict[str, list[tuple[str, float]]]:
    if len(timeline) < 2:
        return {}
    seconds, *totals = np.array(timeline, np.float64).T
    edges = np.linspace(0, seconds[-1], min(BARS, len(timeline) - 1) + 1)
    names = [f"{start:,.1f} to {end:,.1f} s" for start, end in pairwise(edges)]
    rates = (np.diff(np.interp(edges, seconds, total)) / edges[1] for total in totals)
    charts = zip(("Rows a second", "Generated tokens a second"), rates, strict=True)
    return {title: list(zip(names, values.round(1).tolist(), strict=True)) for title, values in charts if values.any()}


def _samples(
    finished: FinishedOutput, columns: list[str], errors: list[str], has_errors: bool
) -> dict[str, list[dict[str, str]]]:
    good: list[pa.Table] = []
    failed: list[pa.Table] = []
    for part in finished.read(list(dict.fromkeys([*columns, *errors]))):
        has_failed = np.any([part[name].is_valid().to_numpy() for name in errors], axis=0)
        for tables, is_wanted in ((good, ~has_failed), (failed, has_failed)):
            tables.append(take_rows(part, np.flatnonzero(is_wanted)[: ROWS_SHOWN - sum(map(len, tables))]))
        if sum(map(len, good)) >= ROWS_SHOWN and (not has_errors or any(map(len, failed))):
            break
    found = {"The first rows": good, "The first failed rows": failed}
    return {title: _cells(pa.concat_tables(tables)) for title, tables in found.items() if any(map(len, tables))}


def _rows_at(finished: FinishedOutput, columns: list[str], numbers: list[int]) -> dict[int, dict[str, str]]:
    found: dict[int, dict[str, str]] = {}
    start = 0
    for part in finished.parts:
        if wanted := [number for number in numbers if start <= number < start + part.rows]:
            table = read_part(finished.store, part.name, columns)
            found |= {row: {name: _cell(table[name][row - start]) for name in columns} for row in wanted}
        start += part.rows
    return found


def _cells(table: pa.Table) -> list[dict[str, str]]:
    names = [name for name in table.column_names if table[name].null_count < len(table)]
    return [{name: _cell(table[name][row]) for name in names} for row in range(len(table))]


def _cell(scalar: pa.Scalar) -> str:
    try:
        value = scalar.as_py()
    except (ValueError, OverflowError):
        return "(cannot be shown)"
    if isinstance(value, float):
        return f"{value:.4g}"
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_other)
    return _shortened(text, MAX_OPENED_CHARACTERS)


def _shortened(text: str, length: int = MAX_CELL_CHARACTERS) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} \u2026 {text[-length // 2 :]}"


def _other(value: Any) -> str:
    return f"({len(value):,} bytes)" if isinstance(value, bytes) else str(value)

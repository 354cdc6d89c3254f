"""`shardgen peek`: the answers so far, of a job that may be running. Writes nothing, and loads no model."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jobs.commands.console import printable, shares
from jobs.commands.status import NOT_STARTED, read_status
from pipeline.output.causes import Causes
from pipeline.output.shards import folder_of
from pipeline.resume.snapshot import Latest, Snapshot, Wanted, take_snapshot
from pipeline.spec.input import Shard
from pipeline.storage.store import Store
from pipeline.task import SKIPPED

LABELS = ("predicted_label", "predicted_labels")
COUNTED = ["finish_reason", "error", "error_kind", *LABELS]
SHOWN = [*LABELS, "confidence", "score", "generated_text", "tool_calls", "embedding", "finish_reason", "error"]
PARALLEL_SHARDS = 8
MAX_INPUT_COLUMNS = 6
MAX_CHARACTERS_SHOWN = 300
MAX_ITEMS_SHOWN = 8


class Peek(dict[str, Any]):
    """What `shardgen peek --json` prints. As text, it is what the command prints."""

    def __str__(self) -> str:
        return printable("\n\n".join("\n".join(_describe(job)) for job in self.get("runs", {"": self}).values()))

    __repr__ = __str__


def peek(output: str | os.PathLike[str], *, rows: int = 5, limit: int = 100_000) -> Peek:
    """The latest `rows` answers to each question, and figures from about `limit` rows of the output."""
    store, status = Store(os.fspath(output)), read_status(os.fspath(output))
    wanted = Wanted(COUNTED, max(limit, 1), SHOWN, rows)
    if "runs" not in status:
        return Peek(_of_job(store, status, wanted))
    runs = {name: _of_job(store.within(name), run, wanted) for name, run in status["runs"].items()}
    return Peek(output=status["output"], state=status["state"], runs=runs)


def _of_job(store: Store, status: dict[str, Any], wanted: Wanted) -> dict[str, Any]:
    shards = {name: shard for name, shard in status.get("shards", {}).items() if shard["state"] != NOT_STARTED}
    stores = [folder_of(store, Shard.parse(name)) for name in shards] or [store]
    has_finished = [each.get("summary") is not None for each in shards.values() or [status]]
    # Only the first few shards show answers.
    per_shard = wanted._replace(max_rows=-(-wanted.max_rows // len(stores)))
    wants = [per_shard._replace(num_shown=wanted.num_shown * (index < PARALLEL_SHARDS)) for index in range(len(stores))]
    with ThreadPoolExecutor(PARALLEL_SHARDS) as threads:
        snapshots = list(threads.map(take_snapshot, stores, wants, has_finished))
    names = dict.fromkeys(name for snapshot in snapshots for name in snapshot.counted) or {"": None}
    figures = {name: _figures(name, snapshots, wanted.num_shown) for name in names}
    return {
        **{key: status[key] for key in ("output", "state", "rows", "rows_done", "rows_failed") if key in status},
        "has_read_all": all(snapshot.is_whole for snapshot in snapshots),
        "before_calibration": any(snapshot.is_uncalibrated for snapshot in snapshots),
        **figures.get("", {"questions": figures}),
    }


def _figures(question: str, snapshots: list[Snapshot], num_shown: int) -> dict[str, Any]:
    reasons, labels, causes = Counter[str](), Counter[str](), Causes()
    for table in (table for snapshot in snapshots for table in snapshot.counted.get(question, [])):
        reasons.update(_counts(table["finish_reason"]))
        for name in (name for name in LABELS if name in table.column_names):
            labels.update(_counts(table[name] if name == "predicted_label" else pc.list_flatten(table[name])))
        for failure in table.select(["error_kind", "error"]).filter(table["error"].is_valid()).to_pylist():
            causes.add(failure["error_kind"], failure["error"])
    by_shard = ([row for each in snapshot.latest.get(question, []) for row in _rows(each)] for snapshot in snapshots)
    return {
        "answers": reasons.total() - reasons[SKIPPED],
        "failed": causes.total,
        "cut_off": reasons["length"],
        "not_asked": reasons[SKIPPED],
        "errors": causes.commonest_first(),
        "labels": dict(labels.most_common()),
        "latest": list(islice(filter(None, chain.from_iterable(zip_longest(*by_shard))), num_shown)),
    }


def _counts(values: pa.ChunkedArray) -> dict[str, int]:
    return {each["values"]: each["counts"] for each in pc.value_counts(values.drop_null()).to_pylist()}


def _rows(latest: Latest) -> Iterator[dict[str, Any]]:
    for row in range(len(latest.answers)):
        answer = _values(latest.answers, row)
        if answer.keys() & LABELS:  # the text is that of the label before calibration
            answer.pop("generated_text", None)
        yield {"input": None if latest.inputs is None else _values(latest.inputs, row), "answer": answer}


def _values(table: pa.Table, row: int) -> dict[str, Any]:
    """As JSON has them, without nulls."""
    values = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            text = json.dumps(column[row].as_py(), default=_as_text)
        except (ValueError, OverflowError):  # such as a date that Python cannot hold
            text = '"(cannot be shown)"'
        if (value := json.loads(text, parse_constant=str)) is not None:
            values[name] = value
    return values


def _as_text(value: Any) -> str:
    return f"({len(value):,} bytes)" if isinstance(value, bytes) else str(value)


def _describe(job: dict[str, Any]) -> Iterator[str]:
    done = ", {rows_done:,} of {rows:,} rows done".format(**job) if "rows" in job else ""
    yield f"{job['output']}: {job['state']}{done}"
    if not job["has_read_all"]:
        yield "The figures are of a part of the answers; raise --limit to read more."
    if job["before_calibration"]:
        yield "The labels are the model's own, before calibration."
    for name, figures in job.get("questions", {"": job}).items():
        lines = _describe_answers(figures)
        yield from [f"{name}: {next(lines)}", *(f"  {line}" for line in lines)] if name else lines


def _describe_answers(figures: dict[str, Any]) -> Iterator[str]:
    not_asked = f"; {figures['not_asked']:,} not asked" if figures["not_asked"] else ""
    if not (count := figures["answers"]):
        yield f"no answers yet{not_asked}"
        return
    failed, cut_off = (f"{figures[key]:,} ({figures[key] / count:.1%})" for key in ("failed", "cut_off"))
    yield f"{count:,} answers: {failed} failed, {cut_off} cut off by max_new_tokens{not_asked}"
    if labels := figures["labels"]:
        yield f"labels: {_one_line(shares(labels, count - figures['failed']))}"
    yield from (f"{number:>9,}  {_one_line(cause)}" for cause, number in figures["errors"].items())
    for row in figures["latest"]:
        yield "---"
        answer = {name: value for name, value in row["answer"].items() if (name, value) != ("finish_reason", "stop")}
        inputs = islice((row["input"] or {}).items(), MAX_INPUT_COLUMNS)
        yield from (f"  {_one_line(name)}: {_shown(value)}" for name, value in inputs)
        yield from (f"> {name}: {_shown(value)}" for name, value in answer.items())


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list) and len(value) > MAX_ITEMS_SHOWN and isinstance(value[0], float):
        return f"[{', '.join(map(_shown, value[:MAX_ITEMS_SHOWN]))}, ...] ({len(value):,} numbers)"
    text, half = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), MAX_CHARACTERS_SHOWN // 2
    return _one_line(text if len(text) <= MAX_CHARACTERS_SHOWN else f"{text[:half]} [...] {text[-half:]}")


def _one_line(text: str) -> str:
    """So that a row's text cannot pass for a line of ours."""
    return text.replace("\n", "\\n")

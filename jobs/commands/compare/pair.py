"""Two outputs, row by row: the difference in each metric, and the rows that flipped."""

import json
from typing import Any

from jobs.commands.compare.outputs import Answers, SharedRows
from jobs.scoring.statistics import describe, paired_difference

MAX_CHARACTERS_SHOWN = 60


def differences(a: Answers, b: Answers, shared: SharedRows) -> dict[str, Any]:
    """Both have only the shared rows."""
    metrics, changes = {}, None
    for name in (name for name in a.measures if name in b.measures):
        before, after, combine = a.measures[name].counts, b.measures[name].counts, a.measures[name].combine
        is_scored = a.measures[name].is_scored & b.measures[name].is_scored
        metrics[name] = {
            "a": combine(before[is_scored].sum(0)) if is_scored.any() else None,
            "b": combine(after[is_scored].sum(0)) if is_scored.any() else None,
            "rows": int(is_scored.sum()),
            "difference": paired_difference(before[is_scored], after[is_scored], combine),
        }
        if changes is None:  # rows flip by the first metric
            scores = [list(map(combine, pair)) for pair in zip(before, after, strict=True)]
            changes = {index: pair for index, pair in enumerate(scores) if abs(pair[0] - pair[1]) > 1e-9}
    differing = [index for index, samples in enumerate(a.samples) if samples != b.samples[index]]
    return {
        "rows_with_other_answers": len(differing),
        "metrics": metrics,
        "flipped": [
            {
                "row": shared.names[index],
                "a": a.samples[index],
                "b": b.samples[index],
                "scores": (changes or {}).get(index),
            }
            for index in (differing if changes is None else changes)
        ],
    }


def describe_pair(found: dict[str, Any], max_listed: int) -> str:
    lines = [
        f"A: {found['a']}\nB: {found['b']}",
        f"{found['rows']:,} rows in both ({found['rows_only_in_a']:,} only in A, "
        f"{found['rows_only_in_b']:,} only in B)",
    ]
    if "questions" not in found:
        lines[-1] += f"; {found['rows_with_other_answers']:,} have another answer"
        lines += _describe_differences(found, found["paired_by"], max_listed)
    for name, question in found.get("questions", {}).items():
        lines.append(f"{name}: {question['rows_with_other_answers']:,} have another answer")
        lines += (f"  {line}" for line in _describe_differences(question, found["paired_by"], max_listed))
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


def _short(samples: list[Any]) -> str:
    text = json.dumps(samples[0] if len(samples) == 1 else samples, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_CHARACTERS_SHOWN else f"{text[:MAX_CHARACTERS_SHOWN]}..."

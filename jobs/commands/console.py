"""What the command prints, and how it exits. Results go to stdout, all else to stderr."""

import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from pipeline.errors import JobError, RunError, without_credentials

if TYPE_CHECKING:
    from pipeline.output.summary import Summary, SweepSummary

FAILED, WRONG_JOB, TOO_MANY_ERRORS = 1, 2, 3
MAX_LISTED = 10


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks up sys.stderr each time: the progress bar swaps it, to print lines above itself.
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(f"{label}{record.getMessage()}", file=sys.stderr, flush=True)


@contextmanager
def exit_codes() -> Iterator[None]:
    log = logging.getLogger("shardgen")
    log.handlers = [_StderrHandler()]
    log.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        yield
    except (JobError, RunError) as error:
        if os.environ.get("SHARDGEN_TRACEBACK"):
            raise
        fail(str(error), WRONG_JOB if isinstance(error, JobError) else FAILED)
    except KeyboardInterrupt:
        fail("interrupted; the same command resumes", FAILED)


def report(result: "Summary | SweepSummary") -> None:
    """Exits if too many rows failed. A sweep's runs have been shown as they ended."""
    if isinstance(result, dict):
        if len(result) > 1:
            print(f"{len(result):,} runs; to rank them: shardgen compare {shlex.quote(result.output)}")
        if failed := [name for name, summary in result.items() if not summary.succeeded]:
            fail(f"more rows failed than output.max_error_rate allows, in {', '.join(failed)}", TOO_MANY_ERRORS)
        return
    show(result)
    if not result.succeeded:
        column = "each question's error column" if result.questions else "the `error` column"
        fail(f"more rows failed than output.max_error_rate allows; {column} says why", TOO_MANY_ERRORS)


def show(summary: "Summary") -> None:
    counts = f"{summary.rows_computed:,} computed, {summary.rows_reused:,} reused, {summary.rows_failed:,} failed"
    kind = "a trial of " if summary.trial else ""
    lines = [f"{kind}{summary.rows:,} rows ({counts}) in {summary.seconds:.1f} s: {summary.output}"]
    if summary.rows_cut_off and not summary.questions:
        lines.append(f"{summary.rows_cut_off:,} rows were cut off by max_new_tokens")
    if summary.rows_kept:
        lines.append(f"{summary.rows_kept:,} more rows are kept from earlier runs")
    if seconds := summary.generation_seconds:
        rate = f"{summary.rows_computed / seconds:,.1f} rows a second"
        if summary.generated_tokens and not summary.labels and not summary.questions:
            rate = (
                f"{summary.generated_tokens:,} tokens generated at {summary.generated_tokens / seconds:,.0f} a second"
            )
        lines.append(f"{rate}; {summary.prompt_tokens_computed:,} of {summary.prompt_tokens:,} prompt tokens computed")
    if summary.draft_tokens:
        lines.append(f"{summary.draft_tokens_accepted:,} of {summary.draft_tokens:,} draft tokens accepted")
    lines += _scores(summary.labels, summary.metrics, summary.groups)
    for name, figures in summary.questions.items():
        lines += _question(name, figures)
    print("\n".join(lines), flush=True)


def _question(name: str, figures: dict[str, Any]) -> Iterator[str]:
    cut_off = f", {figures['rows_cut_off']:,} cut off by max_new_tokens" if figures["rows_cut_off"] else ""
    skipped = f", {figures['rows_skipped']:,} not asked" if figures["rows_skipped"] else ""
    yield f"{name}: {figures['rows_computed']:,} computed, {figures['rows_failed']:,} failed{cut_off}{skipped}"
    yield from (f"  {line}" for line in _scores(figures["labels"], figures["metrics"], figures.get("groups", {})))
    for field, scores in figures.get("fields", {}).items():
        yield from (f"  {field} {line}" for line in _scores({}, scores["metrics"], {}))


def _scores(labels: dict[str, Any], metrics: dict[str, Any], groups: dict[str, Any]) -> Iterator[str]:
    from jobs.scoring.statistics import describe

    if counts := labels.get("counts"):
        yield f"labels: {shares(counts, labels.get('rows'))}"
    if "shift" in labels:
        of_new_rows = shares(labels["new_counts"], labels.get("new_rows"))
        yield f"new rows, {labels['shift']:.1%} away from the others: {of_new_rows}"
    if correction := labels.get("correction"):
        method = "references; the scores are cross-validated" if correction["method"] == "references" else "the prior"
        yield f"calibrated on {correction['rows']:,} rows, to {method}"
        yield f"labels before calibration: {shares(labels['uncalibrated']['counts'], labels.get('rows'))}"
    for name, interval in metrics.items():
        before = labels.get("uncalibrated", {}).get("metrics", {}).get(name, {}).get("value")
        yield f"{name}: {describe(interval)}" + ("" if before is None else f"; before calibration {before:.4f}")
        for group, figures in list(groups.items())[:MAX_LISTED]:
            yield f"  {group!r} ({figures['rows']:,} rows): {describe(figures['metrics'][name])}"
    if (review := labels.get("review")) and review["threshold"] is not None:
        yield (
            f"a precision of {review['target_precision']:g} holds from a confidence of {review['threshold']:.6g}: "
            f"{review['share_accepted']:.1%} of the rows are accepted, and {review['rows_to_review']:,} need review"
        )


def shares(counts: dict[str, int], total: int | None = None) -> str:
    """`total` is the number of rows, if a row may have several labels."""
    used = sorted((label for label in counts if counts[label]), key=lambda label: -counts[label])
    listed = ", ".join(f"{label} {counts[label] / (total or sum(counts.values())):.1%}" for label in used[:MAX_LISTED])
    return listed + (f", and {len(used) - MAX_LISTED} more" if len(used) > MAX_LISTED else "")


def printable(text: str) -> str:
    """A row's text must not drive the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def fail(message: str, code: int) -> NoReturn:
    print(f"error: {without_credentials(message)}", file=sys.stderr)
    raise SystemExit(code)

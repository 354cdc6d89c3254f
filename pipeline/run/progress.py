"""Counts what a run has done, and shows it in the terminal and to `shardgen status`."""

import logging
import sys
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as ProgressBar

from pipeline.cluster.actor import Actor
from pipeline.errors import JobError, RunError
from pipeline.output.causes import Causes
from pipeline.output.lease import Lease
from pipeline.output.summary import Summary
from pipeline.resume.diff import ResumePlan
from workers.protocol.requests import RowError

log = logging.getLogger("shardgen")

MIN_FAILURES = 100
ABORT_ERROR_RATE = 0.9
LINE_SECONDS = 10


@dataclass
class RunStats:
    rows: int  # of the input
    rows_to_request: int
    rows_read: int = 0
    rows_refused: int = 0  # by the driver, which takes no time
    rows_answered: int = 0  # by actors, well or not
    rows_skipped: int = 0  # by a question's `when`
    causes: Causes = field(default_factory=Causes)
    last_error: RowError | None = None
    prompt_tokens: int = 0
    generated_tokens: int = 0
    timeline: list[tuple[float, int, int]] = field(default_factory=list)  # seconds, rows and tokens so far
    last_result_at: float = field(default_factory=time.monotonic)

    @property
    def rows_settled(self) -> int:
        return self.rows_refused + self.rows_answered + self.rows_skipped

    def count_failure(self, error: RowError) -> None:
        self.causes.add(error.kind, error.message)
        self.last_error = error

    def abort_if_failing(self, max_error_rate: float) -> None:
        """Raises once the run cannot succeed, nearly all its rows fail, and most are still to come."""
        failed = self.causes.total
        can_still_succeed = failed <= max_error_rate * self.rows
        is_past_halfway = 2 * self.rows_settled > self.rows_to_request
        if failed < MIN_FAILURES or can_still_succeed or is_past_halfway:
            return
        # Refusals come long before answers, so each has a rate of its own.
        driver_pass_rate = 1 - self.rows_refused / self.rows_read
        actor_pass_rate = 1 - (failed - self.rows_refused) / max(self.rows_answered, MIN_FAILURES)
        if driver_pass_rate * actor_pass_rate > 1 - ABORT_ERROR_RATE:
            return
        assert self.last_error
        error_type = RunError if self.last_error.kind == "worker" else JobError
        raise error_type(
            f"stopped early, because {failed:,} of the first {self.rows_settled:,} rows failed. "
            f"The last: {self.last_error.message}. Mend that, or set output.max_error_rate=1 to go on"
        )


class ProgressDisplay:
    def __init__(self, total_rows: int) -> None:
        self._total = total_rows
        self._last_line = time.monotonic()
        self._text = ""
        # Redrawn from `update` only: a refresh thread would take time from actors on this machine.
        self._bar = ProgressBar(
            BarColumn(bar_width=20), TextColumn("{task.description}"), console=Console(stderr=True), auto_refresh=False
        )
        self._task = self._bar.add_task("", total=total_rows)
        self._on_terminal = sys.stderr.isatty()

    def update(self, rows: int, rows_failed: int, tokens: int, seconds: float, seconds_left: float | None) -> None:
        now = time.monotonic()
        if self._on_terminal and not self._text:
            self._bar.start()
        self._text = describe(rows, rows_failed, self._total, tokens, max(seconds, 1e-9), seconds_left)
        is_due = now - self._last_line >= (0.2 if self._on_terminal else LINE_SECONDS)
        if self._on_terminal:
            self._bar.update(self._task, completed=rows, description=self._text, refresh=is_due)
        elif is_due:
            log.info("%s", self._text)
        if is_due:
            self._last_line = now

    def close(self) -> None:
        if self._text and self._on_terminal:
            self._bar.stop()
        elif self._text:
            log.info("%s", self._text)


def describe(rows: int, rows_failed: int, total: int, tokens: int, seconds: float, seconds_left: float | None) -> str:
    parts = [f"{rows:,}/{total:,} rows"]
    if rows_failed:
        parts.append(f"{rows_failed:,} failed")
    parts.append(f"{tokens / seconds:,.0f} tokens/s" if tokens else f"{rows / seconds:,.1f} rows/s")
    if seconds_left is not None:
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
    return ", ".join(parts)


class Progress:
    def __init__(self, resume: ResumePlan, stats: RunStats, lease: Lease, is_trial: bool) -> None:
        self._resume, self._stats, self._lease, self._is_trial = resume, stats, lease, is_trial
        self._display = ProgressDisplay(resume.rows_to_compute)
        self._earlier_errors = Causes()
        for answer_file in resume.intact.values():
            self._earlier_errors.merge(answer_file.part.errors if answer_file.part else {})
        self._started: float | None = None
        self.update([])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._display.close()

    def restart_clock(self) -> None:
        """Rates leave out the time that loading took."""
        self._started = time.monotonic()
        self._note(0.0, 0, 0)

    def update(self, actors: list[Actor]) -> None:
        stats, resume = self._stats, self._resume
        seconds = time.monotonic() - self._started if self._started else 0.0
        tokens = sum(actor.report.counters.generated_tokens for actor in actors)
        # Rows that repeat another are done when it is.
        done = resume.rows_to_compute * stats.rows_settled // max(stats.rows_to_request, 1)
        left = (
            seconds * (stats.rows_to_request - stats.rows_settled) / stats.rows_answered
            if stats.rows_answered
            else None
        )
        causes = Causes(dict(self._earlier_errors.counts))
        causes.merge(stats.causes.counts)
        self._publish(stats.rows - resume.rows_to_compute + done, causes.commonest_first(), seconds, tokens, left)
        if self._started:
            self._note(seconds, stats.rows_answered, tokens)
            self._display.update(done, stats.causes.total, tokens, seconds, left)

    def conclude(self, summary: Summary, *, has_generated: bool) -> None:
        tokens = summary.generated_tokens if has_generated else 0  # the summary counts the tokens of labels too
        self._publish(summary.rows, summary.errors, summary.generation_seconds, tokens, None)

    def _note(self, *point: Any) -> None:
        """The last point is always the newest; those before it thin out as the run grows longer."""
        timeline = self._stats.timeline
        if len(timeline) > 1 and timeline[-1][0] - timeline[-2][0] < max(0.5, point[0] / 200):
            timeline.pop()
        timeline.append(point)

    def _publish(self, done: int, errors: dict[str, int], seconds: float, tokens: int, left: float | None) -> None:
        reused = self._stats.rows - self._resume.rows_to_compute
        self._lease.progress = {
            "trial": self._is_trial,
            "rows": self._stats.rows,
            "rows_done": done,
            "rows_reused": reused,
            "rows_failed": sum(errors.values()),
            "errors": errors,
            "generated_tokens": tokens,
            "generation_seconds": round(seconds, 3),
            "rows_per_second": round((done - reused) / seconds, 3) if seconds else 0,
            "tokens_per_second": round(tokens / seconds, 3) if seconds else 0,
            "seconds_left": None if left is None else round(left),
        }

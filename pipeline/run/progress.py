"""How far a run is, for the terminal and for `shardgen status`."""

import time
from typing import Any, Self

from pipeline.cluster.actor import Actor
from pipeline.output.causes import Causes
from pipeline.output.lease import Lease
from pipeline.output.summary import Summary
from pipeline.resume.diff import ResumePlan
from pipeline.run.display import ProgressDisplay
from pipeline.run.stats import RunStats


class Progress:
    def __init__(self, resume: ResumePlan, stats: RunStats, lease: Lease) -> None:
        self._resume, self._stats, self._lease = resume, stats, lease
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
            self._display.update(done, stats.causes.total, tokens / max(seconds, 1e-9), left)

    def conclude(self, summary: Summary) -> None:
        self._publish(summary.rows, summary.errors, summary.generation_seconds, summary.generated_tokens, None)

    def _note(self, *point: Any) -> None:
        """The last point is always the newest; those before it thin out as the run grows longer."""
        timeline = self._stats.timeline
        if len(timeline) > 1 and timeline[-1][0] - timeline[-2][0] < max(0.5, point[0] / 200):
            timeline.pop()
        timeline.append(point)

    def _publish(self, done: int, errors: dict[str, int], seconds: float, tokens: int, left: float | None) -> None:
        reused = self._stats.rows - self._resume.rows_to_compute
        self._lease.progress = {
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

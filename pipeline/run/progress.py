"""How far a run is, for the terminal and for `shardgen status`."""

import time
from typing import Any, Self

from pipeline.cluster.actor import Actor
from pipeline.output.causes import Causes
from pipeline.output.lease import Lease
from pipeline.output.summary import Summary
from pipeline.resume.diff import Work
from pipeline.run.display import ProgressDisplay
from pipeline.run.stats import Tally


class Progress:
    def __init__(self, work: Work, tally: Tally, lease: Lease) -> None:
        self._work, self._tally, self._lease = work, tally, lease
        self._display = ProgressDisplay(work.rows_to_compute)
        self._earlier_errors = Causes()
        for holding in work.intact.values():
            self._earlier_errors.merge(holding.part.errors if holding.part else {})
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
        tally, work = self._tally, self._work
        seconds = time.monotonic() - self._started if self._started else 0.0
        tokens = sum(actor.report.counters.generated_tokens for actor in actors)
        # Rows that repeat another are done when it is.
        done = work.rows_to_compute * tally.rows_settled // max(tally.rows_to_ask, 1)
        left = seconds * (tally.rows_to_ask - tally.rows_settled) / tally.rows_answered if tally.rows_answered else None
        causes = Causes(dict(self._earlier_errors.counts))
        causes.merge(tally.causes.counts)
        self._publish(tally.rows - work.rows_to_compute + done, causes.commonest_first(), seconds, tokens, left)
        if self._started:
            self._note(seconds, tally.rows_answered, tokens)
            self._display.update(done, tally.causes.total, tokens / max(seconds, 1e-9), left)

    def conclude(self, summary: Summary) -> None:
        self._publish(summary.rows, summary.errors, summary.generation_seconds, summary.generated_tokens, None)

    def _note(self, *point: Any) -> None:
        """The last point is always the newest; those before it thin out as the run grows longer."""
        timeline = self._tally.timeline
        if len(timeline) > 1 and timeline[-1][0] - timeline[-2][0] < max(0.5, point[0] / 200):
            timeline.pop()
        timeline.append(point)

    def _publish(self, done: int, errors: dict[str, int], seconds: float, tokens: int, left: float | None) -> None:
        reused = self._tally.rows - self._work.rows_to_compute
        self._lease.progress = {
            "rows": self._tally.rows,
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

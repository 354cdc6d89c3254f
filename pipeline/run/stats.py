"""Counts what a run has done, and stops one in which nearly every row fails."""

import time
from dataclasses import dataclass, field

from pipeline.errors import JobError, RunError
from pipeline.output.causes import Causes
from workers.protocol.requests import RowError

MIN_FAILURES = 100
ABORT_ERROR_RATE = 0.9


@dataclass
class RunStats:
    rows: int  # of the input
    rows_to_request: int
    rows_read: int = 0
    rows_refused: int = 0  # by the driver, which takes no time
    rows_answered: int = 0  # by actors, well or not
    causes: Causes = field(default_factory=Causes)
    last_error: RowError | None = None
    prompt_tokens: int = 0
    generated_tokens: int = 0
    timeline: list[tuple[float, int, int]] = field(default_factory=list)  # seconds, rows and tokens so far
    last_result_at: float = field(default_factory=time.monotonic)

    @property
    def rows_settled(self) -> int:
        return self.rows_refused + self.rows_answered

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

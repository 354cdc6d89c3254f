"""Halves the step when memory runs out, and lets it grow back, since the shortage may have been another program's."""

from workers.engine.step import StepLimits

STEPS_BEFORE_GROWING = 200
# Each failure starts the rows in hand again, so a lasting shortage must be probed ever more seldom.
PATIENCE_FACTOR = 4


class StepBackoff:
    def __init__(self, limits: StepLimits) -> None:
        self._limits, self._full_size = limits, limits.chunk_tokens
        self.reset()

    def reset(self) -> None:
        self._limits.chunk_tokens = self._full_size
        self._patience, self._num_good_steps = STEPS_BEFORE_GROWING, 0
        self._has_grown = False

    def shrink(self, failed_tokens: int) -> None:
        self._limits.chunk_tokens = max(min(self._limits.chunk_tokens, failed_tokens) // 2, 1)
        if self._has_grown:
            self._patience *= PATIENCE_FACTOR
        self._num_good_steps, self._has_grown = 0, False

    def count_good_step(self) -> None:
        self._num_good_steps += 1
        if self._num_good_steps >= self._patience and self._limits.chunk_tokens < self._full_size:
            self._limits.chunk_tokens = min(2 * self._limits.chunk_tokens, self._full_size)
            self._num_good_steps, self._has_grown = 0, True

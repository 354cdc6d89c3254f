"""How many tokens to draft in a step."""

import time
from bisect import bisect_left
from dataclasses import dataclass
from typing import Protocol

from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from workers.models.probe import sample_source
from workers.models.runner import ModelRunner

TIMED_SIZES = (1, 8, 32, 96)
LONGEST_DRAFT = 8
REQUIRED_GAIN = 1.1  # the estimate leaves out sampling and scheduling
PRIOR_ACCEPTANCE, PRIOR_WEIGHT = 0.7, 8.0
# Evidence fades each step, so that drafting is tried again after a bad stretch.
EVIDENCE_KEPT = 0.99


@dataclass(frozen=True)
class Outlook:
    """The rows that could be drafted for."""

    rows: int
    longest_draft: int  # that the step's token budget allows for all of them
    tokens_behind: int  # that the assistant must run first
    steps_left: float  # expected, to spread that cost over


class DraftPolicy(Protocol):
    def draft_length(self, outlook: Outlook) -> int: ...

    def observe(self, accepted: int, rejected: int) -> None:
        """Called every step. Of a row's wrong guesses only the first counts as rejected."""


@dataclass(frozen=True)
class FixedPolicy:
    length: int

    def draft_length(self, outlook: Outlook) -> int:
        return self.length

    def observe(self, accepted: int, rejected: int) -> None:
        """A fixed length has nothing to learn."""


@dataclass(frozen=True)
class StepCost:
    """Seconds for a forward pass by its number of tokens: straight lines through timed points."""

    sizes: tuple[int, ...]
    seconds: tuple[float, ...]

    @classmethod
    def measure(cls, runner: ModelRunner) -> "StepCost":
        sizes = tuple(sorted({min(size, runner.context_length - 1) for size in TIMED_SIZES}))
        source = sample_source(runner.encoder, [0] * TIMED_SIZES[1])
        pages = runner.layout.pages_for(sizes[-1] + 1, source.length if source else 0)
        cache = CacheManager(PagedStorage(runner.layout, 2 * pages, runner.device), prefix_sharing=False)
        started = cache.open(source=source)  # has run its encoder, which later steps do not
        runner.run(cache.storage, [cache.reserve(started, [0])], [0])
        cache.commit(started, 1)

        def timed(size: int) -> float:
            sequence = cache.fork(started)
            segment = cache.reserve(sequence, [0] * size)
            start = time.perf_counter()
            runner.run(cache.storage, [segment], [size])[0, 0].item()  # waits for the device
            cache.free(sequence)
            return time.perf_counter() - start

        return cls(sizes, tuple(min(timed(size), timed(size)) for size in sizes))

    def __call__(self, tokens: int) -> float:
        upper = min(max(bisect_left(self.sizes, tokens), 1), len(self.sizes) - 1)
        (x0, x1), (y0, y1) = self.sizes[upper - 1 : upper + 1], self.seconds[upper - 1 : upper + 1]
        return y0 + max(y1 - y0, 0) * (tokens - x0) / (x1 - x0)


class MeasuredPolicy:
    """Picks the length with the least expected time a token, from timed steps and seen acceptance."""

    def __init__(self, target: StepCost, assistant: StepCost) -> None:
        self._target, self._assistant = target, assistant
        self._accepted = self._tried = 0.0

    def draft_length(self, outlook: Outlook) -> int:
        acceptance = (self._accepted + PRIOR_ACCEPTANCE * PRIOR_WEIGHT) / (self._tried + PRIOR_WEIGHT)
        rows = outlook.rows
        catching_up = (self._assistant(rows + outlook.tokens_behind) - self._assistant(rows)) / outlook.steps_left
        best_length, best_seconds = 0, self._target(rows) / REQUIRED_GAIN
        expected_tokens = 1.0
        for length in range(1, min(LONGEST_DRAFT, outlook.longest_draft) + 1):
            expected_tokens += acceptance**length
            step = self._target(rows * (length + 1)) + length * self._assistant(rows)
            if (seconds := step / expected_tokens + catching_up) < best_seconds:
                best_length, best_seconds = length, seconds
        return best_length

    def observe(self, accepted: int, rejected: int) -> None:
        self._accepted = self._accepted * EVIDENCE_KEPT + accepted
        self._tried = self._tried * EVIDENCE_KEPT + accepted + rejected

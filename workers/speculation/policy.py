"""How many tokens to draft in a step."""

import math
import time
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from cachelib.arrays import Bools, Ints
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.models.reference import sample_encoder_input
from workers.models.runners.base import ModelRunner
from workers.speculation.lookup import MATCH_LENGTHS

TIMED_SIZES = (1, 8, 32, 96)
STEADY_SECONDS = 0.3  # a longer pass is timed only once
MAX_DRAFT_TOKENS = 8
REQUIRED_GAIN = 1.1  # the estimate leaves out sampling and scheduling
ASSISTANT = 0  # a kind of draft; the others are looked up, and go by the length of their match
PRIOR_ACCEPTANCE, PRIOR_WEIGHT = {ASSISTANT: 0.7, 2: 0.3, 4: 0.6, 8: 0.8}, 8.0
# Evidence fades each step, so that drafting is tried again after a bad stretch.
EVIDENCE_KEPT = 0.99


class Verdicts(NamedTuple):
    """The arrays have an entry for each draft that a step verified."""

    kinds: Ints
    num_accepted: Ints
    has_missed: Bools


@dataclass(frozen=True)
class Outlook:
    """The rows that could be drafted for."""

    rows: int
    longest_draft: int  # that the step's token budget allows for all of them
    tokens_behind: int  # that the assistant must run first
    steps_left: float  # expected, to spread that cost over


class Drafting(NamedTuple):
    length: int
    min_confidence: float = 0.0  # a greedy draft ends once the assistant gives it less probability than this


class DraftPolicy(Protocol):
    def drafting(self, outlook: Outlook) -> Drafting:
        """How the assistant should draft in this step."""

    def lookup_lengths(self, step_tokens: int, assistant_length: int) -> dict[int, int]:
        """For each length of match that is worth looking for, longest first: how many tokens to take."""

    def observe(self, verdicts: Verdicts) -> None:
        """Called every step."""

    def forget_verdicts(self) -> None:
        """Called between jobs."""


@dataclass(frozen=True)
class FixedPolicy:
    """Drafts with the assistant if there is one, and otherwise by looking up."""

    length: int

    def drafting(self, outlook: Outlook) -> Drafting:
        return Drafting(self.length)

    def lookup_lengths(self, step_tokens: int, assistant_length: int) -> dict[int, int]:
        return {} if assistant_length else dict.fromkeys(MATCH_LENGTHS, self.length)

    def observe(self, verdicts: Verdicts) -> None:
        """A fixed length has nothing to learn."""

    def forget_verdicts(self) -> None:
        """A fixed length has nothing to forget."""


@dataclass(frozen=True)
class StepCost:
    """Seconds for a forward pass by its number of tokens: straight lines through timed points."""

    sizes: tuple[int, ...]
    seconds: tuple[float, ...]

    @classmethod
    def measure(cls, runner: ModelRunner) -> "StepCost":
        sizes = tuple(sorted({min(size, runner.context_length - 1) for size in TIMED_SIZES}))
        encoder_input = sample_encoder_input(runner.encoder, [0] * TIMED_SIZES[1])
        pages = runner.layout.pages_for(sizes[-1] + 1, encoder_input.length if encoder_input else 0)
        tokens = TokenTable()
        cache = CacheManager(PagedStorage(runner.layout, 2 * pages, runner.device), tokens, prefix_sharing=False)
        started, sequence = tokens.add([0]), tokens.add([0] * (sizes[-1] + 1))
        cache.open(started, encoder_input=encoder_input)  # runs its encoder, which later steps do not
        runner.run(cache.storage, cache.reserve([started], [1]), np.array([0]))
        cache.commit([started], [1])

        def timed(size: int) -> float:
            cache.fork(started, sequence)
            batch = cache.reserve([sequence], [size])
            start = time.perf_counter()
            runner.run(cache.storage, batch, batch.counts)[0, 0].item()  # waits for the device
            cache.free(sequence)
            return time.perf_counter() - start

        # On a GPU the first pass of a size compiles and records.
        steady = STEADY_SECONDS if runner.device.type == "cpu" else math.inf
        firsts = [(size, timed(size)) for size in sizes]
        return cls(sizes, tuple(min(first, timed(size)) if first < steady else first for size, first in firsts))

    def __call__(self, tokens: int) -> float:
        upper = min(max(bisect_left(self.sizes, tokens), 1), len(self.sizes) - 1)
        (x0, x1), (y0, y1) = self.sizes[upper - 1 : upper + 1], self.seconds[upper - 1 : upper + 1]
        slope = max(y1 - y0, 0) / (x1 - x0)
        if tokens > x1:  # a line that is still flat at the last point, as on a GPU, does not stay so
            return y1 + max(slope, y1 / x1 / 2) * (tokens - x1)
        return y0 + slope * (tokens - x0)


class MeasuredPolicy:
    """Picks the lengths with the least expected time a token, from timed steps and seen acceptance."""

    def __init__(self, target: StepCost, assistant: StepCost | None) -> None:
        self._target, self._assistant = target, assistant
        self.forget_verdicts()

    def forget_verdicts(self) -> None:
        self._accepted, self._tried = dict.fromkeys(PRIOR_ACCEPTANCE, 0.0), dict.fromkeys(PRIOR_ACCEPTANCE, 0.0)

    def drafting(self, outlook: Outlook) -> Drafting:
        assert self._assistant
        rows, assistant = outlook.rows, self._assistant
        catching_up = (assistant(rows + outlook.tokens_behind) - assistant(rows)) / outlook.steps_left
        length, seconds = self._best_length(ASSISTANT, rows, outlook.longest_draft, assistant(rows), catching_up)
        # One more draft token pays if its chance of saving a token's time covers its cost.
        one_more = assistant(rows) + self._target(rows * (length + 2)) - self._target(rows * (length + 1))
        return Drafting(length, one_more / seconds)

    def lookup_lengths(self, step_tokens: int, assistant_length: int) -> dict[int, int]:
        # A looked-up draft takes the place of the assistant's, so it must be about as good.
        floor = self._acceptance(ASSISTANT) / REQUIRED_GAIN if assistant_length else 0
        kinds = (kind for kind in MATCH_LENGTHS if self._acceptance(kind) >= floor)
        lengths = {kind: self._best_length(kind, step_tokens, MAX_DRAFT_TOKENS, 0, 0)[0] for kind in kinds}
        return {kind: length for kind, length in lengths.items() if length}

    def observe(self, verdicts: Verdicts) -> None:
        for counts in (self._accepted, self._tried):
            for kind in counts:
                counts[kind] *= EVIDENCE_KEPT
        for kind in set(verdicts.kinds.tolist()):
            is_of_kind = verdicts.kinds == kind
            accepted = int(verdicts.num_accepted[is_of_kind].sum())
            self._accepted[kind] += accepted
            self._tried[kind] += accepted + int(verdicts.has_missed[is_of_kind].sum())

    def _acceptance(self, kind: int) -> float:
        return (self._accepted[kind] + PRIOR_ACCEPTANCE[kind] * PRIOR_WEIGHT) / (self._tried[kind] + PRIOR_WEIGHT)

    def _best_length(
        self, kind: int, rows: int, longest: int, draft_seconds: float, extra_seconds: float
    ) -> tuple[int, float]:
        """Returns the best draft length, and the seconds that a token then takes."""
        acceptance, expected_tokens = self._acceptance(kind), 1.0
        best_length, best_seconds = 0, self._target(rows) / REQUIRED_GAIN
        for length in range(1, min(MAX_DRAFT_TOKENS, longest) + 1):
            expected_tokens += acceptance**length
            step = self._target(rows * (length + 1)) + length * draft_seconds
            if (seconds := step / expected_tokens + extra_seconds) < best_seconds:
                best_length, best_seconds = length, seconds
        return best_length, best_seconds

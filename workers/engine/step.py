"""What one step runs, how large it may be, and what the engine asks of the code that reads its logits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy.typing as npt

from cachelib.arrays import Bools, Ints
from cachelib.batch import ImageInput

if TYPE_CHECKING:
    import torch

STEPS_BEFORE_GROWING = 200
# Each failure restarts the unfinished rows, so the wait before growing again increases exponentially.
PATIENCE_FACTOR = 4


@dataclass
class StepLimits:
    chunk_tokens: int
    max_sequences: int
    max_scored: int = 1024  # tokens in branches of options, each of which takes a row of logits
    num_stages: int = 1  # devices that the model's layers are split over; it takes as many steps to keep all busy
    max_in_flight: int = 1
    # A device reads the weights once a step, so a step with fewer tokens than this wastes more than overlap gains.
    min_overlapped_tokens: int = 1

    @property
    def max_running(self) -> int:
        return self.max_sequences * self.max_in_flight


class ScheduledSequences(NamedTuple):
    """Some of a step's sequences, with an entry for each."""

    ids: Ints
    starts: Ints  # positions: the step runs known tokens from here, and then any draft
    ends: Ints
    num_logits: Ints  # after the last tokens; none in mid-prompt
    first_rows: Ints  # of the step's logits

    def select(self, mask: Bools) -> "ScheduledSequences":
        return ScheduledSequences(*(column[mask] for column in self))


class ImageSupply(Protocol):
    """Gets images ready for the model."""

    def prefetch(self, images: Iterable[ImageInput]) -> None: ...

    def problem(self, image: ImageInput, prompt: Sequence[int]) -> str | None:
        """Why this image cannot be run, if so. A failure inside a step would leave a wrong prefix in the KV cache."""

    def clear(self) -> None: ...


class LogitsConsumer(Protocol):
    """One way of using logits: sampling, beam search, scoring."""

    def launch(self, work: ScheduledSequences, logits: "torch.Tensor") -> "torch.Tensor":
        """Queues the device's part, without waiting for it, and returns what the host will need."""

    def collect(self, work: ScheduledSequences, values: npt.NDArray[Any]) -> None:
        """Takes the result of `launch` on the host. Commits what was run, and extends, forks or ends the sequences."""


class StepBackoff:
    """Halves the step when memory runs out, and lets it grow back, since another program may have taken the memory."""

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

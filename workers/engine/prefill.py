"""Steps within a prompt: a chunk whose logits nobody reads, and a prompt that the model completes itself."""

from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from cachelib.transfer import upload
from workers.engine.scheduler import Scheduler
from workers.engine.step import ScheduledSequences
from workers.protocol.requests import DetectedPrefix


class Prefill:
    def __init__(self, scheduler: Scheduler) -> None:
        self._cache = scheduler.cache

    def launch(self, work: ScheduledSequences, logits: torch.Tensor) -> torch.Tensor:
        """The result is empty, but waiting for it keeps the host from running ahead of the device."""
        return logits.new_empty(0, dtype=torch.float32)

    def collect(self, work: ScheduledSequences, values: npt.NDArray[Any]) -> None:
        self._cache.commit(work.ids, work.ends - work.starts)


class PrefixDetection:
    """Ends a prompt with the likeliest of some tokens: Whisper's language."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._cache, self._sequences = scheduler.cache, scheduler.sequences

    def launch(self, work: ScheduledSequences, logits: torch.Tensor) -> torch.Tensor:
        choices = [self._detected_prefix(sequence_id).choices for sequence_id in work.ids.tolist()]
        widest = max(map(len, choices))
        tokens = upload(np.stack([np.resize(options, widest) for options in choices]), logits.device)
        scores = logits[upload(work.first_rows[:, None], logits.device), tokens]
        return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]

    def collect(self, work: ScheduledSequences, values: npt.NDArray[Any]) -> None:
        self._cache.commit(work.ids, work.ends - work.starts)
        for sequence_id, token in zip(work.ids.tolist(), values.tolist(), strict=True):
            sequence = self._sequences[sequence_id]
            group = sequence.group
            group.detected_tokens = (token, *self._detected_prefix(sequence_id).rest)
            group.request = replace(
                group.request, prompt=[*group.request.prompt, *group.detected_tokens], detected_prefix=None
            )
            self._sequences.tokens.extend(sequence_id, group.detected_tokens)
            self._sequences.configure(sequence)

    def _detected_prefix(self, sequence_id: int) -> DetectedPrefix:
        detected_prefix = self._sequences[sequence_id].group.request.detected_prefix
        assert detected_prefix
        return detected_prefix

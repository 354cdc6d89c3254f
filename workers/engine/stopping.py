"""Decides when a sequence is finished, and what its text is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np

from cachelib.arrays import Bools, Ints
from workers.messages import Decoding, RowError, Sample
from workers.sequence import SequenceGroup

Detokenize = Callable[[list[int]], str]  # leaves out special tokens

# Characters at the start of a decoded tail that may differ from the whole text's: the remains of
# a split character, or a dropped space.
UNRELIABLE_CHARACTERS = 4
NO_VALID_TOKEN = RowError(
    "worker",
    "no token could be chosen: the logits overflowed (try model.dtype: bfloat16 or float32), "
    "or the decoding settings rule out every token",
)


class Stops:
    """A table by token, for all requests together, leaves few picks that `finish_reason` has to look at."""

    def __init__(self, detokenize: Detokenize, vocabulary_size: int) -> None:
        self._detokenize = detokenize
        self._last_characters: set[str] = set()  # of all stop strings
        self._may_end_a_stop = np.ones(vocabulary_size, np.bool_)  # cleared as tokens are seen not to

    def watch(self, decoding: Decoding) -> None:
        if new_characters := {stop[-1] for stop in decoding.stop} - self._last_characters:
            self._last_characters |= new_characters
            self._may_end_a_stop[:] = True

    def may_end_a_stop(self, tokens: Ints) -> Bools:
        """False where the token is sure to complete no stop string."""
        return self._may_end_a_stop[tokens]

    def finish_reason(self, group: SequenceGroup, answer: Ints) -> Literal["stop", "length"] | None:
        """Ask about the tokens in order, so that nothing is kept beyond a stop."""
        decoding, is_last = group.decoding, group.prompt_length + len(answer) == group.max_length
        if answer.item(-1) in decoding.format.end_tokens:
            return "stop"
        if decoding.stop and (is_last or self._has_stop_in_tail(decoding.stop, answer)):
            text = self._detokenize(answer.tolist())
            if any(stop in text for stop in decoding.stop):
                return "stop"
        return "length" if is_last else None

    def _has_stop_in_tail(self, stops: tuple[str, ...], answer: Ints) -> bool:
        """Looks only at the tail that a stop string ending in the newest token could span."""
        token = answer.item(-1)
        if not self._may_end_a_stop[token]:
            return False
        newest = self._detokenize([token])
        # Alone, a token may lose a leading space, or show only part of a character.
        if newest and "\ufffd" not in newest and self._last_characters.isdisjoint(f" {newest}"):
            self._may_end_a_stop[token] = False
            return False
        count = needed = max(map(len, stops)) + len(newest) + UNRELIABLE_CHARACTERS
        while True:
            tail = self._detokenize(answer[-count:].tolist())
            if len(tail) >= needed or count >= len(answer):
                return any(stop in tail for stop in stops)
            count *= 2


def with_text(sample: Sample, decoding: Decoding, detokenize: Detokenize) -> Sample:
    text = detokenize(sample.tokens[:-1] if sample.tokens[-1] in decoding.format.end_tokens else sample.tokens)
    stop_at = min((index for stop in decoding.stop if (index := text.find(stop)) >= 0), default=None)
    return replace(sample, text=text[:stop_at])

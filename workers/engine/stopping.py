"""Decides when a sequence is finished, and what its text is."""

from collections.abc import Callable
from typing import Literal

from workers.engine.sequence import Sequence
from workers.messages import RowError, Sample

Detokenize = Callable[[list[int]], str]  # leaves out special tokens

# Characters at the start of a decoded tail that may differ from the whole text's: the remains of
# a split character, or a dropped space.
UNRELIABLE_CHARACTERS = 4
NO_VALID_TOKEN = RowError(
    "worker",
    "no token could be chosen: the logits overflowed (try model.dtype: bfloat16 or float32), "
    "or the decoding settings rule out every token",
)


def finished_sample(sequence: Sequence, detokenize: Detokenize) -> Sample | None:
    """Call after every new token, so that nothing is kept beyond a stop."""
    decoding = sequence.row.decoding
    ended = sequence.tokens[-1] in decoding.format.end_tokens
    is_last = ended or sequence.num_remaining == 0
    if not is_last and not (decoding.stop and _may_stop(sequence, detokenize)):
        return None

    generated = sequence.generated
    text = detokenize(generated[:-1] if ended else generated)
    stop_at = min((index for stop in decoding.stop if (index := text.find(stop)) >= 0), default=None)
    if stop_at is None and not is_last:
        return None
    reason: Literal["stop", "length"] = "stop" if ended or stop_at is not None else "length"
    return Sample(text[:stop_at], generated, reason, list(sequence.logprobs) if decoding.logprobs else None)


def _may_stop(sequence: Sequence, detokenize: Detokenize) -> bool:
    """Looks only at the tail that a stop string ending in the newest token could span."""
    stops = sequence.row.decoding.stop
    needed = max(map(len, stops)) + len(detokenize(sequence.tokens[-1:])) + UNRELIABLE_CHARACTERS
    count = needed
    while True:
        tail = detokenize(sequence.tokens[-min(count, sequence.num_generated) :])
        if len(tail) >= needed or count >= sequence.num_generated:
            return any(stop in tail for stop in stops)
        count *= 2

"""Decides when a sequence is finished, and what its text is."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from workers.engine.sequence import Sequence
from workers.messages import Decoding, RowError, Sample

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
    """Call after every new token, so that nothing is kept beyond a stop. `with_text` adds the text."""
    decoding = sequence.row.decoding
    is_stopped = sequence.tokens[-1] in decoding.format.end_tokens
    is_last = sequence.num_remaining == 0
    if decoding.stop and not is_stopped and (is_last or _may_stop(sequence, detokenize)):
        text = detokenize(sequence.generated)
        is_stopped = any(stop in text for stop in decoding.stop)
    if not (is_stopped or is_last):
        return None
    logprobs = list(sequence.logprobs) if decoding.logprobs else None
    return Sample("", sequence.generated, "stop" if is_stopped else "length", logprobs)


def with_text(sample: Sample, decoding: Decoding, detokenize: Detokenize) -> Sample:
    text = detokenize(sample.tokens[:-1] if sample.tokens[-1] in decoding.format.end_tokens else sample.tokens)
    stop_at = min((index for stop in decoding.stop if (index := text.find(stop)) >= 0), default=None)
    return replace(sample, text=text[:stop_at])


@lru_cache(maxsize=1 << 16)
def _text_of(token: int, detokenize: Detokenize) -> str:
    return detokenize([token])


def _may_stop(sequence: Sequence, detokenize: Detokenize) -> bool:
    """Looks only at the tail that a stop string ending in the newest token could span."""
    stops, newest = sequence.row.decoding.stop, _text_of(sequence.tokens[-1], detokenize)
    # Alone, a token may lose a leading space, or show only part of a character.
    if newest and "\ufffd" not in newest and not any(stop[-1] in f" {newest}" for stop in stops):
        return False
    needed = max(map(len, stops)) + len(newest) + UNRELIABLE_CHARACTERS
    count = needed
    while True:
        tail = detokenize(sequence.tokens[-min(count, sequence.num_generated) :])
        if len(tail) >= needed or count >= sequence.num_generated:
            return any(stop in tail for stop in stops)
        count *= 2

"""Follows a sequence through its reasoning to its answer. Delimiters are found in the text, however tokenised."""

import re
from functools import partial

from cachelib.arrays import Ints
from workers.engine.detokenizer import Detokenizer, Endings
from workers.protocol.requests import Request, Thinking
from workers.sequence import ANSWERING, BETWEEN, NO_REASONING, ReasoningState, first_reasoning_state, opened_reasoning

GAP = re.compile(r"\s*\n|\s*")  # before an answer, whose first line keeps its indentation


class ReasoningReader:
    def __init__(self, detokenize: Detokenizer, vocabulary_size: int) -> None:
        self.closings = Endings(vocabulary_size)
        self._decode = partial(detokenize, continues=True, keep_special=True)

    def advanced(self, thinking: Thinking | None, thought: ReasoningState, tokens: Ints) -> ReasoningState:
        """The state after the newest of the generated tokens, given the one before it."""
        if thinking is None or thought.phase == ANSWERING:
            return thought
        if thought.phase == BETWEEN:
            return self._decided(thinking, thought, tokens)
        if len(tokens) == thought.forced_end:
            phase = BETWEEN if thinking.answer_lead is None else ANSWERING
            return thought._replace(phase=phase, answer_start=len(tokens))
        closing, so_far = thinking.markers.closing, tokens[thought.start :]
        if len(tokens) <= thought.end and self.closings.is_in_tail((closing,), so_far, self._decode):
            return self._closed(thinking, thought, tokens)
        return thought

    def read(self, request: Request, tokens: Ints) -> ReasoningState:
        """The state after all of these generated tokens."""
        thought = first_reasoning_state(request)
        if request.thinking:
            self.closings.watch([request.thinking.markers.closing])
            for length in range(1, len(tokens) + 1):
                thought = self.advanced(request.thinking, thought, tokens[:length])
        return thought

    def _closed(self, thinking: Thinking, thought: ReasoningState, tokens: Ints) -> ReasoningState:
        end, lead = len(tokens), thinking.answer_lead
        if lead is not None:
            return ReasoningState(ANSWERING, thought.start, end, lead, end + len(lead))
        closing = thinking.markers.closing
        # The token that completes the marker may begin the answer.
        rest = self._decode(tokens[-len(closing.encode()) :].tolist()).rpartition(closing)[2]
        return ReasoningState(BETWEEN, thought.start, end, (), *self._place_of(rest, tokens))

    def _decided(self, thinking: Thinking, thought: ReasoningState, tokens: Ints) -> ReasoningState:
        """Stays between until the text shows whether a thought or the answer follows."""
        markers = thinking.markers
        text = self._decode(tokens[thought.answer_start :].tolist())[thought.num_skipped_characters :]
        message = text.lstrip().removeprefix(markers.separator)
        if message.startswith(markers.opening) and not thought.forced:
            return opened_reasoning(thinking, len(tokens) if thought.start is None else thought.start, len(tokens))
        if any(marker.startswith(message) for marker in (markers.separator, markers.opening, markers.answer_header)):
            return thought
        if markers.answer_header and message.startswith(markers.answer_header):
            text = message.removeprefix(markers.answer_header)
        elif thought.start is None:
            return NO_REASONING
        if not text.strip():
            return thought
        answer_start, num_skipped = self._place_of(GAP.sub("", text, count=1), tokens)
        return thought._replace(phase=ANSWERING, answer_start=answer_start, num_skipped_characters=num_skipped)

    def _place_of(self, ending: str, tokens: Ints) -> tuple[int, int]:
        """The token in which this end of the text begins, and that token's characters before it."""
        start, length = len(tokens), 0
        while length < len(ending) and start > 0:
            start -= 1
            length = len(self._decode(tokens[start:].tolist()))
        return start, length - len(ending)


def answer_start_of(thought: ReasoningState, num_tokens: int, is_cut_off: bool) -> int | None:
    """Of a finished sequence: None if it has not got as far as its answer."""
    if thought.start is None:
        return thought.answer_start
    if thought.phase != ANSWERING or (is_cut_off and num_tokens <= thought.answer_start):
        return None
    return thought.answer_start


def reasoning_text(thinking: Thinking, tokens: list[int], detokenize: Detokenizer, keep_special: bool) -> str | None:
    """`tokens` are those before the answer."""
    markers = thinking.markers
    text = detokenize(tokens, continues=True, keep_special=keep_special, naming=(markers.opening, markers.closing))
    if thinking.is_open:
        text = markers.opening + text
    thoughts = re.findall(rf"{re.escape(markers.opening)}(.*?)(?:{re.escape(markers.closing)}|\Z)", text, re.DOTALL)
    return "\n\n".join(map(str.strip, thoughts)).strip() or None

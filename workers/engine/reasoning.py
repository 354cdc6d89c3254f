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

    def advanced(self, thinking: Thinking | None, state: ReasoningState, tokens: Ints) -> ReasoningState:
        """The state after the newest of the generated tokens, given the one before it."""
        if thinking is None or state.phase == ANSWERING:
            return state
        if state.phase == BETWEEN:
            return self._decided(thinking, state, tokens)
        if len(tokens) == state.forced_end:
            phase = BETWEEN if thinking.answer_lead is None else ANSWERING
            return state._replace(phase=phase, answer_start=len(tokens))
        closing, so_far = thinking.delimiters.closing, tokens[state.start :]
        if len(tokens) <= state.end and self.closings.is_in_tail((closing,), so_far, self._decode):
            return self._closed(thinking, state, tokens)
        return state

    def read(self, request: Request, tokens: Ints) -> ReasoningState:
        """The state after all of these generated tokens."""
        state = first_reasoning_state(request)
        if request.thinking:
            self.closings.watch([request.thinking.delimiters.closing])
            for length in range(1, len(tokens) + 1):
                state = self.advanced(request.thinking, state, tokens[:length])
        return state

    def _closed(self, thinking: Thinking, state: ReasoningState, tokens: Ints) -> ReasoningState:
        end, lead = len(tokens), thinking.answer_lead
        if lead is not None:
            return ReasoningState(ANSWERING, state.start, end, lead, end + len(lead))
        closing = thinking.delimiters.closing
        # The token that completes the delimiter may begin the answer.
        rest = self._decode(tokens[-len(closing.encode()) :].tolist()).rpartition(closing)[2]
        return ReasoningState(BETWEEN, state.start, end, (), *self._place_of(rest, tokens))

    def _decided(self, thinking: Thinking, state: ReasoningState, tokens: Ints) -> ReasoningState:
        """The phase stays BETWEEN until the text shows whether reasoning or the answer follows."""
        delimiters = thinking.delimiters
        text = self._decode(tokens[state.answer_start :].tolist())[state.num_skipped_characters :]
        message = text.lstrip().removeprefix(delimiters.separator)
        if message.startswith(delimiters.opening) and not state.forced:
            return opened_reasoning(thinking, len(tokens) if state.start is None else state.start, len(tokens))
        possible = delimiters.separator, delimiters.opening, delimiters.answer_header
        if any(delimiter.startswith(message) for delimiter in possible):
            return state
        if delimiters.answer_header and message.startswith(delimiters.answer_header):
            text = message.removeprefix(delimiters.answer_header)
        elif state.start is None:
            return NO_REASONING
        if not text.strip():
            return state
        answer_start, num_skipped = self._place_of(GAP.sub("", text, count=1), tokens)
        return state._replace(phase=ANSWERING, answer_start=answer_start, num_skipped_characters=num_skipped)

    def _place_of(self, ending: str, tokens: Ints) -> tuple[int, int]:
        """The index of the token in which `ending` begins, and how many of that token's characters precede it."""
        start, length = len(tokens), 0
        while length < len(ending) and start > 0:
            start -= 1
            length = len(self._decode(tokens[start:].tolist()))
        return start, length - len(ending)


def answer_start_of(state: ReasoningState, num_tokens: int, is_cut_off: bool) -> int | None:
    """Where a finished sequence's answer starts, or None if it ended before that."""
    if state.start is None:
        return state.answer_start
    if state.phase != ANSWERING or (is_cut_off and num_tokens <= state.answer_start):
        return None
    return state.answer_start


def reasoning_text(thinking: Thinking, tokens: list[int], detokenize: Detokenizer, keep_special: bool) -> str | None:
    """`tokens` are those before the answer."""
    opening, closing = thinking.delimiters.opening, thinking.delimiters.closing
    text = detokenize(tokens, continues=True, keep_special=keep_special, naming=(opening, closing))
    if thinking.is_open:
        text = opening + text
    passages = re.findall(rf"{re.escape(opening)}(.*?)(?:{re.escape(closing)}|\Z)", text, re.DOTALL)
    return "\n\n".join(map(str.strip, passages)).strip() or None

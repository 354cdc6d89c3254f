"""Decides when a sequence is finished, and what its text is."""

from dataclasses import replace
from functools import partial

from cachelib.arrays import Ints
from workers.engine.detokenizer import Detokenizer, Endings
from workers.engine.reasoning import ReasoningReader, answer_start_of, reasoning_text
from workers.protocol.requests import FinishReason, Request, RowError, Sample
from workers.sequence import ANSWERING, ReasoningState, Sequence, SequenceGroup

NO_VALID_TOKEN = RowError(
    "worker",
    "no token could be chosen: the logits overflowed (try model.dtype: bfloat16 or float32), "
    "or the decoding settings rule out every token",
)


class Stops:
    def __init__(self, detokenize: Detokenizer, vocabulary_size: int) -> None:
        self._detokenize = detokenize
        self.strings, self.reasoning_reader = Endings(vocabulary_size), ReasoningReader(detokenize, vocabulary_size)

    def watch(self, request: Request) -> None:
        self.strings.watch(request.decoding.stop)
        if request.thinking:
            self.reasoning_reader.closings.watch([request.thinking.delimiters.closing])

    def after(
        self, group: SequenceGroup, before: ReasoningState, tokens: Ints
    ) -> tuple[ReasoningState, FinishReason | None]:
        """Returns the reasoning state after the newest generated token, and the finish reason if it is the last.

        Ask about the tokens in order, so that nothing is kept beyond a stop.
        """
        decoding, is_last = group.decoding, group.prompt_length + len(tokens) == group.max_length
        state = self.reasoning_reader.advanced(group.request.thinking, before, tokens)
        if tokens.item(-1) in decoding.format.end_tokens:
            return state, "stop"
        if decoding.stop and state.phase == ANSWERING and len(answer := tokens[state.answer_start :]):
            decode = partial(
                self._detokenize, continues=True, keep_special=decoding.keep_special_tokens, naming=decoding.stop
            )
            may_have_stop = (
                is_last or before.phase != ANSWERING or self.strings.is_in_tail(decoding.stop, answer, decode)
            )
            if may_have_stop and self.has_stop_string(group.request, state, tokens):
                return state, "stop"
        return state, "length" if is_last else None

    def has_stop_string(self, request: Request, state: ReasoningState, tokens: Ints) -> bool:
        """Searches the whole answer, and not the reasoning."""
        if state.phase != ANSWERING:
            return False
        answer = tokens[state.answer_start :].tolist()
        text = _answer_text(request, answer, state.num_skipped_characters, self._detokenize)
        return any(stop in text for stop in request.decoding.stop)


def sample_of(sequence: Sequence, tokens: Ints, reason: FinishReason, state: ReasoningState) -> Sample:
    """A sample without text. It shares the sequence's lists of log-probabilities, which may get one more entry."""
    decoding = sequence.group.decoding
    return Sample(
        "",
        tokens.tolist(),
        reason,
        sequence.logprobs if decoding.logprobs else None,
        sequence.top_logprobs if decoding.top_logprobs else None,
        answer_start=answer_start_of(state, len(tokens), reason == "length"),
        num_skipped_characters=state.num_skipped_characters,
    )


def with_text(sample: Sample, request: Request, detokenize: Detokenizer) -> Sample:
    decoding, start, num_skipped = request.decoding, sample.answer_start, sample.num_skipped_characters
    tokens = sample.tokens[:-1] if sample.tokens[-1] in decoding.format.end_tokens else sample.tokens
    text, reasoning = "", None
    if start is not None:
        text = _answer_text(request, tokens[start:], num_skipped, detokenize)
        text = text[: min((index for stop in decoding.stop if (index := text.find(stop)) >= 0), default=None)]
        tokens = tokens[: start + 1 if num_skipped else start]
    if request.thinking:
        reasoning = reasoning_text(request.thinking, tokens, detokenize, decoding.keep_special_tokens)
    return replace(sample, text=text, reasoning=reasoning)


def _answer_text(request: Request, tokens: list[int], num_skipped: int, detokenize: Detokenizer) -> str:
    decoding = request.decoding
    continues = num_skipped > 0 or (decoding.leading_space and detokenize.has_text(request.prompt))
    text = detokenize(tokens, continues=continues, keep_special=decoding.keep_special_tokens, naming=decoding.stop)
    return text[num_skipped:]

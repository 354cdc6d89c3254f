"""Prompt lookup: drafts what followed the last few tokens where they occurred before. It needs no model."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from cachelib.arrays import Ints
from cachelib.tokens import TOKEN_BYTES
from workers.protocol.requests import EncoderInput

MATCH_LENGTHS = (8, 4, 2)  # the longer the match, the likelier its continuation
EARLIER_TOKENS = 1 << 15
BORDER = -1  # between earlier answers


class Found(NamedTuple):
    match_length: int
    tokens: list[int]


class Lookup:
    """Searches bytes, which takes microseconds and needs no index to be kept up while nothing is drafted."""

    def __init__(self) -> None:
        self._earlier = bytearray()

    def remember(self, answers: Iterable[list[int]]) -> None:
        for answer in answers:
            self._earlier += array("i", [*answer, BORDER])
        del self._earlier[: -EARLIER_TOKENS * TOKEN_BYTES]

    def find(
        self, known: Ints, encoder_input: EncoderInput | None, match_lengths: Iterable[int], count: int
    ) -> Found | None:
        """Up to `count` tokens: from the row's own tokens, its encoder's, or earlier rows' answers."""
        history = known.tobytes()
        encoder_tokens = encoder_input.key if encoder_input and isinstance(encoder_input.data, array) else b""
        texts = (history, encoder_tokens, self._earlier)
        for length in match_lengths:
            for text in texts if length <= len(known) else ():
                if tokens := _following(text, history[-length * TOKEN_BYTES :], count):
                    return Found(length, tokens)
        return None


def _following(text: bytes | bytearray, ending: bytes, count: int) -> list[int]:
    """The tokens after the last occurrence of `ending` that is not at the end of the text."""
    start = text.rfind(ending, 0, len(text) - TOKEN_BYTES)
    while start > 0 and start % TOKEN_BYTES:
        start = text.rfind(ending, 0, start + len(ending) - 1)
    if start < 0:
        return []
    tokens = array("i", text[start + len(ending) : start + len(ending) + count * TOKEN_BYTES]).tolist()
    return tokens[: tokens.index(BORDER)] if BORDER in tokens else tokens

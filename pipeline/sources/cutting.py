"""Cuts a text into pieces of at most so many tokens.

The tokenizer says how many characters fit, and semantic-text-splitter finds the best end among them. Each piece looks
only at the text near it, so the time is linear, and a piece depends on nothing before its start.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from semantic_text_splitter import TextSplitter

FULL = 0.97  # a text with this share of the allowed tokens is taken as the most that fits
SHORT = 0.25  # a piece below this share of what fits, such as a heading, takes in more text
LOOKAHEAD = 100  # characters, which show whether the text ends a sentence at the limit
SENTENCE_END = re.compile(r"""[.!?]["')\]\u2019\u201d]*\s+(?=[^\sa-z])|[\u3002\uff01\uff1f]\s*""")
WORD_START = re.compile(r"\s(?=\S)")
LINE_BREAKS = re.compile(r"(?:\r?\n[ \t]*)+")
LAST_END = re.compile(r"""[.!?\u3002\uff01\uff1f\n]["')\]\u2019\u201d]*\s*$""")


@dataclass(frozen=True)
class Cutter:
    count_tokens: Callable[[str], int]
    tokens: int
    overlap: int

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """The spans cover every character. Each begins and ends after the one before. An empty text has one span."""
        start, end = 0, self._end(text, 0, 0)
        yield start, end
        while end < len(text):
            start, done = self._overlap_start(text, start, end), end
            if (end := self._end(text, start, done)) == done:  # the overlap leaves no room
                start, end = done, self._end(text, done, done)
            yield start, end

    def _end(self, text: str, start: int, done: int) -> int:
        """The end of the piece that begins at `start`, and whose new text begins at `done`."""
        limit = start + self._fitting(lambda size: text[start : start + size], len(text) - start, self.tokens)
        if limit == len(text):
            return limit
        while limit > done:
            end = _best_end(text, done, limit)
            if self.count_tokens(text[start:end]) <= self.tokens:
                return end
            limit = end - 1  # a word's start may have more tokens than the word
        return done + 1 if start == done else done

    def _overlap_start(self, text: str, start: int, end: int) -> int:
        """The overlap starts at a sentence if that keeps half of it, and otherwise at a word."""
        if not self.overlap:
            return end
        size = self._fitting(lambda size: text[end - size : end], end - start - 1, self.overlap)
        before = end - size - 1
        found = SENTENCE_END.search(text, before, end - size // 2) or WORD_START.search(text, before, end)
        return found.end() if found else end - size

    def _fitting(self, take: Callable[[int], str], available: int, tokens: int) -> int:
        """About the most characters that have no more than `tokens`."""
        fits, too_many, size = 0, available + 1, tokens
        while fits + 1 < too_many:
            size = min(max(size, fits + 1), too_many - 1)
            count = self.count_tokens(take(size))
            if count > tokens:
                too_many = size
            elif count >= FULL * tokens:
                rest_fits = size < available < 2 * size and self.count_tokens(take(available)) <= tokens
                return available if rest_fits else size
            else:
                fits = size
            # Aims by proportion, but always gains a share of what is unknown, since tokens may be spread unevenly.
            size = int(size * (1 + FULL) / 2 * tokens / max(count, 1))
            if too_many > available:
                size = min(max(size, fits + fits // 8), 8 * fits)
            else:
                size = min(max(size, fits + (too_many - fits) // 8), too_many - (too_many - fits) // 32)
        return fits


def _best_end(text: str, start: int, limit: int) -> int:
    """The end of a paragraph if there is one, or else that of a sentence, a line, a word or a character."""
    room, window = limit - start, text[start : limit + LOOKAHEAD]
    if SENTENCE_END.search(window, room // 2, room + 1):  # in prose, a lone line break only wraps the text
        window = LINE_BREAKS.sub(lambda match: match[0] if match[0].count("\n") > 1 else " " * len(match[0]), window)
    size = _first_piece(window, room)
    while size < SHORT * room:
        longer = size + _first_piece(window[size:], room - size)
        if not window[:size].isspace() and not LAST_END.search(window, max(longer - LOOKAHEAD, 0), longer):
            break
        size = longer
    return start + size


def _first_piece(text: str, size: int) -> int:
    return len(TextSplitter(size, trim=False).chunks(text)[0])

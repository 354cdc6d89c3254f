"""Writes a call's grammar in llguidance's dialect of Lark, and reads the fixed text around its name and values."""

import json
import re
from functools import lru_cache
from itertools import takewhile
from typing import Any

from llguidance import regex_to_lark

from pipeline.prompts.tokens import any_of
from workers.protocol.requests import Grammar
from workers.sampling.grammar import JSON_OPTIONS

TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
PIECE = re.compile(rf"{TAG.pattern}|<?\w+|.", re.DOTALL)


class LarkWriter:
    """Each method returns an expression for use in later rules."""

    def __init__(self, added_tokens: dict[str, int]) -> None:
        self._added_tokens, self._added_pattern = added_tokens, any_of(added_tokens)
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        """An added token can only be named by its id: to llguidance it has no text."""
        parts = [part for part in self._added_pattern.split(text) if part]
        written = [f"<[{self._added_tokens[part]}]>" if part in self._added_tokens else _quoted(part) for part in parts]
        return " ".join(written) or '""'

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}")

    def grammar(self, grammar: Grammar) -> str:
        if grammar.kind == "json":
            return self.json(json.loads(grammar.source))
        return f"/{regex_to_lark(grammar.source, '')}/"

    def text_until(self, end: str, min_length: int, max_length: int | None) -> str:
        """Free text, and then `end`. The white space that `end` begins with may be left out."""
        gap, marker = end[: -len(end.lstrip())], end.strip()
        text = f"/(?s:.{{{min_length},{'' if max_length is None else max_length}}})/"
        if gap:
            text += f" {_quoted(gap)}" if min_length else f" {_quoted(gap)}?"
        before_token = self._added_pattern.split(marker)[0]
        if before_token:
            head = self.rule(self._terminal(f"{text} {_quoted(before_token)}"), "[lazy]")
        else:
            head = self._terminal(text)
        return f"{head} {self.literal(end[len(gap + before_token) :])}"

    def _terminal(self, body: str) -> str:
        name = f"TERMINAL_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def common_start(first: str, second: str) -> str:
    return "".join(_common(PIECE.findall(first), PIECE.findall(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_common(PIECE.findall(first)[::-1], PIECE.findall(second)[::-1])))


def _common(first: list[str], second: list[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


@lru_cache(256)
def loosely(markup: str) -> re.Pattern[str]:
    """Matches it with any white space before and between its pieces: models are not exact about that."""
    return re.compile("".join(rf"\s*{re.escape(piece)}" for piece in PIECE.findall(markup) if piece.strip()))


def skip(markup: str, text: str, start: int) -> int:
    """Where it ends. Raises `ValueError` if it is not there."""
    if found := loosely(markup).match(text, start):
        return found.end()
    raise unexpected(repr(markup.strip()), text, start)


def unexpected(wanted: str, text: str, start: int) -> ValueError:
    rest = text[start:].strip()
    return ValueError(f"expected {wanted}, not {repr(rest[:20]) if rest else 'the end'}")

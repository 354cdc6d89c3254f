"""The fixed text around a call's name and values, taken as pieces: tags, words and single characters."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
PIECE = re.compile(rf"{TAG.pattern}|<?\w+|.", re.DOTALL)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """With a group, so that `split` keeps them."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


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

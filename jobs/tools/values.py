"""Reads one value out of a longer text. Each function returns it with its end, or raises `ValueError`."""

import ast
import json
import re
from typing import Any

WORDS = {"True": "true", "False": "false", "None": "null"}
DEPTHS = {"[": 1, "{": 1, "]": -1, "}": -1}
TOKENS = r"""(?P<python>'(?:\\.|[^'\\])*')|"(?:\\.|[^"\\])*"|(?P<key>[\w.$-]+)(?=\s*:)|[\w.+-]+|\S"""
_DECODER = json.JSONDecoder(strict=False)  # a line break inside a string can mean only one thing


def read_json(text: str, start: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, len(text) - len(text[start:].lstrip()))


def read_literal(text: str, start: int, quote: str = "") -> tuple[Any, int]:
    """JSON, or what templates write in its place: Python's literals, bare keys, and raw strings within `quote`."""
    raw_string = rf"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}" if quote else "(?P<raw>(?!))"
    parts, depth = [], 0
    for token in re.compile(f"{raw_string}|{TOKENS}", re.DOTALL).finditer(text, start):
        parts.append(_as_json(token))
        depth += DEPTHS.get(token[0], 0)
        if depth <= 0:
            return _DECODER.decode(" ".join(parts)), token.end()
    raise ValueError("a value is not complete")


def _as_json(token: re.Match[str]) -> str:
    if token.lastgroup in ("raw", "key"):
        return json.dumps(token[token.lastgroup])
    if token.lastgroup == "python":
        try:
            return json.dumps(ast.literal_eval(token[0].replace("\n", "\\n")))
        except SyntaxError as error:
            raise ValueError(error.msg) from None
    return WORDS.get(token[0], token[0])

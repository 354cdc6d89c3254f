"""Keeps a query's constants, any of which may be a salt or a key, out of the output folder and of messages."""

import re
from collections.abc import Iterator
from itertools import pairwise

from pipeline.errors import without_credentials

HIDDEN = "***"
MIN_SECRET_CHARACTERS = 3  # hiding a shorter text wherever it occurs would garble a message
FILE_NAME = re.compile(r"'[^'?]*\.(csv|tsv|txt|jsonl?|ndjson|parquet|xlsx)(\.gz|\.zst)?(\?[^']*)?'", re.IGNORECASE)
LONG_NUMBER = re.compile(r"[\d_]{5}")
STRING = re.compile(r"(?s)\w?'(.*?)'?|(\$\w*\$)(.*?)(?:\2)?")  # it may lack its end


def without_secrets(query: str) -> str:
    """The query as it is recorded."""
    return without_credentials("".join(HIDDEN if is_secret else text for text, is_secret in _tokens(query)))


def secrets_in(query: str) -> list[str]:
    """As typed and as DuckDB reads them, the longest first."""
    typed = {_unquoted(text) for text, is_secret in _tokens(query) if is_secret}
    found = typed | {text.replace("''", "'") for text in typed}
    return sorted((text for text in found if len(text.strip()) >= MIN_SECRET_CHARACTERS), key=len, reverse=True)


def hiding_secrets(message: str, query: str) -> str:
    """DuckDB's excerpt of the query can begin within a secret, so that line is quoted again, whole."""
    lines = "".join(HIDDEN + "\n" * text.count("\n") if is_secret else text for text, is_secret in _tokens(query))
    cause, *excerpt = re.split(r"(?m)^LINE (\d+): .*", message, maxsplit=1)
    for secret in secrets_in(query):
        cause = cause.replace(secret, HIDDEN)
    quoted = lines.split("\n")[int(excerpt[0]) - 1 :][:1] if excerpt else []
    return cause + "".join(f"LINE {excerpt[0]}: {line}" for line in quoted)


def _tokens(query: str) -> Iterator[tuple[str, bool]]:
    """All of the text in pieces, each with whether it may be a secret."""
    from duckdb import token_type, tokenize  # prompt workers need not load DuckDB

    encoded = query.encode()  # DuckDB counts bytes
    for (start, kind), (end, _) in pairwise([(0, None), *tokenize(query), (len(encoded), None)]):
        text = encoded[start:end].decode()
        token = text.rstrip()
        if kind == token_type.string_const:
            yield token, not FILE_NAME.fullmatch(token)
        elif kind == token_type.numeric_const:
            yield token, bool(LONG_NUMBER.match(token.lstrip("0.")) or token.lower().startswith("0x"))
        else:
            yield token, kind == token_type.comment
        yield text[len(token) :], False


def _unquoted(token: str) -> str:
    string = STRING.fullmatch(token)
    return (string[1] or string[3] or "") if string else token

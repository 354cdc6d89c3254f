"""JSON Lines, JSON arrays and plain text. Strings stay strings: no dates are guessed."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError
from pipeline.files import File
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Source


def open_json(file: File, limit: int | None) -> Source:
    """Goes by content, since both layouts are saved under both extensions."""
    try:
        items = _as_document(file)
    except json.JSONDecodeError as error:
        raise JobError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}") from None
    if items is None:
        return open_records(file, partial(_json_lines, file), limit)
    return open_records(file, lambda: (_record(f"item {n}", item) for n, item in enumerate(items, 1)), limit)


def open_text(file: File, limit: int | None) -> Source:
    def parse() -> Iterator[Record]:
        return (Record(place, {"text": line}) for place, line in _lines(file))

    return open_records(file, parse, limit, pa.schema({"text": pa.string()}))


def _as_document(file: File) -> list[Any] | None:
    """The rows of a file that is one JSON value, or None for JSON Lines."""
    with file.open_text() as text:
        first = next((line for line in text if line.strip()), "")
        if not (first.lstrip().startswith("[") or first.strip() == "{"):
            return None
        rest = text.read()
    try:
        document = json.loads(first + rest)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.lineno == 2:  # JSON Lines whose first line is a list
            return None
        raise
    if isinstance(document, list):
        return document
    rows = next(iter(document.values())) if len(document) == 1 else None
    if isinstance(rows, list) and all(isinstance(row, dict) and "role" not in row for row in rows):
        return rows  # {"data": [rows]}, but not one row of chat messages
    return [document]


def _lines(file: File) -> Iterator[tuple[str, str]]:
    with file.open_text() as text:
        for number, line in enumerate(text, 1):
            if line.strip():
                yield f"line {number}", line.removesuffix("\n")


def _json_lines(file: File) -> Iterator[Record]:
    for place, line in _lines(file):
        try:
            value = json.loads(line.removeprefix("\ufeff"))  # joined files keep their byte-order marks
            if "\\ud" in line or "\\uD" in line:
                json.dumps(value, ensure_ascii=False).encode()  # Arrow cannot hold half a surrogate pair
        except json.JSONDecodeError as error:
            yield Record(place, {}, f"not valid JSON: {error.msg} (column {error.colno})")
        except (ValueError, RecursionError) as error:
            yield Record(place, {}, f"not valid JSON: {error}")
        else:
            yield _record(place, value)


def _record(place: str, value: Any) -> Record:
    return Record(place, value) if isinstance(value, dict) else Record(place, {}, "not a JSON object")

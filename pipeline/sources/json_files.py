"""JSON Lines, JSON arrays and plain text. Strings stay strings: no dates are guessed."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.json

from pipeline.errors import JobError
from pipeline.sources.limits import MAX_DEPTH, bounded_lines, is_too_deep
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Rows, Source
from pipeline.storage.files import File

BLOCK_CHARACTERS = 1 << 20
DECODER = json.JSONDecoder()
TOO_DEEP = f"nested over {MAX_DEPTH} deep; store the deep part as JSON text"
HALF_A_PAIR = re.compile("[\ud800-\udfff]")


def open_json(file: File, limit: int | None) -> Source:
    """Goes by content, since both layouts are saved under both extensions."""
    try:
        items = _as_document(file)
    except json.JSONDecodeError as error:
        raise JobError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise JobError(f"{file} is {TOO_DEEP}") from None
    if items is None:
        return open_records(file, partial(json_lines, file), limit, read_sound=partial(_read_with_arrow, file))
    records = [_record(f"item {number}", item, json.dumps(item)) for number, item in enumerate(items, 1)]
    return open_records(file, partial(iter, records), limit)


def open_text(file: File, limit: int | None) -> Source:
    def parse() -> Iterator[Record]:
        return (Record(place, {"text": line}, None, len(line)) for place, line in _lines(file))

    return open_records(file, parse, limit, pa.schema({"text": pa.string()}))


def _as_document(file: File) -> list[Any] | None:
    """The rows of a file that is one JSON value, or None for JSON Lines."""
    with file.open_text() as text:
        first = next((line for line in bounded_lines(text, file) if line.strip()), "")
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
        for number, line in enumerate(bounded_lines(text, file), 1):
            if line.strip():
                yield f"line {number}", line.removesuffix("\n")


def json_lines(file: File) -> Iterator[Record]:
    for place, line in _lines(file):
        try:
            value, end = DECODER.raw_decode(line) if line[0] == "{" else (None, 0)
            if end < len(line):  # the slower way also takes spaces, and the byte-order marks of joined files
                value = json.loads(line.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            yield Record(place, {}, f"not valid JSON: {error.msg} (column {error.colno})")
        except RecursionError:
            yield Record(place, {}, TOO_DEEP)
        except ValueError as error:
            yield Record(place, {}, f"not valid JSON: {error}")
        else:
            yield _record(place, value, line)


def _read_with_arrow(file: File, schema: pa.Schema) -> Iterator[Rows]:
    parsing = pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    with file.open_text() as text:
        while lines := text.readlines(BLOCK_CHARACTERS):
            block = "".join(lines).encode()
            try:
                reading = pa.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
                table = pa.json.read_json(pa.BufferReader(block), reading, parsing)
                table.validate()
            except pa.ArrowException:  # Python takes more, such as a key that is given twice
                table = pa.Table.from_pylist(
                    [json.loads(line.removeprefix("\ufeff")) for line in lines if line.strip()], schema
                )
            yield Rows(table)


def _record(place: str, value: Any, text: str) -> Record:
    """`text` is the value as JSON, which shows cheaply that most checks are not needed."""
    if not isinstance(value, dict):
        return Record(place, {}, "not a JSON object")
    if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(value):
        return Record(place, {}, TOO_DEEP)
    if ("\\ud" in text or "\\uD" in text) and HALF_A_PAIR.search(json.dumps(value, ensure_ascii=False)):
        return Record(place, {}, "holds half of a surrogate pair, which is no character")
    return Record(place, value, None, len(text))

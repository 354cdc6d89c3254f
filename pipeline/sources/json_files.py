"""JSON Lines, JSON documents and plain text. Strings stay strings: no dates are guessed."""

import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError
from pipeline.sources.json_layouts import rows_in
from pipeline.sources.limits import MAX_DEPTH, bounded_lines, is_too_deep
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Source
from pipeline.storage.files import File

DECODER = json.JSONDecoder()
TOO_DEEP = f"nested over {MAX_DEPTH} deep; store the deep part as JSON text"
ESCAPED_HALF = re.compile(r"\\u[dD]")
HALF_A_PAIR = re.compile("[\ud800-\udfff]")


def open_json(file: File, limit: int | None, is_table: bool | None) -> Source:
    """Goes by content, since both layouts are saved under both extensions. `is_table` is as in `rows_in`."""
    try:
        items = _document_rows(file, is_table)
    except JobError:
        raise
    except json.JSONDecodeError as error:
        raise JobError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise JobError(f"{file} is {TOO_DEEP}") from None
    except ValueError:
        raise JobError(f"{file} has a number of over {sys.get_int_max_str_digits():,} digits; quote it") from None
    if items is None:
        return open_records(file, partial(json_lines, file), limit)
    records = [_record(f"item {number}", item, json.dumps(item)) for number, item in enumerate(items, 1)]
    return open_records(file, partial(iter, records), limit)


def open_text(file: File, limit: int | None) -> Source:
    def parse() -> Iterator[Record]:
        return (Record(place, {"text": line}, None, len(line)) for place, line in _lines(file))

    return open_records(file, parse, limit, pa.schema({"text": pa.string()}))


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


def _document_rows(file: File, is_table: bool | None) -> list[Any] | None:
    """The rows of a file that is one JSON value, or None for JSON Lines."""
    first, *others = [line.strip() for _, line in islice(_lines(file), 2)] or [""]
    is_document = first.startswith("[") or first == "{" or (first.startswith("{") and first.endswith(("[", "{", ",")))
    is_one_object = first.startswith("{") and not others and is_table is not False
    if not is_document and not is_one_object:
        return None
    with file.open_text() as text:
        content = text.read().removeprefix("\ufeff")
    try:
        return rows_in(json.loads(content), file, is_table)
    except json.JSONDecodeError as error:
        starts_with_a_list = error.msg == "Extra data" and error.lineno == 2
        starts_with_a_cut_line = first.startswith("{") and first != "{" and is_table is False
        if starts_with_a_list or starts_with_a_cut_line:
            return None
        raise


def _lines(file: File) -> Iterator[tuple[str, str]]:
    with file.open_text() as text:
        for number, line in enumerate(bounded_lines(text, file), 1):
            if line and not line.isspace():
                yield f"line {number}", line.removesuffix("\n")


def _record(place: str, value: Any, text: str) -> Record:
    """`text` is the value as JSON, which shows cheaply that most checks are not needed."""
    if not isinstance(value, dict):
        return Record(place, {}, "not a JSON object")
    is_nested = "[" in text or text.rfind("{") > 0
    if is_nested and text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(value):
        return Record(place, {}, TOO_DEEP)
    if "\\" in text and ESCAPED_HALF.search(text) and HALF_A_PAIR.search(json.dumps(value, ensure_ascii=False)):
        return Record(place, {}, "holds half of a surrogate pair, which is no character")
    return Record(place, value, None, len(text))

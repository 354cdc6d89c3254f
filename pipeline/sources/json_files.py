"""JSON Lines, JSON documents and plain text. Strings stay strings: no dates are guessed."""

import io
import json
import logging
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.json

from pipeline.errors import JobError
from pipeline.sources.limits import MAX_DEPTH, MAX_LINE_CHARACTERS, bounded_lines, is_too_deep
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Source
from pipeline.storage.files import File

log = logging.getLogger("shardgen")

DECODER = json.JSONDecoder()
BLOCK_CHARACTERS = 1 << 18
FLAT_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}
TOO_DEEP = f"nested over {MAX_DEPTH} deep; store the deep part as JSON text"
ESCAPED_HALF = re.compile(r"\\u[dD]")
HALF_A_PAIR = re.compile("[\ud800-\udfff]")


def open_json(file: File, limit: int | None, is_table: bool | None) -> Source:
    """Tells JSON Lines from a document by content, since both go by both extensions. See `_rows_in` for `is_table`."""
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
        return open_records(file, partial(json_lines if limit is not None else _json_blocks, file), limit)
    records = [_record(f"item {number}", item, json.dumps(item)) for number, item in enumerate(items, 1)]
    return open_records(file, partial(iter, records), limit)


def open_text(file: File, limit: int | None) -> Source:
    def parse() -> Iterator[Record]:
        return (Record(place, {"text": line}, None, len(line)) for place, line in _lines(file))

    return open_records(file, parse, limit, pa.schema({"text": pa.string()}))


def json_lines(file: File) -> Iterator[Record]:
    return _records(_lines(file))


def _json_blocks(file: File) -> Iterator[Record | pa.Table]:
    """The same rows as `json_lines`. Arrow parses the blocks of lines on which it cannot differ from Python."""
    with file.open_text() as text:
        number = 1
        while block := text.read(BLOCK_CHARACTERS):
            block += "" if block.endswith("\n") else text.readline(MAX_LINE_CHARACTERS + 1)
            num_lines = block.count("\n") + (not block.endswith("\n"))
            if (table := _flat_table(block, num_lines)) is not None:
                yield table
            else:
                yield from _records(_lines_in(io.StringIO(block), file, number))
            number += num_lines


def _flat_table(block: str, num_lines: int) -> pa.Table | None:
    """None unless each line is one object with the first line's keys and types: text, integers or booleans."""
    is_whole = block.startswith("{") and block.endswith(("}", "}\n")) and len(block) <= MAX_LINE_CHARACTERS
    if not is_whole or block.count("}\n{") != num_lines - 1:
        return None
    try:
        schema = pa.schema({key: FLAT_TYPES[type(value)] for key, value in DECODER.raw_decode(block)[0].items()})
        content = block.encode()
        reading = pa.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        parsing = pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        (table := pa.json.read_json(pa.BufferReader(content), reading, parsing)).validate(full=True)
    except (KeyError, ValueError, RecursionError, pa.ArrowException):
        return None
    return table if len(table) == num_lines and schema and not any(each.null_count for each in table.columns) else None


def _records(lines: Iterator[tuple[str, str]]) -> Iterator[Record]:
    for place, line in lines:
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
        return _rows_in(json.loads(content), file, is_table)
    except json.JSONDecodeError as error:
        starts_with_a_list = error.msg == "Extra data" and error.lineno == 2
        starts_with_a_cut_line = first.startswith("{") and first != "{" and is_table is False
        if starts_with_a_list or starts_with_a_cut_line:
            return None
        raise


def _lines(file: File) -> Iterator[tuple[str, str]]:
    with file.open_text() as text:
        yield from _lines_in(text, file, 1)


def _lines_in(text: IO[str], file: File, first_number: int) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(bounded_lines(text, file, first_number), first_number):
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


def _rows_in(document: Any, name: object, is_table: bool | None) -> list[Any]:
    """`is_table` settles whether an object is a table or one row, where it could be either."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not document:
        return [document]
    lists = [key for key, value in document.items() if _is_list_of_rows(value)]
    if len(document) == 1 and lists:
        return list(document[lists[0]])
    if is_table is False:
        return [document]
    if (rows := _of_pandas(document)) is not None:
        return rows
    if (rows := _by_column(document)) is not None:
        if not is_table:
            raise JobError(
                f"{name} could be {len(rows):,} rows stored by column, or one row; "
                "set input.format to json for the first, or to jsonl for the second"
            )
        return rows
    if len(lists := [key for key in lists if document[key]]) == 1:
        if is_table:
            return list(document[lists[0]])
        # A job that wants the list's rows fails on their columns, so this is never a silent misreading.
        log.warning("%s is read as one row; for the rows in its '%s', set input.format=json", name, lists[0])
    return [document]


def _is_list_of_rows(value: Any) -> bool:
    """A list of chat messages is one row's value, and not a list of rows."""
    return isinstance(value, list) and all(isinstance(row, dict) and "role" not in row for row in value)


def _of_pandas(document: dict[str, Any]) -> list[Any] | None:
    """The rows of what `to_json` wrote with the `orient` table, split, index or columns."""
    data, columns = document.get("data"), document.get("columns")
    if document.keys() == {"schema", "data"} and isinstance(data, list):
        return data
    is_split = document.keys() - {"index"} == {"columns", "data"} and isinstance(data, list)
    if is_split and isinstance(columns, list) and data and all(_has_length(row, len(columns)) for row in data):
        return [dict(zip(map(str, columns), row, strict=True)) for row in data]
    if not all(isinstance(value, dict) for value in document.values()):
        return None
    if all(map(str.isdecimal, document)):
        return list(document.values())
    is_numbered = all(key.isdecimal() for column in document.values() for key in column)
    return _by_column(document) if is_numbered else None


def _by_column(document: dict[str, Any]) -> list[Any] | None:
    columns = list(document.values())
    first = columns[0]
    if first and all(isinstance(column, dict) and column.keys() == first.keys() for column in columns):
        return [{name: column[label] for name, column in document.items()} for label in first]
    if not isinstance(first, list) or not all(_has_length(column, len(first)) for column in columns):
        return None
    # One row of chat messages or of token ids has no list of texts.
    if not any(isinstance(value, str) for column in columns for value in column):
        return None
    return [dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True)]


def _has_length(value: Any, length: int) -> bool:
    return isinstance(value, list) and len(value) == length

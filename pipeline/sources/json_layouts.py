"""The rows in a file that is one JSON value: a list, a list in an object, or a table as pandas saves it."""

import logging
from typing import Any

from pipeline.errors import JobError

log = logging.getLogger("shardgen")


def rows_in(document: Any, name: object, is_table: bool | None) -> list[Any]:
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
    """Chat messages are one row's."""
    return isinstance(value, list) and all(isinstance(row, dict) and "role" not in row for row in value)


def _of_pandas(document: dict[str, Any]) -> list[Any] | None:
    """By `to_json`'s `orient`: table, split, index, and its default, columns."""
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

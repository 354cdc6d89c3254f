"""Finds the header among a table's first rows, and warns of rows that may be no data."""

import logging
import re
from collections import Counter
from typing import NamedTuple

import pyarrow as pa

log = logging.getLogger("shardgen")

SAMPLE_ROWS = 50
MAX_TITLE_ROWS = 10
COLUMN_NAME = re.compile(r"[a-z_][a-z0-9_]*")
NUMBER = re.compile(r"-?\d+(\.\d+)?")
TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class Line(NamedTuple):
    number: int  # of the line that the row starts on
    cells: list[str]


def without_titles(rows: list[Line]) -> list[Line]:
    """Titles fill the first cells of at most half the table's width, above a row that fills it with names."""
    if len(rows) > 1 and _heads_one_column(rows[0], rows[1]):
        return rows
    widths = [filled_width(cells) for _, cells in rows]
    for count, (_, cells) in enumerate(rows[:-1][: MAX_TITLE_ROWS + 1]):
        is_header = all(map(str.strip, cells[1 : widths[count]])) and not cells[-1].startswith(" ")
        usual, _ = Counter(len(cells) for _, cells in rows[count:]).most_common(1)[0]
        if count and is_header and len(cells) == usual and 2 * max(widths[:count]) <= widths[count]:
            return rows[count:]
    return rows


def filled_width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def names_in(header: list[str], name: object) -> list[str]:
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(header, 1)]
    # Neither keeps the name, so that a job which reads it is told, and does not get one of them by chance.
    repeated = [column for column, count in Counter(names).items() if count > 1]
    for column in repeated:
        log.warning("%s has several columns named '%s'; each gets its position, as in '%s_2'", name, column, column)
    return [f"{column}_{number}" if column in repeated else column for number, column in enumerate(names, 1)]


def warn_of_doubts(sample: list[Line], table: list[Line], name: object) -> None:
    """`table` is `sample` from its header on."""
    if len(table) < len(sample):
        message = "%s: taking line %d as the header, below a title; if it is not, set input.header_line"
        log.warning(message, name, table[0].number)
    if len(table) < 2:
        return
    header, first, *others = table
    columns = list(zip(*(cells for _, cells in table), strict=False))
    if numbers := [top for top, below, *_ in columns if _are_numbers([top, below])]:
        message = "%s: taking line %d as the header, though it holds %s; if it is a row, set input.column_names"
        log.warning(message, name, header.number, numbers[0])
    words = [cell for _, cell, *below in columns if cell.strip() and not _are_numbers([cell]) and _are_numbers(below)]
    if words and len(others) > 1:
        message = "%s: taking line %d as a row, though it has %r above numbers; if it is a header, set %s"
        log.warning(message, name, first.number, words[0], "input.header_line and, for other names, input.column_names")


def warn_of_total(last: Line, name: object) -> None:
    label = next(filter(str.strip, last.cells), "")
    if TOTAL.fullmatch(label.strip()) and not all(last.cells):
        log.warning("%s: taking line %d as a row; if it is a total, remove it or set input.limit", name, last.number)


def text_schema(names: list[str]) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


def _are_numbers(cells: list[str]) -> bool:
    return all(map(NUMBER.fullmatch, cells))


def _heads_one_column(first: Line, second: Line) -> bool:
    """`prompt` directly above `red;green` is a header, where `Colours` might be a title."""
    return len(first.cells) == 1 and second.number == first.number + 1 and bool(COLUMN_NAME.fullmatch(first.cells[0]))

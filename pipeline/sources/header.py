"""Finds the header among a table's first rows, and refuses to guess where it ends."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import pyarrow as pa

from pipeline.errors import JobError

log = logging.getLogger("shardgen")

SAMPLE_ROWS = 50
MAX_TITLE_ROWS = 10
MAX_HEADER_ROWS = 3  # as in the exports of Qualtrics
COLUMN_NAME = re.compile(r"[a-z_][a-z0-9_]*")
NUMBER = re.compile(r"-?\d+(\.\d+)?")
FORMATTED_NUMBER = re.compile(r"\W*\d|\\")  # such as $5, 1,000, 3/4 or one in LaTeX
MISSING = re.compile(r"#.+|n/?a|nan|-?inf(inity)?|null|none|unknown|[-?.]+", re.IGNORECASE)


class Line(NamedTuple):
    number: int  # of the line that the row starts on
    cells: list[str]


def without_titles(rows: list[Line]) -> list[Line]:
    """A title fills at most half of the table's width, and stands above a row that has a name in every column."""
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


def check_header(sample: list[Line], table: list[Line], name: object) -> None:
    """`table` is `sample` from its header on. Raises `JobError` if the header may go on below its first line."""
    if len(table) < len(sample):
        message = "%s: taking line %d as the header, below a title; if it is not, set input.header_line"
        log.warning(message, name, table[0].number)
    if len(table) < 2:
        return
    header, *rows = table
    # A warning is enough: if this line is no header, the job fails on the columns that it names.
    if numbers := [pair[0] for pair in zip(header.cells, rows[0].cells, strict=False) if _are_numbers(pair)]:
        message = "%s: taking line %d as the header, though it holds %s; if it is a row, set input.column_names"
        log.warning(message, name, header.number, numbers[0])
    for count in range(min(MAX_HEADER_ROWS, len(rows) - 1) - 1, 0, -1):
        if word := _word_above_numbers(rows[:count], rows[count:]):
            names = json.dumps([cell.strip() for cell in header.cells], ensure_ascii=False)
            raise JobError(
                f"{name}, line {rows[0].number}: a row, or more of the header? It has {word!r} above a column of "
                f"numbers. For a row, set input.header_line={header.number}. Otherwise set "
                f"input.header_line={rows[count - 1].number}, and to keep the names of line {header.number} also "
                f"input.column_names='{names}'"
            )


def _word_above_numbers(upper: list[Line], lower: list[Line]) -> str | None:
    """A word from the first row of `upper`, if each of those rows has words above numbers, and is unlike `lower`."""
    columns = [list(filter(str.strip, cells)) for cells in zip_longest(*(row.cells for row in lower), fillvalue="")]
    words = []
    for row in upper:
        filled = [(cell.strip(), below) for cell, below in zip(row.cells, columns, strict=False) if cell.strip()]
        above = [cell for cell, below in filled if len(below) > 1 and _are_numbers(below)]
        lacks_numbers = len(above) < len(filled) and all(map(MISSING.fullmatch, above))
        # Such as a category that occurs again, or an id or a date in the others' layout.
        is_like_rows = any(_layout(cell) in map(_layout, below) for cell, below in filled)
        if not above or lacks_numbers or is_like_rows or any(map(FORMATTED_NUMBER.match, above)):
            return None
        words.append(above[0])
    return words[0]


def _layout(cell: str) -> str:
    return re.sub(r"\d+", "0", cell.strip())


def text_schema(names: list[str]) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in names])


def _are_numbers(cells: Iterable[str]) -> bool:
    return all(map(NUMBER.fullmatch, cells))


def _heads_one_column(first: Line, second: Line) -> bool:
    """`prompt` directly above `red;green` is a header, where `Colours` might be a title."""
    return len(first.cells) == 1 and second.number == first.number + 1 and bool(COLUMN_NAME.fullmatch(first.cells[0]))

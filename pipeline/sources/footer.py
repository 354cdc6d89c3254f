"""Leaves out what follows a table's last row of data."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from pipeline.errors import JobError
from pipeline.sources.header import NUMBER

MAX_NOTES = 10
TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


class Numbered(Protocol):
    @property
    def number(self) -> int: ...
    @property
    def cells(self) -> list[str]: ...


RowT = TypeVar("RowT", bound=Numbered)


def without_last(rows: Iterable[RowT], count: int) -> Iterator[RowT]:
    held: deque[RowT] = deque()
    for row in rows:
        held.append(row)
        if len(held) > count:
            yield held.popleft()


def without_notes(
    rows: Iterable[RowT], width: int, num_lines: Callable[[RowT], int], say: Callable[[str], None]
) -> Iterator[RowT]:
    """A report may end in a blank line and then notes, each in one cell. As rows, they would be malformed."""
    held: list[RowT] = []
    next_line, follows_gap = None, False
    for row in rows:
        has_gap = next_line is not None and row.number > next_line
        # If every row follows a blank line, a blank line marks no footer.
        if len(row.cells) == 1 < width and (held or (has_gap and not follows_gap)) and len(held) < MAX_NOTES:
            held.append(row)
        else:
            yield from held
            yield row
            held.clear()
        next_line, follows_gap = row.number + num_lines(row), has_gap
    if held:
        say(f"not reading the footer, {len(held)} lines of one cell after a blank line, from line {held[0].number} on")


def without_total(read: Callable[[], Iterable[RowT]], name: object, say: Callable[[str], None]) -> Iterator[RowT]:
    """Raises `JobError` for a last row that is laid out as a total, but whose numbers are not the columns' sums."""
    held = None
    for row in read():
        if held:
            yield held
        held = row if _figures_of_total(row.cells) else None
        if not held:
            yield row
    if not held:
        return
    if not _adds_up(_figures_of_total(held.cells), without_last(read(), 1)):
        raise JobError(
            f"{name}, line {held.number}: a total, or a row? Set input.footer_rows to 1 for a total, with one more "
            "for each line of notes below it, or to 0 for a row"
        )
    say(f"not reading line {held.number}, which has the columns' totals")


def _figures_of_total(cells: list[str]) -> dict[int, str]:
    """The row's numbers by column, if it is the word Total and then only numbers, in any format."""
    if not TOTAL.fullmatch(next(filter(str.strip, cells), "")):
        return {}
    figures = dict([(column, cell.strip()) for column, cell in enumerate(cells) if cell.strip()][1:])
    return figures if all(re.search(r"\d", figure) for figure in figures.values()) else {}


def _adds_up(figures: dict[int, str], rows: Iterable[Numbered]) -> bool:
    sums, num_rows = dict.fromkeys(figures, 0.0), 0
    for row in rows:
        num_rows += 1
        for column in figures:
            if column < len(row.cells) and NUMBER.fullmatch(cell := row.cells[column].strip()):
                sums[column] += float(cell)
    # One row that equals the other, or a column of zeros, shows no sum.
    return (
        num_rows > 1
        and any(sums.values())
        and all(NUMBER.fullmatch(text) and math.isclose(float(text), sums[column]) for column, text in figures.items())
    )

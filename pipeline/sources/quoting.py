"""Splits the lines of a CSV or TSV file into rows, and tells quotes that wrap a field from those in its text."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from pipeline.errors import JobError
from pipeline.sources.limits import MAX_LINE_CHARACTERS, bounded_lines
from pipeline.storage.files import File

EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*')
QUOTING_ADVICE = (
    'A field that starts with a quote must end with one, and quotes inside it must be doubled (""). '
    "If quotes in this file are only text, set input.quoting=false."
)


class Row(NamedTuple):
    number: int  # of the line that it starts on
    cells: list[str]
    lines: list[str]  # as in the file
    has_stray_quotes: bool = False  # as in `"Hi" she said`; such cells are as typed


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: Literal["auto"] | bool
    skips_spaces: bool = False

    def rows(self, file: File, start: int, strict: bool = True) -> Iterator[Row]:
        """Each row from line `start` on that is not blank. Unless `strict`, a quote may stay open."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        taken: list[str] = []
        with file.open_text(newline="") as text:
            reader = csv.reader(
                _noting(islice(bounded_lines(text, file), start - 1, None), taken),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
                skipinitialspace=self.skips_spaces,
                strict=strict,
            )
            number = start
            while True:
                try:
                    row = Row(number, next(reader), taken.copy())
                except StopIteration:
                    return
                except csv.Error as error:
                    if len(taken) > 1 or taken[0].count('"') % 2:  # where the row ends is not known
                        raise JobError(f"{file}, line {number}: {error}. {QUOTING_ADVICE}") from None
                    row = Row(number, self._as_typed(taken[0]), taken.copy(), has_stray_quotes=True)
                is_hint = number == 1 and EXCEL_DELIMITER_LINE.fullmatch(taken[0])
                if not is_hint and (any(map(str.strip, row.cells)) or row.cells == [""]):
                    yield row
                number += len(taken)
                taken.clear()

    def may_swallow_rows(self, row: Row, width: int) -> bool:
        """Whether a row of several lines would also be several whole rows, were its quotes only text."""
        if len(row.lines) == 1 or width == 1 or any('"' in cell for cell in row.cells):
            return False
        lines = [line.split(self.delimiter) for line in row.lines if line.strip()]
        is_prose = self.delimiter != "\t" and any(cell.startswith(" ") for cells in lines for cell in cells[1:])
        return all(len(cells) == width for cells in lines) and (self.skips_spaces or not is_prose)

    def needs_quotes(self, row: Row) -> bool:
        """Whether it shows that the file was written with quoting."""
        has_doubled_quote = any('"' in cell and cell not in "".join(row.lines) for cell in row.cells)
        return has_doubled_quote or len(row.lines) > 1 or any(self.delimiter in cell for cell in row.cells)

    def _as_typed(self, line: str) -> list[str]:
        """Only a field that is rightly quoted loses its quotes."""
        delimiter, spaces = re.escape(self.delimiter), " *" if self.skips_spaces else ""
        field = rf'{spaces}(?:"((?:[^"]|"")*+)"|([^{delimiter}]*)){delimiter}'
        matches = re.findall(field, line.rstrip("\r\n") + self.delimiter)
        return [bare or quoted.replace('""', '"') for quoted, bare in matches]


def _noting(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line

"""CSV and TSV. Every column is text, exactly as typed: `007` and `NA` are not interpreted."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from pipeline.errors import JobError
from pipeline.sources.limits import MAX_LINE_CHARACTERS, bounded_lines
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Source
from pipeline.storage.files import File

log = logging.getLogger("shardgen")

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
MAX_TITLE_ROWS = 10
EXCEL_DELIMITER_LINE = re.compile(r"sep=(.)\s*")
Row = tuple[int, list[str]]  # the line that it starts on, and its cells


def open_delimited(file: File, limit: int | None, header_line: int | None, delimiters: str = DELIMITERS) -> Source:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    samples = {delimiter: _sample(file, delimiter, header_line or 1) for delimiter in delimiters}
    tables = {candidate: rows if header_line else rows[_count_titles(rows) :] for candidate, rows in samples.items()}
    delimiter = max(delimiters, key=lambda candidate: _fit(tables[candidate]))
    start, header = tables[delimiter][0] if tables[delimiter] else (header_line or 1, [])
    if len(tables[delimiter]) < len(samples[delimiter]):
        log.warning("%s: taking line %d as the header, below a title; if it is not, set input.header_line", file, start)
    # A header typed as `a, b` says that the space belongs to the delimiter, not to the values.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    _, header = next(_rows(file, delimiter, start, skip_spaces=is_spaced), (0, []))
    # A separator at the end of each line makes no column.
    width = max((_width(cells) for _, cells in tables[delimiter] if len(cells) <= len(header)), default=0)
    names = [name.strip() or f"column_{number}" for number, name in enumerate(header[:width], 1)]

    def parse() -> Iterator[Record]:
        for line, cells in islice(_rows(file, delimiter, start, skip_spaces=is_spaced), 1, None):
            fault = None
            if len(cells) < len(names) or any(cells[len(names) :]):
                fault = f"{len(cells)} fields where the header has {len(names)}; quote text that holds {delimiter!r}"
            yield Record(f"line {line}", dict(zip(names, cells, strict=False)), fault, sum(map(len, cells)))

    return open_records(file, parse, limit, pa.schema([(name, pa.string()) for name in names]))


def _sample(file: File, delimiter: str, start: int) -> list[Row]:
    return list(islice(_rows(file, delimiter, start, strict=False), SAMPLE_ROWS))


def _width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _count_titles(rows: list[Row]) -> int:
    """Titles fill the first cells of at most half the table's width, above a row that fills it with names."""
    widths = [_width(cells) for _, cells in rows]
    for count, (_, cells) in enumerate(rows[:-1][: MAX_TITLE_ROWS + 1]):
        is_header = all(map(str.strip, cells[1 : widths[count]])) and not cells[-1].startswith(" ")
        usual, _ = Counter(len(cells) for _, cells in rows[count:]).most_common(1)[0]
        if count and is_header and len(cells) == usual and 2 * max(widths[:count]) <= widths[count]:
            return count
    return 0


def _fit(rows: list[Row]) -> tuple[bool, int, int]:
    """The right delimiter splits the header, and gives the most rows the header's width."""
    widths = [len(cells) for _, cells in rows] or [0]
    header_width = widths[0]
    if header_width <= 1:
        return False, 0, header_width
    return True, widths.count(header_width), header_width


def _rows(file: File, delimiter: str, start: int, strict: bool = True, skip_spaces: bool = False) -> Iterator[Row]:
    """Each row from line `start` on that is not blank."""
    with file.open_text(newline="") as text:
        lines, line = islice(bounded_lines(text, file), start - 1, None), start
        # Strict, because a quote that is never closed would swallow the rows after it.
        reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=skip_spaces)
        try:
            for cells in reader:
                is_hint = line == 1 and EXCEL_DELIMITER_LINE.fullmatch(delimiter.join(cells))
                if not is_hint and (any(map(str.strip, cells)) or cells == [""]):
                    yield line, cells
                line = reader.line_num + start
        except csv.Error as error:
            raise JobError(
                f"{file}, line {line}: {error}. A field that starts with a quote must end with one, "
                'and quotes inside it must be doubled ("").'
            ) from None

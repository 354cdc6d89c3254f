"""CSV and TSV. Every column is text, exactly as typed: `007` and `NA` are not interpreted."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from pipeline.errors import JobError
from pipeline.files import File
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Source

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
MAX_FIELD_CHARACTERS = 1 << 28
EXCEL_DELIMITER_LINE = re.compile(r"sep=(.)\s*")


def open_delimited(file: File, limit: int | None, delimiters: str = DELIMITERS) -> Source:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    delimiter = max(delimiters, key=lambda candidate: _fit(file, candidate))
    _, header = next(_rows(file, delimiter), (0, []))
    # A header typed as `a, b` says that the space belongs to the delimiter, not to the values.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    if is_spaced:
        _, header = next(_rows(file, delimiter, skip_spaces=True))
    names = [name.strip() or f"column_{number}" for number, name in enumerate(header, 1)]

    def parse() -> Iterator[Record]:
        for line, cells in islice(_rows(file, delimiter, skip_spaces=is_spaced), 1, None):
            fault = None
            if len(cells) < len(names) or any(cells[len(names) :]):
                fault = f"{len(cells)} fields where the header has {len(names)}; quote text that holds {delimiter!r}"
            yield Record(f"line {line}", dict(zip(names, cells, strict=False)), fault)

    return open_records(file, parse, limit, pa.schema([(name, pa.string()) for name in names]))


def _fit(file: File, delimiter: str) -> tuple[bool, int, int]:
    """The right delimiter splits the header, and gives the most rows the header's width."""
    try:
        widths = [len(cells) for _, cells in islice(_rows(file, delimiter, strict=False), SAMPLE_ROWS)] or [0]
    except JobError:
        return False, 0, 0
    return widths[0] > 1, widths.count(widths[0]) * (widths[0] > 1), widths[0]


def _rows(
    file: File, delimiter: str, strict: bool = True, skip_spaces: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line it starts on."""
    with file.open_text(newline="") as text:
        # Strict, because a quote that is never closed would swallow the rows after it.
        reader, line = csv.reader(text, delimiter=delimiter, strict=strict, skipinitialspace=skip_spaces), 1
        try:
            for cells in reader:
                is_hint = line == 1 and EXCEL_DELIMITER_LINE.fullmatch(delimiter.join(cells))
                if not is_hint and (any(map(str.strip, cells)) or cells == [""]):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise JobError(
                f"{file}, line {line}: {error}. A field that starts with a quote must end with one, "
                'and quotes inside it must be doubled ("").'
            ) from None

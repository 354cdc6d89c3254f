"""CSV and TSV. Every column is text, exactly as typed: `007` and `NA` are not interpreted."""

import csv
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import Literal, NamedTuple

from pipeline.errors import JobError
from pipeline.sources.footer import without_last, without_notes, without_total
from pipeline.sources.header import (
    SAMPLE_ROWS,
    Line,
    check_header,
    filled_width,
    names_in,
    text_schema,
    without_titles,
)
from pipeline.sources.limits import MAX_LINE_CHARACTERS, bounded_lines
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Source
from pipeline.spec.input import InputSpec
from pipeline.storage.files import File

log = logging.getLogger("shardgen")

DELIMITERS = ",;\t|"
QUOTING_SAMPLE_ROWS = 1000
EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*')
QUOTING_ADVICE = (
    'A field that starts with a quote must end with one, and quotes inside it must be doubled (""). '
    "If a backslash escapes them, set input.escape. If quotes in this file are only text, set input.quoting=false."
)


class Row(NamedTuple):
    number: int  # of the line that it starts on
    cells: list[str]
    lines: list[str]  # as in the file
    has_stray_quotes: bool = False  # as in `"Hi" she said`; such cells are as typed


class UnclosedQuoteError(JobError):
    number: int  # of the line that the row starts on


class BackslashesFoundError(Exception):
    """A row is malformed, and would not be if backslashes escaped quotes."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: Literal["auto"] | bool
    escape: str | None = None
    escapes_bare_fields: bool = True  # as pandas, Hive and MySQL do; Spark escapes only between quotes
    skips_spaces: bool = False

    def rows(self, file: File, start: int, strict: bool = True) -> Iterator[Row]:
        """Each row from line `start` on that is not blank. Unless `strict`, a quote may stay open."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        taken: list[str] = []
        with file.open_text(newline="") as text:
            reader = csv.reader(
                self._escaped(_noting(islice(bounded_lines(text, file), start - 1, None), taken)),
                escapechar=self.escape,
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
                    if len(taken) > 1 or taken[0].count('"') % 2 or (self.escape and self.escape in taken[0]):
                        unclosed = UnclosedQuoteError(f"{file}, line {number}: {error}. {QUOTING_ADVICE}")
                        unclosed.number = number
                        raise unclosed from None  # where the row ends is not known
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
        """Whether the row shows that the file was written with quoting."""
        has_doubled_quote = any('"' in cell and cell not in "".join(row.lines) for cell in row.cells)
        return has_doubled_quote or len(row.lines) > 1 or any(self.delimiter in cell for cell in row.cells)

    def _escaped(self, lines: Iterator[str]) -> Iterator[str]:
        """Python would drop the escape character before any other, as in `C:\\temp`. Doubled, it stays."""
        if not (escape := self.escape):
            yield from lines
            return
        tokens, is_quoted = re.compile(rf'{re.escape(escape)}([{re.escape(escape + self.delimiter)}"\r\n]?)|"'), False

        def kept(token: re.Match[str]) -> str:
            nonlocal is_quoted
            if token[0] == '"':
                is_quoted = not is_quoted
                return '"'
            is_escape = token[1] and (self.escapes_bare_fields or (is_quoted and token[1] in (escape, '"')))
            return token[0] if is_escape else token[0].replace(escape, escape * 2)

        yield from (tokens.sub(kept, line) for line in lines)

    def _as_typed(self, line: str) -> list[str]:
        """Only a field that is rightly quoted loses its quotes."""
        delimiter, spaces = re.escape(self.delimiter), " *" if self.skips_spaces else ""
        field = rf'{spaces}(?:"((?:[^"]|"")*+)"|([^{delimiter}]*)){delimiter}'
        matches = re.findall(field, line.rstrip("\r\n") + self.delimiter)
        return [bare or quoted.replace('""', '"') for quoted, bare in matches]


def _noting(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    """Passes the lines on, and appends each to `taken`."""
    for line in lines:
        taken.append(line)
        yield line


def open_delimited(file: File, limit: int | None, spec: InputSpec, delimiters: str = DELIMITERS) -> Source:
    dialects = [Dialect(delimiter, spec.quoting, spec.escape) for delimiter in spec.delimiter or delimiters]
    if spec.escape and not (dialects := [dialect for dialect in dialects if dialect.delimiter != spec.escape]):
        raise JobError("input.escape is the file's delimiter; name another character")
    try:
        return _open(file, limit, spec, dialects)
    except BackslashesFoundError:
        log.info("%s escapes quotes with backslashes, as Spark does", file)
        return _open(file, limit, spec, list(map(_as_spark_writes, dialects)))


def _as_spark_writes(dialect: Dialect) -> Dialect:
    return replace(dialect, quoting=True, escape="\\", escapes_bare_fields=False)


def _open(file: File, limit: int | None, spec: InputSpec, dialects: list[Dialect]) -> Source:
    dialect, table = _find_table(file, spec, dialects)
    start, header = table[0] if table else (spec.header_line or 1, [])
    has_header = bool(spec.header_line or not spec.column_names)
    # A header typed as `a, b` says that the space belongs to the delimiter, not to the values.
    if has_header and len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        dialect = replace(dialect, skips_spaces=True)
    if not (names := spec.column_names or []) and table:
        # A separator at the end of each line makes no column.
        width = max(filled_width(cells) for _, cells in table if len(cells) <= len(header))
        names = names_in(next(dialect.rows(file, start)).cells[:width], file)
    elif table and not any(filled_width(cells) <= len(names) <= len(cells) for _, cells in table):
        raise JobError(
            f"input.column_names has {len(names)} names, but line {start} of {file} has {len(header)} fields; "
            "name each, or set input.delimiter"
        )
    is_first_pass = True
    say = cache(partial(log.warning, "%s: %s", file))  # once, although the file is read several times

    def data_rows(is_checking: bool) -> Iterator[Row]:
        rows: Iterator[Row] = islice(dialect.rows(file, start), int(has_header), None)
        if is_checking and dialect.quoting and not dialect.escape:
            rows = _detecting_backslashes(rows, file, dialect, len(names))
        if spec.footer_rows != "auto":
            return without_last(rows, spec.footer_rows)
        return without_notes(rows, len(names), lambda row: len(row.lines), say)

    def parse() -> Iterator[Record]:
        nonlocal is_first_pass
        is_checking, is_first_pass = is_first_pass, False
        is_in_doubt, read = is_checking and spec.quoting == "auto", partial(data_rows, is_checking)
        for row in without_total(read, file, say) if spec.footer_rows == "auto" else read():
            if is_in_doubt and dialect.may_swallow_rows(row, len(header)):
                _settle_quoting(file, dialect, start, row, len(header))
                is_in_doubt = False
            values = dict(zip(names, row.cells, strict=False))
            yield Record(f"line {row.number}", values, _fault(row, len(names), dialect), sum(map(len, row.cells)))

    return open_records(file, parse, limit, text_schema(names))


def _detecting_backslashes(rows: Iterator[Row], file: File, dialect: Dialect, width: int) -> Iterator[Row]:
    """Raises `BackslashesFoundError` if a malformed row is sound with backslashes as escapes.

    Only a malformed row is evidence, because a field in a sound row may end in a backslash.
    """
    spark, has_tried = _as_spark_writes(dialect), False

    def check(number: int) -> None:
        with suppress(UnclosedQuoteError):
            row = next(spark.rows(file, number))
            if '\\"' in "".join(row.lines) and not _fault(row, width, spark):
                raise BackslashesFoundError

    try:
        for row in rows:
            is_malformed = row.has_stray_quotes or len(row.cells) != width
            if is_malformed and not has_tried and '\\"' in "".join(row.lines):
                check(row.number)
                has_tried = True  # each try reads the file from its start
            yield row
    except UnclosedQuoteError as error:
        check(error.number)
        raise


def _find_table(file: File, spec: InputSpec, dialects: list[Dialect]) -> tuple[Dialect, list[Line]]:
    """The dialect, and the first rows from the header on."""
    samples = {}
    by_delimiter = {dialect.delimiter: dialect for dialect in dialects}
    for delimiter, dialect in by_delimiter.items():
        rows = dialect.rows(file, spec.header_line or 1, strict=False)
        samples[delimiter] = [Line(row.number, row.cells) for row in islice(rows, SAMPLE_ROWS)]
    is_start_known = bool(spec.header_line or spec.column_names)
    tables = {delimiter: rows if is_start_known else without_titles(rows) for delimiter, rows in samples.items()}
    fits = {delimiter: _fit(table, spec.column_names) for delimiter, table in tables.items()}
    best, *rivals = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
    if rivals and fits[best][1] and len(tables[best][0].cells) > 1:
        raise JobError(f"{file} splits as well at {best!r} as at {rivals[0]!r}; set input.delimiter")
    if not is_start_known:
        check_header(samples[best], tables[best], file)
    return by_delimiter[best], tables[best]


def _fit(rows: list[Line], names: list[str] | None) -> tuple[bool, int, int]:
    """The right delimiter splits the header, and gives the most rows the header's width."""
    widths = [len(cells) for _, cells in rows] or [0]
    header_width = len(names) if names else widths[0]
    if header_width <= 1:
        return False, 0, header_width
    return True, widths.count(header_width), header_width


def _settle_quoting(file: File, dialect: Dialect, start: int, row: Row, width: int) -> None:
    """Other rows may show that the file's writer quotes its fields. If none does, only the user knows."""
    doubt = (
        f"{file}, lines {row.number} to {row.number + len(row.lines) - 1}: one row with a quoted field, "
        "or several rows with quotes in their text?"
    )
    others = islice(dialect.rows(file, start), QUOTING_SAMPLE_ROWS)
    if not any(dialect.needs_quotes(other) and not dialect.may_swallow_rows(other, width) for other in others):
        raise JobError(f"{doubt} Set input.quoting to true for one row, or to false for several")
    log.warning("%s Taking it as one, since other fields are quoted; input.quoting settles it", doubt)


def _fault(row: Row, width: int, dialect: Dialect) -> str | None:
    if row.has_stray_quotes and dialect.quoting is True:
        return f"text follows a closing quote. {QUOTING_ADVICE}"
    if len(row.cells) < width or any(row.cells[width:]):
        return f"{len(row.cells)} fields where the header has {width}; quote text that holds {dialect.delimiter!r}"
    return None

"""Excel's .xlsx. As in a CSV file, every column is text, so that a cell never depends on those around it."""

import datetime
import io
import logging
import re
import warnings
import zipfile
from functools import partial
from typing import Any

from pipeline.errors import JobError, first_line, require_extra, suggestion
from pipeline.sources.header import (
    SAMPLE_ROWS,
    Line,
    filled_width,
    names_in,
    text_schema,
    warn_of_doubts,
    warn_of_total,
    without_titles,
)
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Source
from pipeline.spec.input import InputSpec
from pipeline.storage.files import File

log = logging.getLogger("shardgen")

ZERO_PADDED = re.compile("00+")
ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")  # a carriage return is stored as _x000D_


def open_xlsx(file: File, limit: int | None, spec: InputSpec) -> Source:
    require_extra("xlsx", "Excel files", "openpyxl")
    rows = [row for row in _read_sheet(file, spec.sheet) if row.number >= (spec.header_line or 1)]
    if not spec.header_line and not spec.column_names:
        sample = rows[:SAMPLE_ROWS]
        table = without_titles(sample)
        warn_of_doubts(sample, table, file)
        rows = rows[len(sample) - len(table) :]
    width = max((filled_width(cells) for _, cells in rows), default=0)
    if spec.column_names and rows and len(spec.column_names) < width:
        raise JobError(f"input.column_names has {len(spec.column_names)} names, but {file} has {width} columns")
    names = spec.column_names or (names_in(rows[0].cells[:width], file) if rows else [])
    if spec.header_line or not spec.column_names:
        rows = rows[1:]
    if rows and limit is None:
        warn_of_total(rows[-1], file)
    records = [
        Record(f"row {number}", dict(zip(names, cells, strict=False)), None, sum(map(len, cells)))
        for number, cells in rows
    ]
    return open_records(file, partial(iter, records), limit, text_schema(names))


def _read_sheet(file: File, name: str | None) -> list[Line]:
    """The rows that are not empty, all of one width, without the empty columns at their left."""
    from openpyxl import load_workbook

    with file.open_bytes() as raw:
        content = raw.read()
    rows: list[Line] = []
    unsaved: list[str] = []
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it could not save again
            sheet = _choose_sheet(load_workbook(io.BytesIO(content), read_only=True, data_only=True), name, file)
            formulas = load_workbook(io.BytesIO(content), read_only=True)[sheet.title]
            for number, (cells, sources) in enumerate(zip(_rows(sheet), _rows(formulas), strict=True), 1):
                unsaved += (cell.coordinate for cell in map(_unsaved_formula, cells, sources) if cell)
                if filled_width(texts := list(map(_as_text, cells))):
                    rows.append(Line(number, texts))
    except JobError:
        raise
    except (zipfile.BadZipFile, LookupError, SyntaxError, TypeError, ValueError) as error:  # XML's is a SyntaxError
        raise JobError(f"cannot read {file}: {first_line(error)}; save it as .xlsx, without a password") from None
    if unsaved:
        message = "%s: %d formulas, such as %s, have no saved result and are read as empty; save the file from Excel"
        log.warning(message, file, len(unsaved), unsaved[0])
    width = max((filled_width(cells) for _, cells in rows), default=0)
    padded = [Line(number, (cells + [""] * width)[:width]) for number, cells in rows]
    margin = next((index for index in range(width) if any(cells[index].strip() for _, cells in padded)), 0)
    return [Line(number, cells[margin:]) for number, cells in padded]


def _choose_sheet(workbook: Any, name: str | None, file: File) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if name is not None:
        if name not in sheets:
            raise JobError(
                f"input.sheet: {file} has no sheet '{name}'{suggestion(name, sheets)}. "
                f"Its sheets are: {', '.join(map(repr, sheets))}"
            )
        return sheets[name]
    filled = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible" and _has_values(sheet)]
    if len(filled) > 1:
        raise JobError(f"{file} has several sheets; set input.sheet to one of: {', '.join(map(repr, filled))}")
    return sheets[filled[0]] if filled else workbook.worksheets[0]


def _rows(sheet: Any) -> Any:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
    return sheet.iter_rows()


def _has_values(sheet: Any) -> bool:
    return any(cell.value is not None for cells in _rows(sheet) for cell in cells)


def _unsaved_formula(cell: Any, source: Any) -> Any:
    return source if source.data_type == "f" and cell.value is None and cell.data_type == "n" else None


def _as_text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        case bool():
            return str(value).upper()
        case int() if ZERO_PADDED.fullmatch(cell.number_format):  # a postcode, say
            return str(value).zfill(len(cell.number_format))
        case float():
            return str(value).removesuffix(".0")
        case datetime.datetime() if value.time() == datetime.time() and "h" not in cell.number_format.lower():
            return str(value.date())
    return str(value)

"""Excel's .xlsx. As in a CSV file, every column is text, so that a cell never depends on those around it."""

import datetime
import io
import logging
import re
import warnings
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from pipeline.errors import JobError, first_line, require_extra, suggestion
from pipeline.sources.footer import without_last, without_total
from pipeline.sources.header import (
    SAMPLE_ROWS,
    Line,
    check_header,
    filled_width,
    names_in,
    text_schema,
    without_titles,
)
from pipeline.sources.limits import MAX_EMPTY_COLUMNS, MAX_FIELDS
from pipeline.sources.records import Record, open_records
from pipeline.sources.source import Rows, Source
from pipeline.sources.values import Unreadable, fault_in
from pipeline.spec.input import InputSpec
from pipeline.storage.files import File

log = logging.getLogger("shardgen")

ZERO_PADDED = re.compile("00+")
ESCAPED_CONTROL = re.compile("_x((?i:00[01][0-9A-F]|005F|FFF[EF]))_")  # a carriage return is stored as _x000D_


def open_xlsx(file: File, limit: int | None, spec: InputSpec) -> Source:
    require_extra("xlsx", "Excel files", "openpyxl")
    rows = [row for row in _read_sheet(file, spec.sheet) if row.number >= (spec.header_line or 1)]
    if not spec.header_line and not spec.column_names:
        sample = rows[:SAMPLE_ROWS]
        table = without_titles(sample)
        check_header(sample, table, file)
        rows = rows[len(sample) - len(table) :]
    width = max((filled_width(cells) for _, cells in rows), default=0)
    if spec.column_names and rows and len(spec.column_names) < width:
        raise JobError(f"input.column_names has {len(spec.column_names)} names, but {file} has {width} columns")
    names = spec.column_names or (names_in(rows[0].cells[:width], file) if rows else [])
    if spec.header_line or not spec.column_names:
        rows = rows[1:]
    if spec.footer_rows == "auto":
        rows = list(islice(without_total(rows.copy, file, partial(log.warning, "%s: %s", file)), limit or None))
    else:
        rows = list(without_last(rows, spec.footer_rows))
    records = [
        Record(f"row {number}", dict(zip(names, cells, strict=False)), None, sum(map(len, cells)))
        for number, cells in rows
    ]
    source = open_records(file, partial(iter, records), limit, text_schema(names))
    if not (fault := fault_in(cell for _, cells in rows for cell in cells)):
        return source
    log.warning("%s. Such cells are null, and fail their rows if the job reads them", fault)
    return replace(source, read=lambda: map(_with_nulls, source.read()))


def _read_sheet(file: File, name: str | None) -> list[Line]:
    """The rows that are not empty, all of one width, without the empty columns at their left."""
    from openpyxl import load_workbook

    with file.open_bytes() as raw:
        content = raw.read()
    rows: list[Line] = []
    filled: dict[int, str] = {}  # the columns that have values, each with the address of its first
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it could not save again
            sheet = _choose_sheet(load_workbook(io.BytesIO(content), read_only=True, data_only=True), name, file)
            formulas = load_workbook(io.BytesIO(content), read_only=True)[sheet.title]
            for number, (cells, sources) in enumerate(zip(_rows(sheet), _rows(formulas), strict=True), 1):
                texts = [_unsaved(*pair, file) or _as_text(pair[0]) for pair in zip(cells, sources, strict=True)]
                while texts and not texts[-1]:  # cells that have only a style
                    texts.pop()
                if filled_width(texts):
                    rows.append(Line(number, texts))
                    new = {i: cells[i].coordinate for i, text in enumerate(texts) if i not in filled and text.strip()}
                    filled |= new
                    if len(rows) == SAMPLE_ROWS or (new and len(rows) > SAMPLE_ROWS):
                        _check_width(filled, file)
    except (JobError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each have their own
        raise JobError(f"cannot read {file}: {first_line(error)}; save it as .xlsx, without a password") from None
    if not filled:
        return []
    _check_width(filled, file)
    margin, width = min(filled), max(filled) + 1
    return [Line(number, (cells + [""] * width)[margin:width]) for number, cells in rows]


def _check_width(filled: dict[int, str], file: File) -> None:
    """Every row gets a cell for every column, so one value far to the right would fill the memory."""
    width = max(filled) - min(filled) + 1
    if width > MAX_FIELDS or width - len(filled) > MAX_EMPTY_COLUMNS:
        raise JobError(
            f"{file} has over {MAX_FIELDS:,} columns, or over {MAX_EMPTY_COLUMNS} empty ones among them; "
            f"if the value in {filled[max(filled)]} is a stray one, clear it"
        )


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


def _unsaved(cell: Any, source: Any, file: File) -> Unreadable | None:
    """A formula has no result until a spreadsheet program has computed and saved it."""
    if source.data_type != "f" or cell.value is not None or cell.data_type != "n":
        return None
    formula = Unreadable(source.value if isinstance(source.value, str) else "=")
    formula.fault = f"{file}, cell {source.coordinate}: the formula has no saved result; save the file from Excel"
    return formula


def _with_nulls(rows: Rows) -> Rows:
    values = [{name: None if type(cell) is Unreadable else cell for name, cell in row.items()} for row in rows.written]
    return replace(rows, table=pa.Table.from_pylist(values, rows.table.schema))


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

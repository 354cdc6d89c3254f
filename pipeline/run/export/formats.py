"""Writes a query's result as parquet, JSON Lines, CSV or an Excel workbook."""

import base64
import json
import math
import re
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain, islice, repeat, zip_longest
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from pipeline.errors import require_extra
from pipeline.run.export.record import digest_of
from pipeline.sources.source import Rows, Source, Values, regroup
from pipeline.sources.tables import UNNAMED_INDEX
from pipeline.sources.values import values_as_written
from pipeline.storage.files import File

ROW_GROUP_ROWS = 16_384
ROW_GROUP_BYTES = 64 << 20

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
FORMULA = r"^([\t\r]|\s*[=+\-@])"  # some spreadsheets trim a cell before they look at it
NUMBER = r"^ *[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"

# Excel's limits.
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS = 1_048_576, 16_384
MAX_CELL_CHARACTERS = 32_767
MAX_DIGITS = 15
FIRST_YEAR = 1900

MIN_COLUMN_WIDTH, MAX_COLUMN_WIDTH = 10, 80  # in characters
WIDTH_ROWS = 100  # a column is made wide enough for this many of the first rows
# A workbook has `_x001B_` for a character that XML lacks, so text that looks like that is escaped too.
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_result(result: Source, file: IO[bytes], extension: str, escape_formulas: bool) -> None:
    """Raises `ValueError` or an Arrow error for what the format cannot hold."""
    if extension == ".csv":
        _write_csv(result, file, escape_formulas)
    else:
        {".parquet": _write_parquet, ".jsonl": _write_json_lines, ".xlsx": _write_workbook}[extension](result, file)


def check_num_rows(num_rows: int, extension: str) -> None:
    if extension == ".xlsx" and num_rows >= MAX_SHEET_ROWS:
        raise ValueError(f"it has {num_rows:,} rows, and a sheet holds {MAX_SHEET_ROWS - 1:,}")


def holds_same_rows(file: File, result: Source, extension: str) -> bool:
    """Whether `file` is `result`, written with no formula escaped."""
    with TemporaryFile() as again, file.open_bytes() as content:
        write_result(result, again, extension, escape_formulas=False)
        again.seek(0)
        if extension != ".parquet":
            return digest_of(content) == digest_of(again)
        # A parquet file names the version of its writer. Bytes are compared, since NaN is not equal to itself.
        return all(old == new for old, new in zip_longest(_row_groups(content), _row_groups(again)))


def _row_groups(content: IO[bytes]) -> Iterator[pa.Buffer]:
    reader = pq.ParquetFile(content)
    yield reader.schema_arrow.serialize()
    for index in range(reader.num_row_groups):
        sink = pa.BufferOutputStream()
        pq.write_table(reader.read_row_group(index), sink)
        yield sink.getvalue()


def batches_of(result: Source) -> Iterator[Rows]:
    return regroup(result.read(), repeat(ROW_GROUP_ROWS), ROW_GROUP_BYTES)


def _records(rows: Rows, names: list[str]) -> Iterator[Values]:
    for row in values_as_written(rows, names):
        if isinstance(row, str):
            raise ValueError(row)
        yield row


def _write_parquet(result: Source, file: IO[bytes]) -> None:
    with pq.ParquetWriter(file, result.schema, compression="zstd") as writer:
        for rows in batches_of(result):
            writer.write_table(rows.table)


def _write_json_lines(result: Source, file: IO[bytes]) -> None:
    for rows in result.read():
        file.writelines(f"{_as_json(row)}\n".encode() for row in _records(rows, result.schema.names))


def _write_csv(result: Source, file: IO[bytes], escape_formulas: bool) -> None:
    def escaped(text: pa.ChunkedArray) -> pa.ChunkedArray:
        if not escape_formulas:
            return text
        would_run = pc.and_not(pc.match_substring_regex(text, FORMULA), pc.match_substring_regex(text, NUMBER))
        return pc.if_else(would_run, pc.binary_join_element_wise("'", text, ""), text)

    def cells(rows: Rows, column: pa.Field) -> pa.ChunkedArray:
        if _is_bare_in_csv(column.type):
            return rows.table[column.name]
        if column.type in TEXT_TYPES:
            return escaped(rows.table[column.name].cast(pa.string()))
        return escaped(pa.array((_as_text(row[column.name]) for row in _records(rows, [column.name])), pa.string()))

    header = escaped(pa.array(result.schema.names, pa.string())).to_pylist()
    kinds = [kind if _is_bare_in_csv(kind) else pa.string() for kind in result.schema.types]
    schema = pa.schema(zip(header, kinds, strict=True))
    with pyarrow.csv.CSVWriter(file, schema) as writer:
        for rows in result.read():
            writer.write_table(pa.Table.from_arrays([cells(rows, column) for column in result.schema], schema=schema))


def _is_bare_in_csv(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_temporal)
    return any(test(kind) for test in tests) and not pa.types.is_interval(kind)


def _write_workbook(result: Source, file: IO[bytes]) -> None:
    require_extra("xlsx", "Excel files", "openpyxl")
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Alignment
    from openpyxl.utils import get_column_letter

    def cell(value: Any, name: str) -> Any:
        if not isinstance(value := _as_cell_value(value), str) and not (value is None and name in text_columns):
            return value
        text = NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", value or "")
        if len(text.encode("utf-16-le")) // 2 > MAX_CELL_CHARACTERS:  # openpyxl would cut it
            raise ValueError(f"a value of '{name}' is longer than a cell's {MAX_CELL_CHARACTERS:,} characters")
        typed = WriteOnlyCell(sheet, text or None)
        typed.number_format = "@"  # or typing 007 or 1/2 into it would give a number or a date
        if text:
            typed.data_type = "s"  # or `=1+1` would be a formula, and `#N/A` an error
        if len(text) > MAX_COLUMN_WIDTH:
            typed.alignment = wrapped
        return typed

    names = [name for name in result.schema.names if not name.startswith(UNNAMED_INDEX)]
    check_num_rows(result.num_rows or 0, ".xlsx")
    if len(names) > MAX_SHEET_COLUMNS:
        raise ValueError(f"it has {len(names):,} columns, and a sheet holds {MAX_SHEET_COLUMNS:,}")
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("output")
    sheet.freeze_panes = "A2"
    records = (row for rows in result.read() for row in _records(rows, names))
    text_columns = {column.name for column in result.schema if column.type in TEXT_TYPES}
    header = dict(zip(names, names, strict=True))
    first_rows = [header, *islice(records, WIDTH_ROWS)]
    wrapped = Alignment(wrap_text=True)
    for number, name in enumerate(names, 1):
        width = max(len(str(row[name])) for row in first_rows) + 2
        sheet.column_dimensions[get_column_letter(number)].width = min(max(width, MIN_COLUMN_WIDTH), MAX_COLUMN_WIDTH)
    try:
        for row in chain(first_rows, records):
            sheet.append([cell(row[name], name) for name in names])
    finally:
        workbook.save(file)  # which also removes openpyxl's temporary file


def _as_cell_value(value: Any) -> Any:
    """What a cell would round or shift becomes text."""
    if isinstance(value, bool) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, int | Decimal):
        digits = "".join(map(str, Decimal(value).as_tuple().digits))
        return value if len(digits if isinstance(value, int) else digits.rstrip("0")) <= MAX_DIGITS else str(value)
    is_naive = isinstance(value, date | time) and not (isinstance(value, datetime | time) and value.tzinfo)
    return value if is_naive and getattr(value, "year", FIRST_YEAR) >= FIRST_YEAR else _as_text(value)


def _as_text(value: Any) -> str | None:
    value = _as_json_type(value)
    return value if value is None or isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
    except ValueError:  # NaN and infinity are rare, and looking for them is slow
        return _ENCODER.encode(_as_json_type(value))


def _as_json_type(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return None if math.isnan(value) else json.dumps(value)
        case None | str() | int() | float():
            return value
        case dict():
            return {name: _as_json_type(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(_as_json_type, value))
        case bytes():
            return base64.b64encode(value).decode()
        case Decimal() if Decimal(str(float(value))) == value:
            return float(value)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_as_json_type)

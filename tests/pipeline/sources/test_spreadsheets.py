import datetime
import sys

import openpyxl
import pytest

from pipeline.errors import JobError
from pipeline.sources.discovery import open_input
from pipeline.sources.values import values_as_written
from pipeline.spec.input import InputSpec
from tests.support.reading import batches_of, faults, read, saved


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_cells_are_text_and_each_is_its_own(tmp_path):
    cells = {
        "007": "007",
        "3": 3,
        "0.1234567890123456": 0.1234567890123456,
        "a_x0041_": "a_x0041_",
        "TRUE": True,
        "2024-01-31": datetime.date(2024, 1, 31),
        "2024-01-31 09:30:00": datetime.datetime(2024, 1, 31, 9, 30),
        "#N/A": "#N/A",
        "a\r\nb": "a_x000D_\nb",
        "": None,
        "00501": 501,
    }
    book = workbook(tmp_path / "a.xlsx", Data=[["id", "value"], *(["x", value] for value in cells.values())])
    book["Data"].cell(len(cells) + 1, 2).number_format = "00000"
    book.save(tmp_path / "a.xlsx")
    assert [row["value"] for row in read(tmp_path / "a.xlsx")] == list(cells)


def test_titles_margins_and_empty_rows_are_no_data(tmp_path):
    path, expected = tmp_path / "a.xlsx", [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]
    workbook(path, Data=[[None, "Export"], [], [None, "id", "text"], [None, 1, "a"], [], [None, 2, "b"]])
    saved(tmp_path / "~$a.xlsx", "Excel's lock")
    assert read(tmp_path) == read(path, header_line=3) == expected
    workbook(path, Data=[[1, "a"], [2, "b"]])
    assert read(path, column_names=["id", "text"]) == expected


def test_a_total_and_a_row_of_units_are_never_taken_for_rows(tmp_path):
    path, header, body = tmp_path / "a.xlsx", ["text", "weight"], [["a", 1.5], ["b", 2]]
    workbook(path, Data=[header, *body, ["Total", 3.5]])
    assert [row["text"] for row in read(path)] == ["a", "b"]
    workbook(path, Data=[header, *body, ["Total", "=SUM(B2:B3)"]])
    with pytest.raises(JobError, match=r"input\.footer_rows"):
        read(path)
    assert [row["text"] for row in read(path, footer_rows=1)] == ["a", "b"]
    workbook(path, Data=[header, [None, "kg"], *body])
    with pytest.raises(JobError, match=r"""'kg' .*column_names='\["text", "weight"\]'"""):
        read(path)


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook(path, Notes=[["about"], ["it"]], Data=[["text"], ["a"]])
    with pytest.raises(JobError, match=r"set input\.sheet to one of: 'Notes', 'Data'"):
        read(path)
    with pytest.raises(JobError, match="did you mean 'Data'"):
        read(path, sheet="data")
    assert read(path, sheet="Data") == [{"text": "a"}]


def test_a_formula_that_was_never_computed_fails_the_rows_that_read_it(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook(path, Data=[["id", "sum"], ["x", "=1+1"], ["y", 3], [None, "=B3"]])
    assert read(path) == [{"id": "x", "sum": None}, {"id": "y", "sum": "3"}, {"id": "", "sum": None}]
    (rows,) = batches_of(open_input(InputSpec(path=path)))
    assert values_as_written(rows, ["id"]) == [{"id": "x"}, {"id": "y"}, {"id": ""}]
    first, second, _ = values_as_written(rows, ["sum"])
    assert "cell B2: the formula has no saved result" in first
    assert second == {"sum": "3"}
    for query in ("SELECT * FROM input", "SELECT id FROM input WHERE \"Sum\" > '1'"):
        assert [row for row, _ in faults(path, query=query)] == [0, 1]
    assert read(path, query="SELECT id FROM input") == [{"id": "x"}, {"id": "y"}, {"id": ""}]


@pytest.mark.parametrize("address", ["XFD1", "ALL2", "ZZ60"])
def test_a_stray_cell_is_named(tmp_path, address):
    book = workbook(tmp_path / "a.xlsx", Data=[["id", "text"], *([n, "a"] for n in range(60))])
    book["Data"][address] = "oops"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(JobError, match=f"the value in {address} is a stray one"):
        read(tmp_path / "a.xlsx")


def test_a_damaged_workbook_is_named(tmp_path):
    workbook(path := tmp_path / "a.xlsx", Data=[["id", "text"], [1, "a"]])
    content, name = bytearray(path.read_bytes()), b"xl/worksheets/sheet2.xml"
    content[content.index(name) + len(name)] = 0xFF  # no kind of deflate block
    with pytest.raises(JobError, match=r"cannot read .*a\.xlsx.*decompressing"):
        read(saved(path, bytes(content)))


def test_what_stops_a_workbook_from_being_read_is_explained(tmp_path, monkeypatch):
    with pytest.raises(JobError, match=r"save it as \.xlsx"):
        read(saved(tmp_path / "a.xlsx", "id,text\n"))
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(JobError, match=r"pip install openpyxl.*\[xlsx\]"):
        read(tmp_path / "a.xlsx")

import datetime
import sys

import openpyxl
import pytest

from pipeline.errors import JobError
from tests.support.reading import read, saved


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


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook(path, Notes=[["about"], ["it"]], Data=[["text"], ["a"]])
    with pytest.raises(JobError, match=r"set input\.sheet to one of: 'Notes', 'Data'"):
        read(path)
    with pytest.raises(JobError, match="did you mean 'Data'"):
        read(path, sheet="data")
    assert read(path, sheet="Data") == [{"text": "a"}]


def test_a_formula_that_was_never_computed_is_named(tmp_path, caplog):
    workbook(tmp_path / "a.xlsx", Data=[["id", "sum"], ["x", "=1+1"]])
    assert read(tmp_path / "a.xlsx") == [{"id": "x", "sum": ""}]
    assert "such as B2, have no saved result" in caplog.text


def test_what_stops_a_workbook_from_being_read_is_explained(tmp_path, monkeypatch):
    with pytest.raises(JobError, match=r"save it as \.xlsx"):
        read(saved(tmp_path / "a.xlsx", "id,text\n"))
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(JobError, match=r"pip install openpyxl.*\[xlsx\]"):
        read(tmp_path / "a.xlsx")

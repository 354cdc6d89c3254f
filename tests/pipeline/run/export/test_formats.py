"""How each format holds values."""

import json
import os
from datetime import date
from pathlib import Path

import openpyxl
import pytest

from shardgen import JobError
from tests.support.projects import rows
from tests.support.reading import read_csv


def test_text_stays_text_in_csv(project):
    formulas, others = ["=1+1", "+1+1", "-1+1", "@SUM(1,1)", "\t=1", " =1", "-1\n=2"], ["a=b", "-5", "+1.5e3", "'x"]
    project.write("a.jsonl", [{"id": -n, "prompt": "a", "=text": text} for n, text in enumerate(formulas + others)])
    project.overrides = ["export.path=all.csv"]
    tokens = project.run().table()["generated_tokens"].to_pylist()
    columns = {name: values for name, *values in zip(*read_csv("all.csv"), strict=True)}
    assert columns["'=text"] == [f"'{text}" for text in formulas] + others
    assert columns["id"] == [str(-number) for number in range(11)]
    assert list(map(json.loads, columns["generated_tokens"])) == tokens
    project.run("export.escape_formulas=false")
    assert [row[2] for row in read_csv("all.csv")] == ["=text", *formulas, *others]


def test_values_that_a_format_lacks_become_text(project):
    project.write("a.jsonl", rows([0]))
    values = {
        "'=1+1'": "=1+1",
        "'#N/A'": "#N/A",
        "'007'": "007",
        "-2.5": -2.5,
        "true": True,
        "9007199254740993": "9007199254740993",
        "'a' || chr(27) || '_x0041_'": "a_x001B__x005F_x0041_",  # which Excel decodes, and openpyxl does not
        "TIMESTAMPTZ '2026-01-31 08:00:00+01'": "2026-01-31T07:00:00+00:00",
        "DATE '1850-01-01'": "1850-01-01",
        "'abc'::BLOB": "YWJj",
        "{'a': ['nan'::DOUBLE, '-inf'::DOUBLE]}": '{"a": [null, "-Infinity"]}',
    }
    selected = ", ".join(f"{value} AS c{index}" for index, value in enumerate(values))
    project.overrides = [f"export.query=SELECT {selected}, DATE '2026-01-31' AS \"=day\" FROM output"]
    for extension in ("xlsx", "jsonl", "csv"):
        project.run(f"export.path=all.{extension}")
    header, (*cells, day) = openpyxl.load_workbook("all.xlsx").active.rows
    assert [cell.value for cell in cells] == list(values.values())
    assert {cell.data_type for cell in [*header, *cells] if isinstance(cell.value, str)} == {"s"}
    assert day.value.date() == date(2026, 1, 31)
    line = json.loads(Path("all.jsonl").read_text())
    assert (line["c9"], line["c10"]) == ("YWJj", {"a": [None, "-Infinity"]})
    assert read_csv("all.csv")[1][9:] == ["YWJj", '{"a": [null, "-Infinity"]}', "2026-01-31"]


def test_a_workbook_cuts_nothing_off(project, asked, monkeypatch):
    project.write("a.jsonl", rows(range(3)))
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.run.export.formats.MAX_SHEET_ROWS", 3)
        with pytest.raises(JobError, match="it has 3 rows, and a sheet holds 2"):
            project.run("export.path=all.xlsx")
        assert not asked
    with pytest.raises(JobError, match="'text' is longer than a cell's 32,767"):
        project.run("export.path=all.xlsx", "export.query=SELECT repeat('a', 32768) AS text FROM output")
    assert not Path("all.xlsx").exists()


@pytest.mark.slow
def test_a_query_reads_exported_workbooks_as_text_and_their_cells_take_what_is_typed_as_text(project, asked):
    ids = ["007", "7", "_x000D_", "=1+1"]
    project.write("a.jsonl", [{"id": name, "prompt": name} for name in ids])
    project.run("export.path=review.xlsx", "export.query=SELECT id, NULL::TEXT AS note FROM output")
    workbook = openpyxl.load_workbook("review.xlsx")
    assert {cell.number_format for row in workbook.active.rows for cell in row} == {"@"}
    workbook.active["B2"] = "1/2"
    os.mkdir("checked")
    workbook.save("checked/monday.xlsx")
    summary = project.run("input.query=FROM input JOIN 'checked/*.xlsx' USING (id) ORDER BY id")
    found = summary.table().select(["id", "note"]).to_pydict()
    assert (found, len(asked)) == ({"id": sorted(ids), "note": ["1/2", "", "", ""]}, 4)
    with pytest.raises(JobError, match="cannot read a workbook: there is nothing at"):
        project.run("input.query=FROM input JOIN 'none.xlsx' USING (id)")

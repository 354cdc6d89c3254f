"""A job with `input.query` that runs every night, and `export`."""

import csv
import itertools
import json
import os
import shutil
from datetime import date
from pathlib import Path

import fsspec
import openpyxl
import pandas as pd
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import shardgen
from pipeline.run.export import Export
from pipeline.run.export.target import Target
from pipeline.storage.store import Store
from shardgen import JobError, RunError
from tests.support.commands import invoke
from tests.support.projects import Project, rows
from tests.support.stand_in import without_ray


@pytest.fixture
def asked(monkeypatch):
    return without_ray(monkeypatch)


@pytest.fixture
def project(zoo, tmp_path, monkeypatch, asked):
    monkeypatch.setattr("pipeline.resume.scan.PART_ROWS", 8)
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, zoo.path())


def test_a_rerun_computes_only_the_rows_that_are_new_to_the_result(project, asked):
    project.overrides = ["input.query=FROM input WHERE id % 2 = 0 ORDER BY id DESC", "prompt.template={{ id }} {{ n }}"]
    project.write("a.jsonl", rows(range(20), n=1))
    assert project.run().rows == 10
    project.write("b.jsonl", rows(range(20, 26), n=0.5))  # which makes floats of the others' `n`
    assert (project.run().rows_computed, len(asked)) == (3, 13)
    assert project.run("input.sample=4").rows_computed == 0
    assert project.run("input.query=null").rows_computed == 13
    project.assert_holds(project.fresh("input.query=null"))


def test_a_query_over_a_frame_keeps_its_index(project):
    frame = pd.DataFrame({"prompt": ["a", "b", "c"]})
    job = project.settings("input.path=null", "input.query=FROM input WHERE prompt > 'a'")
    assert shardgen.run(job, data=frame).to_pandas()["prompt"].to_dict() == {1: "b", 2: "c"}


def test_an_export_follows_the_output_and_needs_no_model(project, asked, bucket):
    project.write("a.jsonl", rows(range(20)))
    whole = project.run(f"export.path={project.folder}/new/all.parquet").table()
    assert pq.read_table(project.folder / "new/all.parquet").equals(whole)

    project.overrides = ["export.query=SELECT id, 'é,\"' AS text, 0.5 AS half FROM output WHERE id < 2"]
    project.run(f"export.path={bucket}/two.jsonl")
    lines = fsspec.filesystem("s3").cat(f"{bucket}/two.jsonl").splitlines()
    assert list(map(json.loads, lines)) == [{"id": number, "text": 'é,"', "half": 0.5} for number in range(2)]
    project.run(f"export.path={project.folder}/new/two.csv")
    with open(project.folder / "new/two.csv", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [["id", "text", "half"], ["0", 'é,"', "0.5"], ["1", 'é,"', "0.5"]]
    assert len(asked) == 20
    assert sorted(path.name for path in (project.folder / "new").iterdir()) == ["all.parquet", "two.csv"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["export.path=x.jsonl", "export.query=SELECT answer FROM output"], 'export.query: Binder Error.*"answer"'),
        (["export.path=out/x.parquet"], "inside output.path"),
        (["export.path=data/a.jsonl"], "among the input's files"),
        (["export.path=data/new/b.csv"], "input.path names"),
        (["export.path=link/b.jsonl"], "input.path names"),
        (["export.path=data/b.jsonl", "input.path=d*/*.jsonl"], "input.path names"),
        (["export.path=side.csv", "input.query=FROM input SEMI JOIN 'side.csv' USING (id)"], "input.query names"),
        (["export.path=side.csv", "input.query=FROM input SEMI JOIN side.csv USING (id)"], "input.query names"),
        (["export.path=side2.csv", "export.query=FROM read_csv(['side*.csv'])"], "export.query names"),
        (["export.path=side.csv", "prompt.few_shot.path=shots.csv", "prompt.few_shot.answer=a"], "few_shot.path names"),
        (["export.path=side.csv", "task=label", "label.choices=side.csv"], "label.choices names"),
        (["export.path=side.csv/x.csv"], "side.csv is not a folder"),
        (["export.path=folder.csv"], "not a regular file"),
        (["export.path=x.parquet", "export.query=SELECT INTERVAL 1 MONTH AS i FROM output"], "cannot hold"),
        (["export.path=x.xlsx", "export.escape_formulas=false"], "only to a .csv"),
        (["export.path=folder"], "must end in one of"),
        (["export.query=FROM output"], "give a path"),
    ],
)
def test_a_wrong_export_is_refused_before_any_row_is_computed(project, asked, keys, message):
    project.write("a.jsonl", rows(range(3)))
    Path("side.csv").write_text(side := "id,prompt,a\n0,b,c\n")
    Path("shots.csv").symlink_to("side.csv")
    Path("link").symlink_to("data")
    Path("folder.csv").mkdir()
    with pytest.raises(JobError, match=message):
        project.run(*keys, "export.overwrite=true")
    assert (asked, Path("side.csv").read_text()) == ([], side)


def test_a_run_that_does_not_succeed_leaves_the_last_export(project):
    path = project.folder / "all.csv"
    project.overrides = [f"export.path={path}", "export.query=SELECT id FROM output"]
    project.write("a.jsonl", rows(range(3)))
    project.run()
    before = path.read_text()
    project.write("b.jsonl", [{"id": 3, "prompt": None}])
    assert (invoke("run", project.job_file()).exit_code, path.read_text()) == (3, before)


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def exported_ids(path="all.csv"):
    return [int(row[0]) for row in read_csv(path)[1:]]


def test_a_file_that_is_anothers_or_was_edited_is_replaced_only_on_request(project, asked):
    project.overrides, path = ["export.path=all.csv"], Path("all.csv")
    project.write("a.jsonl", rows(range(3)))
    path.write_text("mine")
    with pytest.raises(JobError, match=r"no record of writing it.*export\.overwrite=true"):
        project.run("output.overwrite=true")
    assert (asked, path.read_text()) == ([], "mine")
    project.run("export.overwrite=true")
    path.touch()
    project.run("output.overwrite=true")

    project.write("b.jsonl", rows([3]))
    path.write_text(edited := path.read_text().replace("text 1", "text 7"))
    with pytest.raises(JobError, match="was changed after this job wrote it"):
        project.run()
    assert (len(asked), path.read_text()) == (6, edited)
    path.unlink()
    project.run()
    assert exported_ids() == [0, 1, 2, 3]


def test_a_file_that_is_edited_during_the_run_stays(project, monkeypatch):
    project.write("a.jsonl", rows(range(3)))
    begin = Export.begin
    monkeypatch.setattr(Export, "begin", lambda *arguments: (begin(*arguments), Path("all.csv").write_text("mine")))
    with pytest.raises(JobError, match="no record"):
        project.run("export.path=all.csv")
    assert Path("all.csv").read_text() == "mine"


def test_an_export_on_object_storage_is_checked_too(project, asked, bucket):
    project.write("a.jsonl", rows(range(3)))
    with pytest.raises(RunError, match=r"cannot create export\.path"):
        project.run(f"export.path=s3://absent-{bucket.removeprefix('s3://')}/all.csv")
    assert not asked
    project.overrides = [f"export.path={bucket}/all.csv"]
    project.run()
    project.run("export.query=SELECT id FROM output")
    fsspec.filesystem("s3").pipe(f"{bucket}/all.csv", b"mine")
    with pytest.raises(JobError, match="was changed"):
        project.run()


def test_a_replaced_file_keeps_its_mode_and_a_link_is_followed(project):
    project.write("a.jsonl", rows(range(2)))
    Path("private").touch()
    os.chmod("private", 0o640)
    Path("all.csv").symlink_to("private")
    project.run("export.path=all.csv", "export.overwrite=true")
    assert (exported_ids("private"), os.stat("private").st_mode & 0o777) == ([0, 1], 0o640)
    assert Path("all.csv").is_symlink()


def test_the_job_knows_its_file_after_a_kill_and_after_a_move(project, monkeypatch):
    project.write("a.jsonl", rows(range(2)))
    project.run("export.path=old/all.csv")
    project.write("b.jsonl", rows([2]))
    with monkeypatch.context() as patch:
        patch.setattr(Target, "replace", lambda *_: os.stat("the disk fails"))
        with pytest.raises(FileNotFoundError):
            project.run("export.path=old/all.csv")
    shutil.copytree("old", "new")
    for path in ("old/all.csv", "new/all.csv"):
        project.run(f"export.path={path}")
        assert exported_ids(path) == [0, 1, 2]


@pytest.mark.parametrize("export", ["{path: exports/all.csv}", "{path: exports/by_id, partition_by: id}"])
def test_the_next_run_removes_the_rows_that_a_killed_export_had_staged(project, monkeypatch, export):
    project.write("a.jsonl", rows(range(2)))
    with monkeypatch.context() as patch:
        real = Store.promote
        patch.setattr(Store, "promote", lambda store, *more: None if "/exports" in store.path else real(store, *more))
        for tidying in ("remove", "remove_folder"):
            patch.setattr(Store, tidying, lambda *_: None)
        project.run(f"export={export}")
    assert list(Path("exports").rglob(".*"))
    project.run(f"export={export}")
    assert not list(Path("exports").rglob(".*"))


@pytest.mark.parametrize("name", ["all.csv", "all.jsonl", "all.parquet"])
def test_an_export_without_a_record_is_known_by_its_rows(project, name):
    """As in a folder from before exports were recorded, or formulas escaped."""
    project.overrides = [f"export.path={name}", "export.query=SELECT id, '=' || prompt AS text FROM output"]
    project.write("a.jsonl", rows(range(10)))
    project.run(*(["export.escape_formulas=false"] if name == "all.csv" else []))
    (project.out / "_state/exports.json").unlink()
    record = project.out / "_job.json"
    record.write_text(record.read_text().replace("***", "'='"))  # such older folders also have the whole query
    own = Path(name).read_bytes()
    if name == "all.parquet":
        pq.write_table(pq.read_table(name).slice(1), name)
    else:
        Path(name).write_bytes(own.replace(b"text 1", b"text 7"))
    with pytest.raises(JobError, match="no record"):
        project.run()

    Path(name).write_bytes(own)
    project.write("b.jsonl", [{"id": 10, "prompt": None}])  # this run changes the output, and exports nothing
    assert invoke("run", project.job_file("export.query=SELECT id FROM output")).exit_code == 3
    project.write("b.jsonl", rows([10]))
    project.run()
    assert Path(name).read_bytes() != own


def test_a_trial_replaces_only_a_trials_export(project):
    project.overrides = ["export.path=all.csv"]
    project.write("a.jsonl", rows(range(4)))
    for limit in (1, 2):
        project.run(f"input.limit={limit}")
        assert exported_ids() == list(range(limit))
    project.run()
    project.run("input.limit=1", "export.query=SELECT id FROM output LIMIT 1")
    assert exported_ids() == [0, 1, 2, 3]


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


@pytest.mark.parametrize(
    "table",
    [
        "read_csv('te' || 'ams.csv', header = 'true')",
        "read_csv([name || '.csv' FOR name IN ['teams']])",
        "query('FROM ''te' || 'ams.csv''')",
    ],
)
def test_a_file_whose_name_a_query_computes_is_never_replaced(project, asked, table):
    project.write("a.jsonl", rows(range(2)))
    Path("teams.csv").write_text("id,team\n1,bug\n")
    project.overrides = [f"input.query=FROM input JOIN {table} USING (id)", "export.overwrite=true"]
    with pytest.raises(JobError, match=r"is where the job reads: input\.query names teams\.csv"):
        project.run("export.path=teams.csv")
    assert asked == []
    assert project.run("export.path=other.csv").rows == 1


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


def partitions(folder="parts"):
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in Path(folder).rglob("*.parquet")}


@pytest.mark.slow
def test_several_exports_one_of_them_partitioned(project):
    teams = ["a", "../b/c", "", None, "A=1 é%"]
    records = [{"id": number, "prompt": "p", "team": teams[number % 5]} for number in range(10)]
    project.write("a.jsonl", records)
    query = "SELECT id, team FROM output WHERE 'hunter2' IS NOT NULL"
    project.overrides = [f'export=[{{path: all.csv}}, {{path: parts/, partition_by: team, query: "{query}"}}]']
    project.overrides.append("output.removed_rows=move")
    project.run()
    read = ds.dataset("parts", partitioning="hive").to_table().sort_by("id")
    assert read.to_pylist() == [{"id": row["id"], "team": row["team"]} for row in records]
    assert (len(pd.read_csv("all.csv")), project.holds_text("hunter2")) == (10, False)
    before = partitions()
    project.write("a.jsonl", [row for row in records[1:] if row["team"] != ""])
    project.run()
    after = partitions()
    assert {name for name in before if before[name] != after.get(name)} == {
        f"team={a}/part-0.parquet" for a in ("a", "")
    }
    assert (len(pd.read_csv("all.csv")), len(os.listdir("parts")), Path("parts/_SUCCESS").exists()) == (7, 5, True)


@pytest.mark.slow
def test_a_partitioned_export_resumes_and_replaces_only_its_own_files(project, monkeypatch):
    project.overrides = ["export.path=parts", "export.partition_by=id", "input.id_column=id"]
    project.write("a.jsonl", rows(range(3), n=1))
    project.run()
    project.write("a.jsonl", rows(range(3), n=2))
    replace, calls = Target.replace, itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(Target, "replace", lambda *given: os.stat("the disk fails") if next(calls) else replace(*given))
        with pytest.raises(FileNotFoundError):
            project.run()
    assert (sorted(pq.read_table("parts")["n"].to_pylist()), Path("parts/_SUCCESS").exists()) == ([1, 1, 2], False)
    project.run()
    assert pq.read_table("parts")["n"].to_pylist() == [2, 2, 2]
    Path("parts/id=1/part-0.parquet").write_text("edited")
    with pytest.raises(JobError, match="was changed after this job wrote it"):
        project.run()
    Path("parts/notes.txt").touch()
    with pytest.raises(JobError, match=r"holds other files, such as notes\.txt"):
        project.run("export.overwrite=true")


@pytest.mark.slow
def test_a_partitioned_export_on_object_storage(project, bucket):
    project.overrides = [f"export.path={bucket}/parts", "export.partition_by=id", "output.removed_rows=move"]
    for count in (3, 2):
        project.write("a.jsonl", rows(range(count)))
        project.run()
    found = [path.partition("/parts/")[2] for path in fsspec.filesystem("s3").find(bucket)]
    assert found == ["_SUCCESS", "id=0/part-0.parquet", "id=1/part-0.parquet"]


@pytest.mark.parametrize(
    ("export", "message"),
    [
        ("[{path: a.csv}, {path: ./a.csv}]", "another of the job's exports"),
        ("[{path: p/a.csv}, {path: p, partition_by: id}]", "another of the job's exports"),
        ("[{path: a.csv}, {path: b.csv, query: FROM 'a.csv'}]", "where the job reads"),
        ("[{path: a.csv}, {paht: b.csv}]", "unknown key 'export.paht'"),
        ("[a.csv]", "export is a section of keys"),
        ("{path: p, partition_by: idd}", "did you mean 'id'"),
        ("{path: p, partition_by: generated_tokens}", "cast it to text"),
        ("{path: p.csv, partition_by: id}", "writes parquet"),
        ("{path: data/p, partition_by: id}", "where the job reads"),
        ("{path: data, partition_by: id}", "among the input's files"),
    ],
)
def test_wrong_exports_are_refused_before_any_row(project, asked, export, message):
    project.write("a.jsonl", rows([0]))
    with pytest.raises(JobError, match=message):
        project.run(f"export={export}")
    assert asked == []


@pytest.mark.slow
def test_what_folders_cannot_hold_is_refused(project, monkeypatch):
    project.overrides = ["export.path=parts", "export.partition_by=key"]
    project.write("a.jsonl", rows(range(3), key="k" * 300))
    with pytest.raises(JobError, match="too long for the name of a folder"):
        project.run()
    monkeypatch.setattr("pipeline.run.export.partitions.MAX_PARTITIONS", 2)
    with pytest.raises(JobError, match="over 2 partitions"):
        project.run("export.partition_by=id")
    assert not Path("parts").exists()

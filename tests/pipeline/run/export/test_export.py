"""When an export is written, and what is refused before any row is computed."""

import csv
import json
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest

from shardgen import JobError
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.reading import exported_ids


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


def test_a_trial_replaces_only_a_trials_export(project):
    project.overrides = ["export.path=all.csv"]
    project.write("a.jsonl", rows(range(4)))
    for limit in (1, 2):
        project.run(f"input.limit={limit}")
        assert exported_ids() == list(range(limit))
    project.run()
    project.run("input.limit=1", "export.query=SELECT id FROM output LIMIT 1")
    assert exported_ids() == [0, 1, 2, 3]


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

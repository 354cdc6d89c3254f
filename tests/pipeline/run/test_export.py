"""A job with `input.query` that runs every night, and `export`."""

import csv
import json

import fsspec
import pandas as pd
import pyarrow.parquet as pq
import pytest

import shardgen
from shardgen import JobError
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
        (["export.path=folder"], "must end in one of"),
        (["export.query=FROM output"], "give a path"),
    ],
)
def test_a_wrong_export_is_refused_before_any_row_is_computed(project, asked, keys, message):
    project.write("a.jsonl", rows(range(3)))
    with pytest.raises(JobError, match=message):
        project.run(*keys)
    assert not asked


def test_a_run_that_does_not_succeed_leaves_the_last_export(project):
    path = project.folder / "all.csv"
    project.overrides = [f"export.path={path}", "export.query=SELECT id FROM output"]
    project.write("a.jsonl", rows(range(3)))
    project.run()
    before = path.read_text()
    with pytest.raises(JobError, match="'generated_tokens' holds lists"):
        project.run("export.query=FROM output")
    project.write("b.jsonl", [{"id": 3, "prompt": None}])
    assert (invoke("run", project.job_file()).exit_code, path.read_text()) == (3, before)

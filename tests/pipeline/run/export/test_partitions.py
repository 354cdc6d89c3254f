"""`export.partition_by`."""

import itertools
import os
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from pipeline.run.export.target import Target
from shardgen import JobError
from tests.support.projects import rows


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

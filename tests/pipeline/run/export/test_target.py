"""Which files an export replaces."""

import os
import shutil
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest

from pipeline.run.export import Export
from pipeline.run.export.target import Target
from pipeline.storage.store import Store
from shardgen import JobError, RunError
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.reading import exported_ids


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

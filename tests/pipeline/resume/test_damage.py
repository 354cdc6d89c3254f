"""Someone has changed the output folder. What is intact is kept, and `_SUCCESS` never covers what is not."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from pipeline.output import integrity
from pipeline.resume.writer import OutputWriter
from shardgen import JobError, RunError
from tests.support.projects import rows


@pytest.fixture
def expected(project):
    project.overrides = ["decoding.temperature=1"]
    project.write("a.jsonl", rows(range(20)))
    return project.run().table().to_pylist()


def first_part(project):
    return project.out / next(iter(project.parts()))


def first_keys(project):
    return min((project.out / "_state/keys").iterdir())


def zero(path, start=0, end=None):
    content = bytearray(path.read_bytes())
    content[start:end] = bytes(len(content[start:end]))
    path.write_bytes(content)


def as_first_released(project):
    manifest = json.loads((project.out / "_manifest.json").read_text())
    del manifest["job_record"]
    for part in manifest["parts"]:
        del part["digest"], part["keys_digest"], part["stamp"]
    (project.out / "_manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "name", ["{} (copy).parquet", "{}.parquet.bak", "backup", "old/{}.parquet", "part-000007-00000-000001.parquet"]
)
def test_a_copy_of_a_part_is_named_and_left(project, expected, name):
    copy = project.out / name.format(first_part(project).stem)
    copy.parent.mkdir(exist_ok=True)
    shutil.copy(first_part(project), copy)
    for _ in range(2):  # the second finds no _SUCCESS
        with pytest.raises(JobError, match="is not one of the output's parts") as refusal:
            project.run()
    assert str(copy) in str(refusal.value)
    assert not (project.out / "_SUCCESS").exists()
    copy.unlink()
    assert project.run().rows_computed == 0
    project.assert_holds(expected)


def test_notes_may_lie_in_the_folder(project, expected):
    (project.out / "README.md").write_text("What this run was for")
    assert project.run().rows_computed == 0


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize("damage", [zero, lambda path: zero(path, 4, 300), lambda path: path.unlink()])
def test_a_damaged_part_is_made_again(project, expected, damage, is_first_release, caplog):
    if is_first_release:
        as_first_released(project)
    damage(part := first_part(project))
    with pytest.raises(JobError, match="different job"):
        project.run("decoding.seed=5")
    assert not (project.out / "_SUCCESS").exists()
    assert project.run().rows_computed == 8
    assert part.name in caplog.text
    project.assert_holds(expected)


def test_a_changed_part_is_left_alone_if_its_rows_cannot_be_computed_again(project, expected):
    project.overrides.append("output.removed_rows=keep")
    (project.data / "a.jsonl").unlink()
    project.write("b.jsonl", rows(range(20, 25)))
    project.run()
    part = first_part(project)
    original, table = part.read_bytes(), pq.read_table(part)
    pq.write_table(table.append_column("note", table["id"]), part)
    with pytest.raises(JobError, match=f"{part.name} was changed, and may hold rows"):
        project.run()
    assert "note" in pq.read_schema(part).names
    part.write_bytes(original)
    summary = project.run()
    assert (summary.rows_computed, summary.rows_kept) == (0, 20)
    part.unlink()
    assert project.run().rows_kept == 12


def test_a_metric_that_raises_leaves_a_finished_folder_as_it_was(project, monkeypatch):
    (project.folder / "raising_metric.py").write_text("def score(prediction, reference):\n    raise KeyError('no')\n")
    monkeypatch.syspath_prepend(project.folder)
    project.overrides = ["task=eval", "eval.reference_column=prompt"]
    project.write("a.jsonl", rows(range(20)))
    project.run()

    def without_leases():
        return {path: content for path, content in project.files().items() if path.parent.name != "runs"}

    before = without_leases()
    with pytest.raises(JobError, match="KeyError"):
        project.run("eval.metrics=[raising_metric:score]")
    assert without_leases() == before


def test_untouched_parts_are_not_read_to_be_checked(project, expected, monkeypatch):
    monkeypatch.setattr(integrity, "digest_of", lambda content: pytest.fail("a part was read"))
    assert project.run().rows_reused == 20


@pytest.mark.parametrize(("is_copied", "error"), [(True, JobError), (False, RunError)])
def test_a_change_during_the_run_gets_no_marker(project, monkeypatch, is_copied, error):
    project.write("a.jsonl", rows(range(20)))
    complete = OutputWriter.complete

    def meddle(writer):
        part = first_part(project)
        shutil.copy(part, project.out / "copy.parquet") if is_copied else zero(part)
        return complete(writer)

    monkeypatch.setattr(OutputWriter, "complete", meddle)
    with pytest.raises(error, match=r"\.parquet"):
        project.run()
    assert not (project.out / "_SUCCESS").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda project: first_keys(project).unlink(),
        lambda project: zero(first_keys(project)),
        lambda project: shutil.rmtree(project.out / "_state"),
        lambda project: (project.out / "_job.json").unlink(),
        lambda project: zero(project.out / "_job.json"),
    ],
)
def test_lost_keys_or_a_lost_job_record_cost_no_row(project, expected, damage, caplog):
    damage(project)
    with pytest.raises(JobError, match="different job"):
        project.run("decoding.seed=5")
    project.write("b.jsonl", rows([20, 3]))
    assert project.run().rows_computed == 2
    project.assert_holds(project.fresh())
    caplog.clear()
    assert project.run().rows_computed == 0
    assert "damaged" not in caplog.text
    assert json.loads((project.out / "_job.json").read_text())["format_version"] == 3


def test_a_changed_part_without_keys_is_computed_again_unless_its_rows_would_be_lost(project, expected):
    first_keys(project).unlink()
    project.write("a.jsonl", rows(range(1, 20)))
    with pytest.raises(JobError, match="may hold rows that the input no longer has"):
        project.run("output.removed_rows=keep")
    assert project.listed() == expected
    assert project.run().rows_computed == 7
    project.assert_holds(project.fresh())


@pytest.mark.parametrize("lost", [["_job.json"], ["_manifest.json"], ["_job.json", "_manifest.json"]])
def test_a_folder_that_cannot_say_what_it_holds_is_only_overwritten(project, expected, lost):
    as_first_released(project)
    for name in lost:
        (project.out / name).unlink()
    before = project.parts()
    with pytest.raises(JobError, match=f"has lost its {lost[0]}"):
        project.run()
    assert project.parts() == before
    assert project.run("output.overwrite=true").rows_computed == 20
    project.assert_holds(expected)

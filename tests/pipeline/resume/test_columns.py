"""`output.columns`: a folder holds only those, and reruns stay exact."""

import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

from shardgen import Job, JobError, run
from tests.support.projects import rows

NARROW = "output.columns=[generated_text, id]"


def only(table, *names):
    return [{name: row[name] for name in names} for row in table]


def test_the_list_changes_freely_between_top_ups(project):
    project.overrides = ["decoding.temperature=1", "decoding.n=2"]
    project.write("a.jsonl", rows(range(10), note="n"))
    assert project.run(NARROW).table().column_names == ["generated_text", "id"]
    before = project.parts()
    project.write("b.jsonl", rows(range(10, 12), note="n"))
    assert project.run(NARROW).rows_computed == 2
    assert before.items() <= project.parts().items()
    whole = project.fresh()
    project.assert_holds(only(whole, "generated_text", "id"))
    assert project.run("output.columns=[note, generated_tokens]").rows_computed == 0
    project.assert_holds(only(whole, "note", "generated_tokens"))
    assert project.run().rows_computed == 0
    project.assert_holds(whole)
    assert not list((project.out / "_state/hidden").iterdir())


def test_input_that_is_left_out_is_copied_nowhere(project):
    project.write("a.jsonl", [*rows(range(3)), {"id": 3}])
    summary = project.run("output.columns=id")
    assert (summary.rows_failed, summary.first_error) == (1, "'prompt' is null")
    (hidden,) = (project.out / "_state/hidden").iterdir()
    assert "prompt" not in pq.read_schema(hidden).names
    assert "text 1" not in (project.out / "_report.html").read_text()


def test_scores_need_no_written_column(project):
    project.overrides = ["task=eval", "eval.reference_column=first", "output.columns=id"]
    project.write("a.jsonl", rows(range(4), first="x", second="x"))
    texts = [row["generated_text"] for row in project.fresh("output.columns=null")]
    pairs = zip(rows(range(4)), texts, strict=True)
    records = [row | {"first": text, "second": "x", "half": row["id"] % 2} for row, text in pairs]
    project.write("a.jsonl", records)
    assert project.run().metrics["exact_match"]["value"] == 1
    summary = project.run("eval.reference_column=second", "eval.group_column=half")
    assert (summary.rows_computed, summary.metrics["exact_match"]["value"], list(summary.groups)) == (0, 0, ["0", "1"])


def test_kept_rows_can_get_their_columns_back(project):
    project.overrides = ["output.removed_rows=keep", "input.id_column=id"]
    project.write("a.jsonl", rows(range(6)))
    whole = project.fresh()
    project.run(NARROW)
    project.write("a.jsonl", rows(range(3)))
    assert project.run(NARROW).rows_kept == 3
    assert project.run().rows_computed == 0
    project.assert_holds(whole)


@pytest.mark.parametrize("first", ["input.limit=5", "output.removed_rows=keep"])
def test_no_copy_of_a_column_that_is_left_out_outlasts_its_reason(project, first):
    project.overrides = ["output.columns=[id, generated_text]"]
    project.write("a.jsonl", rows(range(2), ssn="SECRET"))
    project.write("b.jsonl", rows(range(2, 9), ssn="SECRET"))
    project.run(first)
    assert project.holds_text("SECRET") == first.endswith("keep")
    project.run()
    assert not project.holds_text("SECRET")


def test_a_column_that_unread_rows_do_not_store_is_refused(project):
    project.write("a.jsonl", rows(range(6)))
    project.run(NARROW)
    project.write("a.jsonl", rows(range(2)))
    before = project.files()
    with pytest.raises(JobError, match="needs the column 'prompt' of finished rows"):
        project.run("output.removed_rows=keep")
    assert project.files() == before
    project.write("a.jsonl", rows(range(6)))
    assert project.run().rows_computed == 0
    project.assert_holds(project.fresh())


@pytest.mark.parametrize(("lost", "num_computed"), [("keys", 0), ("hidden", 10)])
def test_lost_state_is_mended(project, lost, num_computed):
    project.write("a.jsonl", rows(range(10)))
    expected = project.run(NARROW).table().to_pylist()
    shutil.rmtree(project.out / "_state" / lost)
    assert project.run(NARROW).rows_computed == num_computed
    project.assert_holds(expected)


def test_a_frame_keeps_its_index(project):
    frame = pd.DataFrame(rows(range(3)), index=["a", "b", "c"])
    job = Job(model={"name": project.model}, output={"path": project.out, "columns": ["generated_text"]})
    found = run(job, data=frame).table().to_pandas()
    assert (list(found.index), list(found.columns)) == (["a", "b", "c"], ["generated_text"])


@pytest.mark.parametrize(
    ("columns", "message"), [("[id, generated_txt]", "did you mean 'generated_text'"), ("[id, id]", "'id' twice")]
)
def test_a_wrong_list_is_refused(project, columns, message):
    project.write("a.jsonl", rows(range(2)))
    with pytest.raises(JobError, match=message):
        project.run(f"output.columns={columns}")

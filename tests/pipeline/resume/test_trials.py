"""A run with `input.limit` or `input.sample` is marked as a trial, and changes nothing that a whole run wrote."""

import json

import pyarrow.parquet as pq
import pytest

from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.reading import read


def markers(folder):
    return [name for name in ("_SUCCESS", "_TRIAL") if (folder / name).exists()]


def test_a_limit_can_be_raised_until_it_leaves_no_row_out(project, caplog):
    project.write("a.jsonl", rows(range(12)))
    project.write("b.jsonl", rows(range(12, 25)))
    for limit, num_computed, num_rows in ((3, 3, 3), (14, 11, 14), (5, 0, 14)):
        summary = project.run(f"input.limit={limit}")
        assert (summary.trial, summary.rows_computed, markers(project.out)) == (True, num_computed, ["_TRIAL"])
        assert len(read(project.out)) == num_rows
    assert "is the output of a trial" in caplog.text
    summary = project.run("input.limit=99")
    assert (summary.trial, summary.rows_computed, markers(project.out)) == (False, 11, ["_SUCCESS"])
    project.assert_holds(project.fresh())


@pytest.mark.parametrize(
    "change",
    [
        ["questions={queue: {ask: A}, gist: {ask: B}}"],
        ["questions={gist: {ask: B}}"],
        ["questions.team.ask=Edited", "output.redo=team"],
        ["output.columns=[gist]", "output.removed_rows=drop"],
    ],
)
def test_a_trial_leaves_a_whole_run_as_it_is_and_its_answers_are_kept(project, asked, change):
    export = project.folder / "export.csv"
    project.overrides = ["questions={team: {ask: A}, gist: {ask: B}}"]
    project.write("a.jsonl", rows(range(20)))
    project.run(f"export.path={export}")
    before = project.whole_run(), export.read_bytes()
    asked.clear()
    trial = project.run(*change, "input.sample=2", f"export.path={export}")
    num_asked = len(asked)
    assert (project.whole_run(), export.read_bytes()) == before
    assert (trial.output, trial.rows, trial.rows_kept) == (f"{project.out}/_last_trial", 2, 18)
    assert markers(project.out / "_last_trial") == ["_TRIAL"]
    assert (
        trial.table().to_pylist() == pq.read_table(trial.output).to_pylist() == project.fresh(*change, "input.sample=2")
    )
    status = json.loads(invoke("status", project.out, "--json").stdout)
    assert (status["trial"], status["rows"], status["summary"]["rows"]) == (True, 2, 20)

    assert project.run().rows_computed == 0
    assert not (project.out / "_last_trial").exists()
    assert project.run(*change).rows_computed == (18 if num_asked else 0)
    project.assert_holds(project.fresh(*change))


def test_a_trial_with_other_columns_leaves_the_rows_of_an_earlier_trial(project):
    project.write("a.jsonl", rows(range(9)))
    project.run("questions.a.ask=A", "input.limit=6")
    before = project.whole_run()
    assert project.run("questions.b.ask=B", "input.limit=2").table().column_names[2:] == ["b", "b_error"]
    assert project.whole_run() == before
    assert project.run("questions.b.ask=B", "input.limit=6").rows_computed == 4
    assert pq.read_table(project.out).column_names[2:] == ["b", "b_error"]


def test_a_trial_that_adds_nothing_gives_the_whole_output(project):
    project.write("a.jsonl", rows(range(5)))
    assert project.run().table() == project.run("input.limit=2").table()
    project.write("a.jsonl", rows(range(9)))
    assert project.run("input.limit=7").table().to_pylist() == project.fresh()[:7]


def test_the_command_says_that_it_was_a_trial(project):
    project.write("a.jsonl", rows(range(5)))
    project.run()
    assert "leaves the output as it is" in invoke("plan", project.job_file("input.limit=2")).stdout
    assert invoke("run", project.job_file("input.limit=2")).stdout.startswith("a trial of 2 rows")

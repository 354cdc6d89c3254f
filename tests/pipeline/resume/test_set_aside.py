"""No answer is deleted unless the user asks: `_removed/`, answers that are set aside, and `shardgen prune`."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from shardgen import JobError
from tests.support.commands import invoke
from tests.support.kills import run_until
from tests.support.projects import rows

IDS = "input.id_column=id"


def test_up_to_a_tenth_of_the_rows_move_by_themselves_and_more_only_on_request(project):
    project.write("a.jsonl", rows(range(20)))
    everything = project.run().table().to_pylist()
    project.write("a.jsonl", rows(range(18)))
    assert project.run().rows_dropped == 2
    assert pq.read_table(project.out / "_removed").to_pylist() == everything[18:]
    project.write("a.jsonl", rows(range(3, 18)))
    before = project.files()
    with pytest.raises(JobError, match="3 of 18 finished rows are gone"):
        project.run()
    assert project.files() == before
    for _ in range(2):
        assert project.run("output.removed_rows=keep").rows_kept == 3
        assert sorted(project.listed(), key=lambda row: row["id"]) == everything[:18]
    project.run("output.removed_rows=move")
    project.assert_holds(everything[3:18])
    assert project.removed() == everything[:3] + everything[18:]

    project.write("a.jsonl", rows(range(1, 20)))
    assert project.run().rows_computed == 0
    assert project.removed() == everything[:1]


@pytest.mark.parametrize("keys", [[], [IDS, "decoding.temperature=1", "decoding.n=2", "output.columns=[id]"]])
def test_a_rolling_window_keeps_its_history(project, keys):
    project.overrides = keys
    for day in range(11):
        project.write(f"{day:02}.jsonl", rows([day]))
    project.run()
    for day in range(3):
        (project.data / f"{day:02}.jsonl").unlink()
        project.write(f"{day + 11}.jsonl", rows([day + 11]))
        assert project.run().rows_dropped == 1
    assert {row["id"] for row in project.removed()} == {0, 1, 2}
    project.write("back.jsonl", rows(range(3)))
    assert project.run("output.columns=null").rows_computed == 0
    project.assert_holds(project.fresh("output.columns=null"))
    assert not (project.out / "_removed").exists()


def test_drop_leaves_no_copy_of_a_row_or_of_its_earlier_answers(project):
    project.overrides = [IDS, "questions.kept.ask=A"]
    project.write("a.jsonl", rows(range(3)))
    first = project.run("questions.dropped.ask=B").table().to_pylist()
    project.run()
    assert project.holds_text(first[0]["dropped"])
    project.write("a.jsonl", [{"id": 1, "prompt": "edited"}, *rows([2])])
    project.run("output.removed_rows=drop")
    for text in ("text 0", first[0]["kept"], first[0]["dropped"], first[1]["kept"]):
        assert not project.holds_text(text)
    summary = project.run("questions.dropped.ask=B")
    assert summary.questions["dropped"]["rows_computed"] == 1


@pytest.mark.parametrize("change", ["delete", "edit"])
def test_the_folder_of_removed_rows_is_the_users_to_change(project, change):
    project.write("a.jsonl", rows(range(20)))
    project.run()
    project.write("a.jsonl", rows(range(19)))
    project.run()
    (part,) = (project.out / "_removed").iterdir()
    shutil.rmtree(part.parent) if change == "delete" else part.write_text("mine")
    project.write("a.jsonl", rows(range(20)))
    assert project.run().rows_computed == 1
    project.assert_holds(project.fresh())
    assert part.exists() == (change == "edit")


def test_prune_leaves_only_the_output(project, monkeypatch):
    project.overrides = [IDS, "output.removed_rows=move", "questions.kept.ask=A"]
    project.write("a.jsonl", rows(range(4)))
    first = project.run("questions.dropped.ask=An old question").table().to_pylist()
    project.write("a.jsonl", [{"id": 1, "prompt": "edited"}, *rows([2, 3])])
    expected = project.run().table().to_pylist()
    (tried,) = project.run("questions.tried.ask=A new question", "input.limit=1").table().to_pylist()
    gone = ["text 0", first[0]["kept"], first[1]["kept"], first[2]["dropped"], tried["tried"], "An old", "A new"]
    assert all(map(project.holds_text, gone))

    pruned = invoke("prune", project.out)
    assert (pruned.exit_code, "1 removed rows" in pruned.stdout, "dropped, tried" in pruned.stdout) == (0, True, True)
    assert not any(map(project.holds_text, gone))
    project.assert_holds(expected)
    status = json.loads(invoke("status", project.out, "--json").stdout)
    assert (status["state"], status["summary"]["rows"]) == ("succeeded", 3)
    assert project.run().rows_computed == 0

    project.write("b.jsonl", rows([0]))
    assert not run_until(project, monkeypatch, 8)
    for folder, problem in ((project.out, "did not finish"), (project.folder / "none", "no run has written")):
        refused = invoke("prune", folder)
        assert (refused.exit_code, problem in refused.stderr) == (2, True)

"""What a finished run leaves on file, and when."""

import json
from contextlib import contextmanager

import pytest

from pipeline.output import reader
from pipeline.run import session
from tests.support.commands import invoke
from tests.support.projects import rows
from tests.support.stand_in import RealEngine, without_ray


def on_file(project):
    return json.loads((project.out / "_summary.json").read_text())


def status(project):
    return json.loads(invoke("status", project.out, "--json").stdout)


def test_the_figures_of_the_last_computation_outlast_runs_that_need_no_model(project):
    project.write("a.jsonl", rows(range(4)))
    first = project.run()
    assert first.last_computation is None
    for overrides in ([], ["output.columns=id"], []):
        assert project.run(*overrides).prompt_tokens == 0
        last = on_file(project)["last_computation"]
        assert (last["rows_computed"], last["prompt_tokens"]) == (4, first.prompt_tokens)
        assert last["actors"][0]["dtype"] == first.actors[0]["dtype"]
    project.write("b.jsonl", rows([4]))
    assert project.run().last_computation is None
    assert project.run().last_computation["rows_computed"] == 1


def test_the_folder_is_finished_and_released_before_ray_is_stopped(project, monkeypatch):
    connect, seen = session.connect, []

    @contextmanager
    def watching():
        with connect() as cluster:
            yield cluster
        seen.append(((project.out / "_SUCCESS").exists(), status(project)["state"]))

    monkeypatch.setattr(session, "connect", watching)
    project.write("a.jsonl", rows(range(4)))
    project.run()
    assert seen == [(True, "succeeded")]


@pytest.mark.parametrize("keys", ["decoding.n=2", "questions={a: {ask: A, n: 2}, b: {ask: B}}"])
def test_rows_that_were_cut_off_are_counted_once_each(project, monkeypatch, keys):
    without_ray(monkeypatch, RealEngine)
    project.overrides = ["decoding={max_new_tokens: 2, min_new_tokens: 2, temperature: 1}", keys]
    project.write("a.jsonl", [*rows(range(5)), {"prompt": None}])
    assert project.run("output.max_error_rate=1").rows_cut_off == 5
    printed = invoke("run", project.job_file("output.max_error_rate=1")).stdout
    assert ("5 cut off by" if "questions" in keys else "5 rows were cut off by") in printed
    assert "<b>5</b>cut off" in (project.out / "_report.html").read_text()


def test_a_label_job_has_a_rate_of_rows_and_none_of_tokens(project, monkeypatch):
    without_ray(monkeypatch, RealEngine)
    project.write("a.jsonl", rows(range(3)))
    assert project.run("task=label", "label.choices=[aye, nay]").rows_cut_off == 0
    shown = invoke("status", project.out).stdout
    assert ("rows/s" in shown, "tokens/s" in shown) == (True, False)


def test_more_questions_do_not_open_a_part_more_often(project, monkeypatch):
    opened, read_part = [], reader.read_part
    monkeypatch.setattr(reader, "read_part", lambda *arguments: opened.append(1) or read_part(*arguments))
    project.write("a.jsonl", rows([0]))
    counts = []
    for count in (2, 6):
        opened.clear()
        project.fresh(f"questions={json.dumps({f'q{number}': {'ask': str(number)} for number in range(count)})}")
        counts.append(len(opened))
    assert counts[0] == counts[1] > 0

"""Folders of each format version must open and resume in every later release. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shardgen import Job, run
from tests.support.stand_in import RealEngine, without_ray

FOLDER = Path(__file__).parent / "version_1"
JOB = {
    "model": {"name": "model"},
    "input": {"path": "rows.jsonl"},
    "prompt": {"template": "Note: {{ text }} {{ tags }}"},
    "decoding": {"max_new_tokens": 5, "temperature": 1, "n": 2},
    "output": {"max_error_rate": 0.2},
}
# On the model and the rows of version 1.
QUESTIONS_JOB = {
    "model": {"name": "model"},
    "input": {"path": "rows.jsonl"},
    "prompt": {"template": "Note: {{ text }}"},
    "questions": {
        "kind": {"ask": "{{ choices | join(' or ') }}?", "choices": ["a", "b"]},
        "story": {"ask": "Tell of {{ tags }}", "max_new_tokens": 5, "temperature": 1, "n": 2},
        "facts": {"ask": "JSON", "json_schema": {"enum": [1, 2]}},
    },
    "output": {"max_error_rate": 0.2, "columns": ["n", "kind", "story", "story_error", "facts"]},
}
# On the model of version 1. Its folder was then asked the second set of questions, lost a row, and had a trial.
OBJECTS_JOB = {
    "model": {"name": "model"},
    "input": {"path": "objects.jsonl", "id_column": "n"},
    "prompt": {"template": "Note: {{ about }}"},
    "decoding": {"max_new_tokens": 5},
    "output": {"path": "finished", "removed_rows": "move"},
}
FIRST_QUESTIONS = {"kind": {"ask": "Which?", "choices": ["a", "b"]}, "story": {"ask": "Tell of {{ tags }}"}}
SECOND_QUESTIONS = {"kind": {"ask": "Which now?", "choices": ["a", "b"]}, "tale": FIRST_QUESTIONS["story"]}
TRIED_QUESTIONS = {"tried": {"ask": "Why?"}}


@pytest.mark.parametrize(("name", "num_left"), [("finished", 0), ("half_finished", 4)])
def test_it_resumes_to_the_rows_that_version_1_wrote(tmp_path, monkeypatch, name, num_left):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    without_ray(monkeypatch, RealEngine)
    summary = run(Job(**JOB | {"output": JOB["output"] | {"path": name}}))
    assert (summary.rows, summary.rows_computed, summary.succeeded) == (10, num_left, True)
    assert summary.table().equals(pq.read_table(FOLDER / "finished"))
    assert pq.read_table(name).equals(summary.table())
    assert json.loads(Path(name, "_job.json").read_text())["format_version"] == 3
    assert run(Job(**JOB | {"output": JOB["output"] | {"path": name}})).rows_computed == 0


@pytest.mark.parametrize(("name", "num_left"), [("finished", 0), ("half_finished", 4)])
def test_it_resumes_to_the_rows_that_version_2_wrote(tmp_path, monkeypatch, name, num_left):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    shutil.copytree(FOLDER.with_name("version_2") / name, "out")
    without_ray(monkeypatch, RealEngine)
    summary = run(Job(**QUESTIONS_JOB | {"output": QUESTIONS_JOB["output"] | {"path": "out"}}))
    assert (summary.rows, summary.rows_computed, summary.succeeded) == (10, num_left, True)
    assert summary.table().equals(pq.read_table(FOLDER.with_name("version_2") / "finished"))
    assert pq.read_table("out").equals(summary.table())


def test_it_finds_all_that_version_3_set_aside(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER.with_name("version_3"), tmp_path / "copy"))
    shutil.copytree(FOLDER / "model", "model")
    asked = without_ray(monkeypatch, RealEngine)
    output = OBJECTS_JOB["output"] | {"redo": ["kind"]}
    for questions, expected in ((SECOND_QUESTIONS, "second.parquet"), (FIRST_QUESTIONS, "first.parquet")):
        summary = run(Job(**OBJECTS_JOB | {"questions": questions, "output": output}))
        assert (summary.table().to_pylist(), asked) == (pq.read_table(expected).to_pylist(), [])
    assert run(Job(**OBJECTS_JOB | {"questions": TRIED_QUESTIONS})).rows_computed == 3

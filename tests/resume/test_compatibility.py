"""Folders of format version 1 must open and resume in every later release. Never regenerate them."""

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


@pytest.mark.parametrize(("name", "num_left"), [("finished", 0), ("half_finished", 4)])
def test_it_resumes_to_the_rows_that_version_1_wrote(tmp_path, monkeypatch, name, num_left):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    without_ray(monkeypatch, RealEngine)
    summary = run(Job(**JOB | {"output": JOB["output"] | {"path": name}}))
    assert (summary.rows, summary.rows_computed, summary.succeeded) == (10, num_left, True)
    assert summary.table().equals(pq.read_table(FOLDER / "finished"))
    assert pq.read_table(name).equals(summary.table())

"""Every example runs as it is written, on a tiny model in place of its own."""

import shutil

import pyarrow.parquet as pq
import pytest

from pipeline.spec.loading import read_settings
from shardgen import Job
from tests.support.commands import CHECKOUT, invoke


@pytest.mark.parametrize(
    ("jobs", "column"),
    [
        ("tickets/job", "predicted_label"),
        ("extraction/job", "parsed"),
        ("eval/job", "numeric_match"),
        ("transcription/job", "wer"),
        ("judge/answer judge/judge", "judge_predicted_label"),
    ],
)
def test_it_runs(zoo, asked, tmp_path, monkeypatch, jobs, column):
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    model = zoo.path("whisper") if column == "wer" else zoo.path(max_position_embeddings=2048)
    for job in jobs.split():
        result = invoke(
            "run", f"examples/{job}.yaml", f"model.name={model}", "input.limit=2", "output.max_error_rate=1"
        )
        assert result.exit_code == 0, result.stderr
    table = pq.read_table(read_settings(f"examples/{job}.yaml")["output"]["path"])
    assert (column in table.column_names, len(asked) >= 2) == (True, True)


@pytest.mark.parametrize("name", ["gsm8k", "banking77"])
def test_the_jobs_for_hub_data_are_valid(name):
    assert Job(**read_settings(str(CHECKOUT / f"examples/hub/{name}.yaml"))).task in ("eval", "label")

"""Every example runs as it is written, on a tiny model in place of its own."""

import shutil

import pyarrow.parquet as pq
import pytest

from pipeline.spec.loading import read_settings
from shardgen import Job
from tests.support.commands import CHECKOUT, invoke
from tests.support.vision import vision_model


@pytest.mark.parametrize(
    ("jobs", "column"),
    [
        ("tickets/job", "predicted_label"),
        ("images/job", "predicted_label"),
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
    if jobs == "images/job":
        model = vision_model(zoo, "smolvlm")
    # The tiny model has a token for each byte, so the longest order that the schema allows needs more of them.
    overrides = ["decoding.max_new_tokens=1000"] if column == "parsed" else []
    for job in jobs.split():
        result = invoke("run", f"examples/{job}.yaml", f"model.name={model}", "input.limit=2", *overrides)
        assert result.exit_code == 0, result.stderr
        output = read_settings(f"examples/{job}.yaml")["output"]
        table = pq.read_table(output["path"])
        assert table[output.get("prefix", "") + "error"].to_pylist() == [None, None]
    assert (table[column].null_count, len(asked)) == (0, 2 * len(jobs.split()))


@pytest.mark.parametrize("name", ["gsm8k", "banking77"])
def test_the_jobs_for_hub_data_are_valid(name):
    assert Job(**read_settings(str(CHECKOUT / f"examples/hub/{name}.yaml"))).task in ("eval", "label")

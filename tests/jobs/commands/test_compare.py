"""Ranking several outputs. tests/jobs/scoring/test_eval.py has the comparison of two."""

import json
import shutil
from pathlib import Path

import pytest

import shardgen
from jobs.scoring.statistics import tango
from tests.support.commands import invoke
from tests.support.stand_in import without_ray

MARKUP = "<script>alert(1)</script>"
SWEEP = {"prompt.system": {"poor": MARKUP, "best": "b", "close": "c"}}
NUM_RIGHT = {"poor": 10, "best": 30, "close": 29}


@pytest.fixture(scope="module")
def sweep(zoo, tmp_path_factory):
    """Each run is right on its first rows, since its own answers are among their references."""
    job = {"model": {"name": zoo.path()}, "output": {"path": tmp_path_factory.mktemp("sweep")}, "sweep": SWEEP}
    rows = [{"id": number, "prompt": f"text {number}", "answer": ["none"]} for number in range(40)]
    with pytest.MonkeyPatch.context() as patch:
        without_ray(patch)
        for summary, count in zip(shardgen.run(job, rows).values(), NUM_RIGHT.values(), strict=True):
            for row, text in zip(rows[:count], summary.table()["generated_text"].to_pylist(), strict=False):
                row["answer"].append(text)
        return shardgen.run(job | {"task": "eval", "eval": {"metrics": ["exact_match", "wer"]}}, rows)


def test_a_sweep_is_ranked_against_its_best_run(sweep):
    found = shardgen.compare(sweep)
    entries = found["rankings"][0]["entries"]
    assert [found["runs"][entry["run"]]["settings"]["prompt.system"] for entry in entries] == ["b", "c", MARKUP]
    assert [(entry["rank"], entry["score"]["value"], entry["is_worse"]) for entry in entries] == [
        (1, 30 / 40, None),
        (2, 29 / 40, False),
        (3, 10 / 40, True),
    ]
    assert tuple(entries[2]["difference"].values()) == pytest.approx((-0.5, *tango(0, 20, 40)))
    # The last run only scored again, so these come from the one before.
    first = sweep["prompt.system-poor"].last_computation
    assert (entries[2]["prompt_tokens"], entries[2]["generated_tokens"]) == (first["prompt_tokens"], 40)
    assert (found["runs"][0]["seconds"], found["runs"][0]["seconds_are_scaled"]) == (first["generation_seconds"], False)


def test_an_error_rate_ranks_lowest_first_and_equal_runs_share_a_rank(sweep):
    poor, best, _ = sweep.values()
    entries = shardgen.compare(poor, best, best, metric="wer")["rankings"][0]["entries"]
    assert [(entry["run"], entry["rank"], entry["rows_with_other_answers"]) for entry in entries] == [
        (1, 1, 0),
        (2, 1, 0),
        (0, 3, 40),
    ]
    assert shardgen.compare(poor, best, lower_is_better=True)["rankings"][0]["entries"][0]["run"] == 0
    assert "did you mean 'wer'" in invoke("compare", sweep.output, "--metric", "werr").stderr


def test_the_command_leaves_out_unfinished_runs_and_writes_a_page_in_which_text_stays_text(sweep, tmp_path):
    folder = Path(shutil.copytree(sweep.output, tmp_path / "copy"))
    shutil.rmtree(folder / "prompt.system-close")
    result = invoke("compare", folder)
    assert "left out: prompt.system-close" in result.stdout
    assert result.stdout.index("prompt.system-best") < result.stdout.index("prompt.system-poor")
    page = (folder / "_comparison.html").read_text()
    assert ("<script" in page, "&lt;script&gt;alert(1)" in page, page.count("<circle")) == (False, True, 4)
    assert invoke("compare", folder, "--html", folder / "_sweep.json").exit_code == 2


def test_questions_without_scores_are_listed_on_the_rows_that_all_have(zoo, monkeypatch, tmp_path):
    without_ray(monkeypatch)
    job = {"model": {"name": zoo.path()}, "questions": {"gist": {"ask": "Gist?"}}}
    runs = [
        shardgen.run(job, ["a", "b", "c"]),
        shardgen.run(job | {"questions": {"gist": {"ask": "In short?"}, "more": {"ask": "More?"}}}, ["c", "d", "b"]),
        shardgen.run(job, ["c", "b", "a", "e"]),
    ]
    found = json.loads(invoke("compare", *(run.output for run in runs), "--json", "--html", tmp_path / "a.html").stdout)
    (ranking,) = found["rankings"]
    assert (found["rows"], found["questions_left_out"], ranking["metric"]) == (2, ["more"], None)
    assert [entry["rows_with_other_answers"] for entry in ranking["entries"]] == [0, 2, 0]
    assert found["runs"][2]["seconds"] == pytest.approx(runs[2].generation_seconds / 2, abs=1e-3)
    assert "In short?" in (tmp_path / "a.html").read_text()


def test_an_output_without_any_score_comes_last(tmp_path):
    job = {
        "task": "eval",
        "eval": {"prediction_column": "given"},
        "sweep": {"eval.reference_column": ["none", "right"]},
    }
    found = shardgen.compare(shardgen.run(job, [{"given": "a", "right": "a", "none": None}]), html=tmp_path / "a.html")
    assert [(entry["run"], entry["score"]["value"]) for entry in found["rankings"][0]["entries"]] == [(1, 1), (0, None)]
    assert "none (no interval)" in str(found)

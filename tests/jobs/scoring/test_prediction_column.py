"""`eval.prediction_column`: scores with no model."""

import json

import pytest

import shardgen
from pipeline.cluster import head
from pipeline.run import session
from shardgen import JobError
from tests.support.commands import invoke, job_file

JOB = {"task": "eval", "eval": {"prediction_column": "prediction", "metrics": ["exact_match", "numeric_match"]}}
ROWS = [
    {"id": 1, "prediction": "4", "other": 4, "answer": "4"},
    {"id": 2, "prediction": "It is 1,000.", "other": 1, "answer": "1000"},
    {"id": 3, "prediction": "7", "other": 2, "answer": "8"},
    {"id": 4, "prediction": "7", "other": 3, "answer": None},
]


@pytest.fixture(autouse=True)
def no_ray_and_no_model(monkeypatch):
    for module, name in ((session, "connect"), (session, "resolve_models"), (head, "Head")):
        monkeypatch.setattr(module, name, None)


def test_the_command_scores_and_tops_up(tmp_path):
    def scores(rows):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        paths = "--input", tmp_path / "a.jsonl", "--output", tmp_path / "out", "input.id_column=id"
        return invoke("eval", "--prediction-column", "prediction", "--metric", "numeric_match", *paths).stdout

    assert "numeric_match: 0.6667" in scores(ROWS)
    again = scores([*ROWS[:2], ROWS[2] | {"prediction": "8"}, ROWS[3]])
    assert ("(1 computed, 3 reused" in again, "numeric_match: 1.0000" in again) == (True, True)
    assert "eval: prediction" in (tmp_path / "out/_report.html").read_text()


def test_a_missing_prediction_is_an_error_row_and_counts_as_wrong():
    summary = shardgen.run(JOB, [*ROWS, {"answer": "1"}])
    table = summary.table()
    assert [name for name in table.column_names if name not in ROWS[0]] == [
        f"eval_{name}" for name in ("error", "error_kind", "prediction", "exact_match", "numeric_match")
    ]
    assert table["eval_exact_match"].to_pylist() == [1, 0, 0, None, 0]
    assert (summary.rows_failed, summary.first_error) == (1, "its prediction, 'prediction', is null")


def test_columns_are_swept_planned_and_compared():
    job = JOB | {"sweep": {"eval.prediction_column": ["other", "prediction"]}}
    assert shardgen.plan(job, ROWS).count("to do: 4") == 2
    found = shardgen.compare(shardgen.run(job, ROWS), metric="numeric_match")
    assert [(entry["run"], entry["score"]["value"]) for entry in found["rankings"][0]["entries"]] == [
        (1, 2 / 3),
        (0, 1 / 3),
    ]
    assert "prediction_column-other" in str(found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"name": "m"}}, "model.name does not apply"),
        ({"prompt": {"column": "id"}}, "prompt.column does not apply"),
        ({"task": "generate"}, "needs task: eval"),
        ({"eval": {"prediction_column": "predicton"}}, "did you mean 'prediction'"),
        ({"eval": {}}, "model.name is required"),
    ],
)
def test_a_wrong_job_is_refused(change, message):
    with pytest.raises(JobError, match=message):
        shardgen.run(JOB | change, ROWS)


def test_there_is_nothing_to_verify(tmp_path):
    result = invoke("verify", job_file(JOB | {"output": {"path": "out"}}, tmp_path))
    assert (result.exit_code, "runs no model" in result.stderr) == (2, True)

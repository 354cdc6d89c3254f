"""What Python may give as a job and as data, and what it gets back."""

import json
from pathlib import Path

import pandas as pd
import pytest

import shardgen
from pipeline.run import session as session_module
from shardgen import Job, JobError, Session, run
from tests.pipeline.prompts.media.test_encoder_prompts import translation_model
from tests.support.commands import invoke, job_file
from tests.support.stand_in import text_of, without_ray

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    return without_ray(monkeypatch)


@pytest.fixture
def job(zoo):
    return {"model": {"name": zoo.path()}}


def answers(summary):
    return summary.table()["generated_text"].to_pylist()


def test_a_job_is_a_job_a_dict_or_a_file_and_needs_no_folder(job, tmp_path):
    path = job_file(job, tmp_path)
    with Session() as session:
        summaries = [session.run(form, ["a", "b"]) for form in (Job(**job), job, path, Path(path))]
    assert all(summary.rows_computed == 2 for summary in summaries)
    assert all(answers(summary) == answers(run(job, ["a", "b"])) for summary in summaries)
    with pytest.raises(JobError, match="a job is a Job, a dict"):
        run(["a"])
    result = invoke("run", path)
    assert (result.exit_code, result.stderr) == (2, "error: output.path is required\n")


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (["a", None, "b"], [{"prompt": "a"}, {"prompt": None}, {"prompt": "b"}]),
        ([CHAT, CHAT[1:]], [{"messages": CHAT}, {"messages": CHAT[1:]}]),
        (["a", CHAT], [{"prompt": "a"}, {"prompt": CHAT}]),
        ([[5, 6], [7]], [{"prompt": [5, 6]}, {"prompt": [7]}]),
        ([{"prompt": "a", "id": 2**60 + 1}, {"prompt": "b"}], [{"prompt": "a", "id": 2**60 + 1}, {"prompt": "b"}]),
    ],
)
def test_a_list_gives_the_rows_of_the_same_file(job, tmp_path, data, rows):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = run(job | {"input": {"path": tmp_path / "rows.jsonl"}})
    assert run(job, data).table().to_pylist() == expected.table().to_pylist()


def test_odd_lists(job):
    assert len(run(job, []).to_pandas()) == 0
    with pytest.raises(JobError, match=r"data\[1\] is a str among dicts"):
        run(job, [{"prompt": "a"}, "b"])
    with pytest.raises(JobError, match="not str"):
        run(job, "a prompt")


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.RangeIndex(10, 16, 2),
        pd.Index([7, 7, 3]),
        pd.Index(["x", "y", "z"], name="key"),
        pd.date_range("2024-01-01", periods=3, tz="Europe/Paris"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["letter", None]),
    ],
)
def test_a_frame_gets_its_index_back(job, index, n):
    frame = pd.DataFrame({"prompt": ["a", "b", "c"]}, index)
    found = run(job | {"decoding": {"n": n, "temperature": 1}}, frame).to_pandas()
    assert (list(found.index), found.index.names) == (list(index.repeat(n)), index.names)
    assert list(found["prompt"]) == list(frame["prompt"].repeat(n))


def test_a_sample_lines_up_with_its_frame(job):
    frame = pd.DataFrame({"prompt": [f"text {row}" for row in range(20)]})
    found = run(job | {"input": {"sample": 3}}, frame).to_pandas()
    assert list(found.index) != [0, 1, 2]
    assert list(found["prompt"]) == list(frame["prompt"][found.index])


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("inputs", [({}, {"sample": 2}), ({"sample": 3}, {"limit": 2})])
def test_rows_of_earlier_runs_line_up_with_their_frame(job, tmp_path, inputs, n):
    frame = pd.DataFrame({"prompt": list("abcdefgha")})
    job |= {"output": {"path": str(tmp_path)}, "decoding": {"n": n, "temperature": 1}}
    *_, found = (run(job | {"input": keys}, frame).to_pandas() for keys in inputs)
    assert set(found.index.value_counts()) == {n}
    assert len(found) > 2 * n
    assert list(found["prompt"]) == list(frame["prompt"][found.index])


def test_a_query_never_gives_a_row_another_s_index(job, caplog):
    frame = pd.DataFrame({"prompt": list("abcd"), "k": [0, 0, 1, 1]})
    for select, index in (("SELECT", [2, 3]), ("SELECT DISTINCT", ["result 0", "result 1"])):
        assert "does not pass on" not in caplog.text
        found = run(job | {"input": {"query": f"{select} prompt FROM input WHERE k = 1"}}, frame).to_pandas()
        assert list(found.index) == index
    assert "does not pass on the frame's index" in caplog.text


def test_a_session_resolves_a_model_once(job, asked, monkeypatch):
    resolved, resolve = [], session_module.resolve_models
    monkeypatch.setattr(
        session_module, "resolve_models", lambda spec, head: resolved.append(spec) or resolve(spec, head)
    )
    with Session() as session:
        session.run(job | {"prompt": {"system": "Be brief."}}, ["a"])
        session.run(job, ["a"])
    assert len(resolved) == 1
    assert ["brief" in text_of(request) for request in asked] == [True, False]


@pytest.mark.slow
def test_one_jobs_source_language_is_not_the_next_ones(zoo, tmp_path, asked):
    job = {"model": {"name": translation_model(zoo, tmp_path / "model", "mbart50")}, "prompt": {"language": "fr_XX"}}
    with Session() as session:
        for source in ({}, {"source_language": "de_DE"}, {}):
            session.run(job | {"prompt": job["prompt"] | source}, ["a"])
    before, german, after = (list(request.encoder_inputs[0].data) for request in asked)
    assert before == after != german


def test_plan_and_compare_return_what_the_commands_print(job, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt\na\nb\n")
    job |= {"input": {"path": str(tmp_path / "rows.csv")}, "output": {"path": str(tmp_path / "out")}}
    assert f"{shardgen.plan(job)}\n" == invoke("plan", job_file(job, tmp_path)).stdout
    assert "to do: 3" in shardgen.plan({"model": job["model"]}, ["a", "b", "c"])
    first, second = run(job), run(job | {"prompt": {"system": "Be brief."}, "output": {}})
    found = shardgen.compare(tmp_path / "out", second)
    assert found["rows_with_other_answers"] == 2
    assert found == json.loads(invoke("compare", first.output, second.output, "--json").stdout)
    assert f"{found}\n" == invoke("compare", first.output, second.output).stdout

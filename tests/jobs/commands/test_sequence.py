"""`shardgen run a.yaml b.yaml`."""

import json
from pathlib import Path

import pytest

from pipeline.spec.loading import apply_overrides
from tests.support.commands import invoke
from tests.support.stand_in import without_ray


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    return without_ray(monkeypatch)


@pytest.fixture
def write_job(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("prompt\none\ntwo\n")

    def write(name, *overrides):
        settings = {"model": {"name": zoo.path()}, "input": {"path": "rows.csv"}, "output": {"path": f"out/{name}"}}
        apply_overrides(settings, overrides)
        Path(f"{name}.json").write_text(json.dumps(settings))
        return f"{name}.json"

    return write


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["decoding.temprature=1"], "unknown key"),
        (["prompt.template={{ promt }}"], "did you mean 'prompt'"),
        (["prompt.column=promt", "export.path=b.csv"], "did you mean 'prompt'"),
        (["input.path=./out/ab"], "there is nothing at"),
        (["output.path=null"], "output.path is required"),
        (["export.path=b.csv", "export.query=SELECT promt FROM output"], 'column "promt" not found'),
        (["export.path=rows.csv"], "among the input's files"),
        (["input.path=out/a", "export.path=rows.csv"], "has no record of writing it"),
        (["input.path=out/a", "export.path=b.csv", "export.query=SELEC 1"], "syntax error"),
        (["export.path=out/a/b.csv"], "is where a.json writes"),
        (["input.path=out/a", "model.name=./nowhere"], "there is no folder"),
    ],
)
def test_no_job_runs_if_a_later_one_is_wrong(write_job, asked, overrides, message):
    result = invoke("run", write_job("a"), write_job("b", *overrides))
    assert (result.exit_code, asked, Path("out").exists()) == (2, [], False)
    assert result.stderr.startswith("error: b.json: ")
    assert message in result.stderr


@pytest.mark.parametrize("path", ["out/a", "./out/../out/a/", "out/[a]/*.parquet", "[out/a]"])
def test_a_later_job_reads_an_earlier_output(write_job, path):
    second = write_job("lr=3", f"input.path={path}", "prompt.column=generated_text", "output.prefix=b_")
    result = invoke("run", write_job("a"), "decoding.max_new_tokens=2", second)
    assert (result.exit_code, result.stdout.count("2 rows (2 computed")) == (0, 2)


@pytest.mark.slow
def test_a_later_export_may_read_an_earlier_output_but_not_replace_an_earlier_export(write_job, asked):
    first, query = write_job("a", "export.path=a.csv"), "export.query=SELECT count(*) AS n FROM 'out/a/*.parquet'"
    assert (invoke("run", first, write_job("b", "export.path=./a.csv")).exit_code, asked) == (2, [])
    assert invoke("run", first, write_job("b", "export.path=b.jsonl", query)).exit_code == 0
    assert json.loads(Path("b.jsonl").read_text()) == {"n": 2}


def test_the_first_job_that_does_not_succeed_ends_the_command(write_job):
    Path("bad.jsonl").write_text('{"prompt": "one"}\n{"prompt": null}\n')
    result = invoke("run", write_job("a"), write_job("b", "input.path=bad.jsonl"), write_job("c"))
    assert (result.exit_code, [path.parent.name for path in Path("out").glob("*/_SUCCESS")]) == (3, ["a"])
    assert "not run: c.json" in result.stderr


@pytest.mark.parametrize(("argument", "message"), [("output.path=out/c", "its own output.path"), ("c.yaml", "c.yaml")])
def test_wrong_arguments(write_job, asked, argument, message):
    result = invoke("run", write_job("a"), write_job("b"), argument)
    assert (result.exit_code, asked) == (2, [])
    assert message in result.stderr

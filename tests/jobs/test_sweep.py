"""`sweep`, from the command and from Python."""

import json
import time
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

import shardgen
from pipeline.run import session
from pipeline.spec.loading import as_job
from shardgen import Job, JobError
from tests.support.commands import invoke
from tests.support.stand_in import without_ray

SYSTEMS = {"prompt.system": ["Be brief.", "Be thorough."]}
NAMED = {"prompt.template": {"short": "{{ prompt }}", "long": "Please: {{ prompt }}"}}


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    return without_ray(monkeypatch)


@pytest.fixture
def base(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("prompt\none\ntwo\n")
    return {"model": {"name": zoo.path()}, "input": {"path": "rows.csv"}, "output": {"path": "out"}}


@pytest.fixture
def command(base):
    def command(sweep, *arguments, verb="run"):
        Path("job.yaml").write_text(yaml.safe_dump(base | {"sweep": sweep}, sort_keys=False))
        return invoke(verb, "job.yaml", *arguments)

    return command


def names(sweep):
    return list(Job(model={"name": "m"}, sweep=sweep).runs)


def test_names_are_those_that_earlier_sweeps_wrote():
    assert names(NAMED | {"decoding.temperature": [0.7]})[0] == "decoding.temperature-0.7__prompt.template-short"
    assert names({"model.name": ["HuggingFaceTB/SmolLM2-135M"]}) == ["model.name-smollm2-135m--9ce00a1ca6"]
    assert names({"decoding.temperature": [1]}) == names({"decoding.temperature": [1.0]})


def test_values_that_look_alike_get_different_safe_names():
    values = ["a", "A", "a ", "a/", "../a", "", None, "null", "é", "ж", "a" * 999, "a" * 1000, "a=b", "a-b", '"a"']
    assert len(set(names({"prompt.template_args.x": [1, "1", True, "true", 0.5, "0.5"]}))) == 6
    found = names({"prompt.system": values, "prompt.answer_prefix": ["a", "a__prompt.system-a"]})
    assert len({name.lower() for name in found}) == 2 * len(values)
    assert all(name.isascii() and len(name) < 200 and not set(name) & set("/=*? ") for name in found)


def test_each_run_is_the_plain_job_and_later_values_and_rows_cost_only_themselves(base, command, asked):
    assert command(SYSTEMS | {"decoding.max_new_tokens": [2]}).stdout.count("2 rows (2 computed") == 2
    more = {"decoding.max_new_tokens": [2], "prompt.system": ["Be kind.", "Be thorough.", "Be brief."]}
    assert (command(more).exit_code, len(asked)) == (0, 6)
    Path("rows.csv").write_text("prompt\none\ntwo\nthree\n")
    assert (command(more).exit_code, len(asked)) == (0, 9)
    recorded = json.loads(Path("out/_sweep.json").read_text())["runs"]
    assert sorted(path.parent.name for path in Path("out").glob("*/_SUCCESS")) == sorted(recorded)
    for name, values in recorded.items():
        alone = {"prompt": {"system": values["prompt.system"]}, "decoding": {"max_new_tokens": 2}, "output": {}}
        assert pq.read_table(f"out/{name}") == shardgen.run(base | alone).table()


def test_a_models_runs_follow_each_other(zoo, base, monkeypatch):
    loaded, make_pool = [], session.ActorPool

    def noting(cluster, plan, settings, spec):
        loaded.append(settings.model.name)
        return make_pool(cluster, plan, settings, spec)

    monkeypatch.setattr(session, "ActorPool", noting)
    models = [str(zoo.path()), str(zoo.path(max_position_embeddings=2048))]
    shardgen.run(base | {"model": None, "sweep": SYSTEMS | {"model.name": models}})
    assert loaded == [models[0], models[0], models[1], models[1]]


def test_an_override_picks_one_run_and_computes_nothing_again(command, asked):
    command(NAMED)
    assert command(NAMED, "prompt.template=long", "export.path=best.csv").exit_code == 0
    expected = pq.read_table("out/prompt.template-long")["generated_text"].to_pylist()
    assert (len(asked), pd.read_csv("best.csv", dtype=str)["generated_text"].tolist()) == (4, expected)
    assert command(NAMED, "export.path=all/{run}.csv").exit_code == 0
    assert {path.stem for path in Path("all").iterdir()} == {"prompt.template-short", "prompt.template-long"}
    assert command(NAMED, "prompt.template=long", "sweep.decoding.n=[1,2]").stdout.count("2 computed") == 2


@pytest.mark.parametrize(
    ("sweep", "overrides", "message"),
    [
        ({"decoding.temprature": [0, 1]}, [], "did you mean 'temperature'"),
        ({"decoding.temperature": [0, -1]}, [], "sweep run decoding.temperature-1--"),
        ({"prompt.template": ["{{ prompt }}", "{{ promt }}"]}, [], "did you mean 'prompt'"),
        ({"decoding.seed": [1, 1.0]}, [], "twice"),
        ({"decoding.seed": 1}, [], "needs a list"),
        ({"decoding.seed": []}, [], "needs a list"),
        ({"decoding": {"seed": [1, 2]}}, [], "decoding.seed: [a, b]"),
        ({"decoding": [{}], "decoding.seed": [1]}, [], "varies both"),
        ({"output.path": ["a", "b"]}, [], "cannot vary"),
        (["a"], [], "a list of values each"),
        (SYSTEMS, ["export.path=a.csv"], "put {run} in the path"),
        (SYSTEMS, ["input.path=."], "is inside input.path"),
        (NAMED, ["prompt.template=shrt"], "did you mean 'short'"),
        ({"decoding": [{"n": 1}, {"n": 2}]}, ["decoding.n=3"], "cannot set decoding.n"),
    ],
)
def test_nothing_runs_if_any_combination_is_wrong(command, asked, sweep, overrides, message):
    result = command(sweep, *overrides)
    assert (result.exit_code, asked, Path("out").exists()) == (2, [], False)
    assert message in result.stderr


def test_too_many_combinations_are_refused_before_they_are_made():
    started = time.process_time()
    with pytest.raises(JobError, match="1,000,000,000 combinations, over the limit of 1,000"):
        names({f"decoding.{key}": list(range(1, 1001)) for key in ("seed", "n", "top_k")})
    assert time.process_time() - started < 1


def test_a_sections_values_add_to_the_jobs_keys_and_choices_stay_text(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "task: label\nmodel: {name: m, dtype: float32}\n"
        "sweep: {model: [{name: a, revision: b}, {name: c}], label.choices: [[yes, no]]}"
    )
    jobs = [run.job for run in as_job(tmp_path / "job.yaml").runs.values()]
    assert [(job.model.name, job.model.revision, job.model.dtype) for job in jobs] == [
        ("a", "b", "float32"),
        ("c", None, "float32"),
    ]
    assert jobs[0].label.choices == ["yes", "no"]


def test_no_secret_is_in_a_name_or_a_record():
    sweep = {
        "input.path": ["https://me:hunter2@host/a.csv?sig=hunter2", "https://me:hunter 2@host/a.csv"],
        "input.query": ["SELECT 'hunter2' AS a", "SELECT 'hunter3' AS a"],
        "export": [{"path": "{run}.csv", "query": "SELECT 'hunter2' AS a"}],
    }
    runs = Job(model={"name": "m"}, sweep=sweep).runs
    assert len(runs) == 4
    assert "hunter" not in repr({name: run.values for name, run in runs.items()})


def test_a_sweep_and_a_plain_job_keep_out_of_each_others_folders(command):
    assert command(None, "output.path=plain").exit_code == command(SYSTEMS).exit_code == 0
    assert "a job without a sweep" in command(SYSTEMS, "output.path=plain", "output.overwrite=true").stderr
    assert "the runs of a sweep" in command(SYSTEMS, "sweep=null", "output.overwrite=true").stderr


def test_a_stopped_sweep_is_shown_and_resumes(command, asked, monkeypatch):
    sweep, make_pool = {"decoding.max_new_tokens": [1, 2, 3]}, session.ActorPool

    def interrupted(*arguments):
        if asked:
            raise KeyboardInterrupt
        return make_pool(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(session, "ActorPool", interrupted)
        assert command(sweep).exit_code == 1
    status = json.loads(invoke("status", "out", "--json").stdout)
    assert [run["state"] for run in status["runs"].values()] == ["succeeded", "interrupted", "not started"]
    plan = command(sweep, verb="plan").stdout
    assert (plan.count("=== decoding.max_new_tokens-"), plan.count("to do: 2"), plan.count("to do: 0")) == (3, 2, 1)
    assert (command(sweep).exit_code, len(asked)) == (0, 6)
    assert "succeeded (a sweep; 3 of 3" in invoke("status", "out").stdout
    assert invoke("prune", "out").stdout.count("deleted 0 bytes") == 3


def test_a_run_with_too_many_errors_does_not_stop_the_others(command):
    result = command({"prompt.template": {"bad": "{{ prompt.nothing.more }}", "good": "{{ prompt }}"}})
    assert (result.exit_code, Path("out/prompt.template-good/_SUCCESS").exists()) == (3, True)
    assert "allows, in prompt.template-bad" in result.stderr


def test_a_session_sweeps_a_question_over_a_frame(base, asked):
    job = {
        "model": base["model"],
        "questions": {"gist": {"max_new_tokens": 2}},
        "sweep": {"questions.gist.ask": {"a": "Gist?", "b": "In short?"}},
    }
    with shardgen.Session() as own:
        result = own.run(job, data=pd.DataFrame({"prompt": ["one"]}, index=["x"]))
    assert (result.succeeded, len(asked)) == (True, 2)
    assert result.settings == {f"questions.gist.ask-{name}": {"questions.gist.ask": name} for name in "ab"}
    frames = [summary.to_pandas() for summary in result.values()]
    assert frames[0].loc["x", "gist"] != frames[1].loc["x", "gist"]
    assert {str(Path(summary.output).parent) for summary in result.values()} == {result.output}


def test_a_sweep_on_object_storage(command, asked, bucket):
    for _ in range(2):
        assert (command(NAMED, f"output.path={bucket}/out/").exit_code, len(asked)) == (0, 4)
    assert "2 of 2 runs succeeded" in invoke("status", f"{bucket}/out").stdout

import json
import os

import datasets
import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch

from pipeline.cluster.pool import ActorPool
from pipeline.resume import scan
from shardgen import Job, JobError, RunError, run
from tests.support.commands import execute, invoke, job_file
from tests.support.models import byte_tokenizer
from tests.support.oracle import greedy
from tests.support.ray_cluster import RAY, wait_until
from tests.support.stand_in import SERVICE, without_ray
from workers.device import is_gpu_build

pytestmark = pytest.mark.usefixtures("cluster")


def chat_tokens(text):
    return byte_tokenizer().apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
        "input_ids"
    ]


def assert_released(cluster):
    with ray.init(cluster.address):
        wait_until(lambda: all(ray.available_resources().get(name) == 2 for name in ("CPU", "GPU")), 30)


def test_every_row_comes_out_once_in_order_with_its_columns(settings, zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_ROWS", 16)
    texts = [f"row {index * 7 % 50}" for index in range(50)]
    texts[40], texts[45] = None, "x" * 300
    # The year 294,247 is a valid Arrow value that Python cannot hold.
    data = pa.table({"text": texts, "when": pa.array([2**63 - 1] * 50, pa.timestamp("us"))})
    settings |= {"input": {}, "prompt": {"template": "Say {{ text }}"}, "engine": {"max_sequences": 4}}
    settings["cluster"] |= {"actors": 2, "min_actors": 2}
    settings["model"]["dtype"] = "float32"  # one row has a near-tie
    summary = run(Job(**settings), data=data)

    table, out = summary.table(), tmp_path / "out"
    assert table.select(data.column_names).equals(data)
    rows = table.drop_columns("when").to_pylist()
    assert [(row["error_kind"], row["finish_reason"]) for row in rows if row["error"]] == [
        ("input", "error"),
        ("too_long", "error"),
    ]
    assert "'text' is null" in rows[40]["error"]
    assert "323 tokens" in rows[45]["error"]
    assert "256" in rows[45]["error"]
    for row in (row for row in rows if not row["error"]):
        prompt = chat_tokens(f"Say {row['text']}")
        assert row["generated_tokens"] == greedy(zoo.path(), prompt, 6, [1])
        assert row["num_input_tokens"] == len(prompt)

    files = sorted(out.glob("*.parquet"))
    assert len(files) == 4
    assert all(pq.read_schema(file).equals(pq.read_schema(files[0])) for file in files)
    assert {path.name for path in out.iterdir()} - {file.name for file in files} == {
        "_SUCCESS",
        "_job.json",
        "_manifest.json",
        "_report.html",
        "_state",
        "_summary.json",
    }
    assert pq.read_table(out).equals(table)
    assert [text for (text,) in duckdb.sql(f"select text from '{out}/*.parquet'").fetchall()] == texts
    assert list(summary.dataset()["text"]) == texts

    recorded = json.loads((out / "_summary.json").read_text())
    assert (recorded["rows"], recorded["rows_computed"], recorded["rows_failed"]) == (50, 50, 2)
    assert recorded["generated_tokens"] == sum(row["num_generated_tokens"] for row in rows)
    assert 0 < recorded["prompt_tokens_computed"] < recorded["prompt_tokens"]
    assert 0 < recorded["generation_seconds"] < recorded["seconds"]
    assert all(actor["rows"] and actor["threads"] == 1 for actor in recorded["actors"])
    assert sum(actor["rows"] for actor in recorded["actors"]) == 48
    assert json.loads((out / "_job.json").read_text())["job"]["model"]["dtype"] == "float32"


def test_samples_do_not_depend_on_actors_order_or_assistant(settings, zoo, tmp_path):
    frame = pd.DataFrame({"prompt": ["same", "same", "other", "same", "third"]})
    settings |= {"input": {}, "decoding": {"max_new_tokens": 12, "temperature": 1, "n": 2, "logprobs": True}}
    job = Job(**settings)
    run(job, data=frame)
    first = pd.read_parquet(tmp_path / "out")
    assert job == Job(**settings)
    assert first["sample_index"].tolist() == [0, 1] * 5
    assert first["generated_tokens"].map(tuple).nunique() == 10
    assert first["logprobs"].map(len).tolist() == first["num_generated_tokens"].tolist()

    settings["model"]["assistant"] = zoo.path(blur=0.01)
    settings["engine"] = {"speculation": "always", "chunk_tokens": 9}
    settings["cluster"] |= {"actors": 2, "min_actors": 2}
    settings["output"]["overwrite"] = True
    summary = run(Job(**settings), data=datasets.Dataset.from_pandas(frame).select(range(4, -1, -1)))
    second = summary.table().to_pandas()
    assert summary.draft_tokens_accepted > 0

    def samples(output):
        return sorted(zip(output["prompt"], output["sample_index"], output["generated_tokens"].map(tuple), strict=True))

    assert samples(second) == samples(first)


@pytest.mark.parametrize(
    ("placement", "gpus"),
    [({"min_actors": 2}, [["0"], ["1"]]), ({"actors": 2, "min_actors": 2, "gpus_per_actor": 0.5}, [["0"], ["0"]])],
)
def test_each_actor_is_pinned_to_its_gpu(settings, cluster, monkeypatch, placement, gpus):
    monkeypatch.setattr(ActorPool, "service", SERVICE)
    actors = run(Job(**settings | {"cluster": placement})).actors
    assert sorted(actor["gpu_ids"] for actor in actors) == gpus
    assert all([actor["visible_devices"]] == actor["gpu_ids"] for actor in actors)
    assert_released(cluster)


@pytest.mark.skipif(is_gpu_build() and not torch.cuda.is_available(), reason="such a torch refuses logical GPUs")
def test_an_actor_uses_its_gpu_or_says_that_it_cannot(settings):
    (actor,) = run(Job(**settings | {"cluster": {"actors": 1}})).actors
    assert actor["device"] == "cuda:0" or "runs on the CPU" in actor["warnings"][0]


def test_too_many_failed_rows_exit_3_without_a_success_marker(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(ActorPool, "service", SERVICE)
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write('{"id": 6, "prompt": "cut o\n')
    result = invoke("run", job_file(settings, tmp_path), "output.prefix=first_")
    assert result.exit_code == 3
    assert "rows.jsonl, line 7: not valid JSON" in result.stderr
    assert pq.read_table(tmp_path / "out")["first_error"].is_valid().to_pylist() == [False] * 6 + [True]
    assert not (tmp_path / "out" / "_SUCCESS").exists()


def test_a_model_refused_at_load_leaves_the_earlier_output(settings, cluster, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        without_ray(patch)
        earlier = run(Job(**settings)).table()
    settings["output"]["overwrite"] = True
    with pytest.raises(JobError, match="cache_memory"):
        run(Job(**settings, engine={"cache_memory": 10}))
    assert pq.read_table(tmp_path / "out").equals(earlier)
    assert (tmp_path / "out" / "_SUCCESS").exists()
    assert_released(cluster)


def test_actors_that_never_fit_are_explained(settings):
    with pytest.raises(RunError, match=r"gave up after 1 s.*no GPU of type H100"):
        run(Job(**settings | {"cluster": {"accelerator_type": "H100", "wait_seconds": 1}}))


def test_ray_job_submit_from_a_folder_with_clashing_modules(settings, cluster, smollm, tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    for name in ("pipeline", "workers", "jobs", "cachelib"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    (folder / "rows.csv").write_text("country\nFrance\nItaly\n")
    settings |= {
        "model": {"name": smollm},
        "input": {"path": "rows.csv"},
        "prompt": {"template": "What is the capital of {{ country }}?"},
        "decoding": {"max_new_tokens": 12},
    }
    job_file(settings, folder)
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    submit = [RAY, "job", "submit", "--address", cluster.dashboard, "--working-dir", "."]
    submit += ["--runtime-env-json", '{"env_vars": {"OMP_NUM_THREADS": "2"}}']
    result = execute(*submit, "--", "python", "-m", "shardgen", "run", "job.json", cwd=folder, env=environment)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "\n2/2 rows, " in result.stdout
    france, italy = pq.read_table(tmp_path / "out")["generated_text"].to_pylist()
    assert "Paris" in france
    assert "Rome" in italy
    assert json.loads((tmp_path / "out" / "_summary.json").read_text())["actors"][0]["threads"] == 1

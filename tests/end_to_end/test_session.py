"""Actors that stay loaded between jobs, on a real cluster."""

import gc
import json
import os
import shutil
import signal
import threading

import psutil
import pytest
import ray

from pipeline.cluster.pool import ActorPool
from shardgen import JobError, RunError, Session, run
from tests.support import stand_in
from tests.support.commands import invoke
from tests.support.ray_cluster import wait_until
from tests.support.vision import image_file, vision_model

PROMPTS = [f"the same long beginning, and then question {number}" for number in range(6)]
COUNTERS = ("prompt_tokens_computed", "generated_tokens", "draft_tokens", "draft_tokens_accepted", "actors_lost")


@pytest.fixture
def job(zoo, cluster):
    return {"model": {"name": zoo.path()}, "cluster": {"gpus_per_actor": 0}, "decoding": {"max_new_tokens": 6}}


@pytest.fixture
def quick_job(job, monkeypatch):
    monkeypatch.setattr(ActorPool, "service", stand_in.SERVICE)
    return job


def pids(summary):
    return {actor["pid"] for actor in summary.actors}


def wait_until_gone(summary):
    assert pids(summary)
    wait_until(lambda: not any(map(psutil.pid_exists, pids(summary))), 30)


def test_one_engine_serves_every_kind_of_job_and_remembers_none(job, tmp_path):
    job["engine"] = {"speculation": "always"}
    label = job | {"task": "label", "decoding": {}, "label": {"choices": ["yes", "no"]}}
    top_up = job | {"output": {"path": tmp_path / "out"}}
    with Session() as session:
        labelled = session.run(label, PROMPTS)
        first = session.run(job, PROMPTS)
        beams = session.run(job | {"decoding": {"max_new_tokens": 4, "num_beams": 2}}, PROMPTS)
        session.run(top_up, PROMPTS[:2])
        topped_up = session.run(top_up, PROMPTS)  # with the dtype that its folder has recorded
        again = session.run(job, PROMPTS)
    assert len(pids(labelled) | pids(first) | pids(beams) | pids(topped_up) | pids(again)) == 1
    assert (labelled.rows_failed, beams.rows_failed, topped_up.rows_computed) == (0, 0, 4)
    assert first.table() == again.table() == topped_up.table()
    assert [getattr(again, name) for name in COUNTERS] == [getattr(first, name) for name in COUNTERS]
    assert again.actors[0]["rows"] == 6
    assert again.generation_seconds < again.seconds
    wait_until_gone(again)


def test_an_actor_serves_images_only_with_its_own_max_pixels(quick_job, zoo):
    text_job, rows = (
        quick_job | {"model": {"name": vision_model(zoo, "qwen2_vl")}},
        [{"prompt": "a", "photo": image_file(0)}],
    )
    small, large = (text_job | {"prompt": {"image_column": "photo", "max_pixels": count}} for count in (200, 400))
    with Session() as session:
        first, text, again, other = (pids(session.run(job, rows)) for job in (small, text_job, small, large))
    assert first == text == again != other


def test_it_outlives_failures_and_an_interrupt_releases_its_actors(quick_job, monkeypatch):
    expected = run(quick_job, PROMPTS).table()
    with Session() as session:
        first = session.run(quick_job, PROMPTS)
        with pytest.raises(JobError, match="did you mean"):
            session.run(quick_job | {"prompt": {"template": "{{ promt }}"}}, PROMPTS)
        with monkeypatch.context() as patch, pytest.raises(RunError, match="disk is full"):  # noqa: PT012
            patch.setattr("pipeline.resume.journal.Journal.add", lambda *_: throw(RunError("the disk is full")))
            session.run(quick_job | {"decoding": {"max_new_tokens": 60}}, [f"other {row}" for row in range(8)])
        second = session.run(quick_job, PROMPTS)
        assert (second.table(), pids(second)) == (expected, pids(first))

        psutil.Process(*pids(second)).kill()
        third = session.run(quick_job, PROMPTS)
        assert (third.table(), third.actors_lost) == (expected, 0)

        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(quick_job, ["HANG"])
        wait_until_gone(third)
        assert session.run(quick_job, PROMPTS).table() == expected
    with pytest.raises(JobError, match="closed"):
        session.run(quick_job, PROMPTS)


def throw(error):
    raise error


def test_another_model_gets_all_the_room(quick_job, zoo, tmp_path):
    folder = shutil.copytree(zoo.path(), tmp_path / "model")
    quick_job |= {"model": {"name": folder}, "cluster": {"gpus_per_actor": 0, "wait_seconds": 20}}
    session = Session()
    first = session.run(quick_job, PROMPTS)
    shutil.copy2(f"{zoo.path()}/model.safetensors", folder)  # of the same size and time
    changed = session.run(quick_job, PROMPTS)
    wait_until_gone(first)
    assert ray.available_resources().get("CPU", 0) == 0

    other = Session()
    last = other.run(quick_job, PROMPTS)
    wait_until_gone(changed)
    session.close()
    assert pids(other.run(quick_job, PROMPTS)) == pids(last)
    del other
    gc.collect()
    wait_until_gone(last)
    assert not ray.is_initialized()


def test_a_larger_job_adds_actors(quick_job):
    quick_job["cluster"] = {"gpus_per_actor": 1}
    with Session() as session:
        small = session.run(quick_job, PROMPTS[:1])
        slow_job = quick_job | {"decoding": {"max_new_tokens": 400}}
        wait_until(lambda: pids(session.run(slow_job, PROMPTS)) > pids(small), 60)


def test_a_ray_data_set_is_read_in_order_although_actors_hold_the_cpus(quick_job, cluster):
    import ray.data

    with Session() as session:
        with ray.init(cluster.address):
            session.run(quick_job, PROMPTS)
            data = ray.data.range(6, override_num_blocks=3).map(lambda row: {"prompt": f"text {row['id']}"})
            found = session.run(quick_job, data).table()
        # The caller has ended its connection, so the session makes one of its own.
        assert found == session.run(quick_job, [f"text {row}" for row in range(6)]).table().cast(found.schema)


def test_the_command_runs_a_job_on_the_output_of_the_one_before(quick_job, settings, tmp_path):
    judge = settings | {"input": {"path": settings["output"]["path"]}, "prompt": {"template": "{{ generated_text }}"}}
    judge["output"] = {"path": str(tmp_path / "judged"), "prefix": "judge_"}
    for name, job in (("a.json", settings), ("b.json", judge)):
        (tmp_path / name).write_text(json.dumps(job))
    result = invoke("run", tmp_path / "a.json", tmp_path / "b.json", "input.limit=4")
    assert (result.exit_code, result.stderr.count("loading ")) == (0, 1)
    first, second = (json.loads((tmp_path / name / "_summary.json").read_text()) for name in ("out", "judged"))
    assert (second["rows"], second["actors"][0]["pid"]) == (4, first["actors"][0]["pid"])

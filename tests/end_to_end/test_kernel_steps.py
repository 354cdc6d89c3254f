"""After a fatal CUDA error at load, the driver starts the actor again with slower kernels."""

import json

import pytest

from pipeline.cluster.pool import ActorPool
from shardgen import RunError
from tests.support.projects import Project, rows
from tests.support.ray_cluster import QUICK_TO_MISS_A_NODE, RayCluster


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    config = f"--system-config={json.dumps(QUICK_TO_MISS_A_NODE)}"
    cluster = RayCluster(tmp_path_factory.mktemp("ray"), "--num-cpus=0", config, "--include-dashboard=false")
    yield cluster
    cluster.close()


@pytest.fixture
def project(zoo, tmp_path, head, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", head.address)
    monkeypatch.setattr(ActorPool, "service", "tests.support.fatal_cuda:FatalCuda")
    project = Project(tmp_path, zoo.path())
    project.overrides = ["cluster.cpus_per_actor=1", "cluster.wait_seconds=60", "decoding.max_new_tokens=1"]
    project.write("a.jsonl", rows(range(8)))
    yield project
    head.remove_workers()


def test_only_the_faulty_node_steps_down_and_no_actor_claims_batch_invariance(project, head, caplog):
    head.add(FATAL_WITH="auto no-graphs")
    head.add(FATAL_WITH="")
    summary = project.run("cluster.actors=2", "cluster.min_actors=2")
    sound, faulty = sorted(summary.actors, key=lambda actor: actor["kernels"])
    assert (summary.rows_failed, sound["kernels"], faulty["kernels"]) == (0, "auto", "torch")
    assert (sound["batch_invariant"], faulty["batch_invariant"], list(sound["warnings"])) == (False, False, [])
    for step, warning in zip(("no-graphs", "torch"), faulty["warnings"], strict=True):
        assert f"start again with engine.kernels={step}" in warning
        assert "illegal memory access" in warning
        assert caplog.messages.count(warning) == 1


def test_below_torch_there_is_no_step(project, head, caplog):
    head.add(FATAL_WITH="auto no-graphs torch")
    with pytest.raises(RunError, match=r"even with engine.kernels=torch, .*illegal memory access.*shardgen doctor"):
        project.run("engine.kernels=no-graphs")
    assert caplog.text.count("start again with") == 1

"""A real cluster of several nodes, whose actors, nodes and driver are killed."""

import json
import random
import signal
import subprocess
import threading
import time
import urllib.request
from contextlib import suppress

import pytest
import ray
from ray._raylet import GcsClient
from ray.core.generated import autoscaler_pb2

from jobs.commands.status import read_status
from pipeline.cluster import dispatcher
from pipeline.cluster.actor import Actor
from pipeline.cluster.pool import ActorPool
from shardgen import JobError, RunError
from tests.support import stand_in
from tests.support.commands import COMMAND, invoke
from tests.support.projects import Project, rows
from tests.support.ray_cluster import QUICK_TO_MISS_A_NODE, RayCluster, wait_until
from workers.actor import ENGINE_SERVICE


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """It has no CPU, so the cluster scales from zero."""
    config = json.dumps(QUICK_TO_MISS_A_NODE | {"metrics_report_interval_ms": 500})
    cluster = RayCluster(
        tmp_path_factory.mktemp("ray"), "--num-cpus=0", f"--system-config={config}", "--include-dashboard=false"
    )
    yield cluster
    cluster.close()


@pytest.fixture
def nodes(head, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", head.address)
    yield head
    head.remove_workers()


@pytest.fixture
def project(zoo, tmp_path, nodes, monkeypatch):
    monkeypatch.setattr(ActorPool, "service", stand_in.SERVICE)
    project = Project(tmp_path, zoo.path())
    project.overrides = ["cluster.cpus_per_actor=1", "cluster.wait_seconds=40", "decoding.max_new_tokens=1"]
    return project


def rows_done(project):
    with suppress(JobError):
        return read_status(str(project.out)).get("rows_done", 0)
    return 0


def segments(project):
    return set(project.out.glob("_state/journal/*"))


def test_actors_a_node_and_the_driver_die_and_the_output_is_that_of_a_quiet_run(project, nodes, monkeypatch):
    project.overrides = ["cluster={actors: 2, cpus_per_actor: 1}", "engine.max_sequences=4"]
    project.overrides += ["decoding={max_new_tokens: 60, min_new_tokens: 60, temperature: 1, n: 2}"]
    project.write("a.jsonl", rows(range(150)))
    project.write("b.jsonl", rows(range(100, 250)))
    command = [*COMMAND, "run", project.job_file(), "cluster.min_actors=2"]
    driver = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    nodes.wait_for_driver()
    first, _, moments = nodes.add(), nodes.add(), random.Random(0)

    def soon_after_progress():
        seen = segments(project)
        wait_until(lambda: segments(project) - seen or driver.poll() is not None)
        time.sleep(moments.random())
        assert driver.poll() is None, driver.stderr.read()

    soon_after_progress()
    refused = invoke("run", project.job_file())
    assert (refused.exit_code, "another run is writing" in refused.stderr) == (1, True)
    assert read_status(str(project.out))["state"] == "running"
    nodes.actors()[0].kill()
    nodes.kill(first)
    soon_after_progress()
    driver.kill()
    driver.wait()
    assert read_status(str(project.out))["state"] == "died"
    wait_until(lambda: not nodes.actors())

    monkeypatch.setattr(ActorPool, "service", ENGINE_SERVICE)
    summary = project.run("cluster.actors=1", "engine={max_sequences: 128, chunk_tokens: 100}")
    assert 0 < summary.rows_reused < 300
    assert summary.rows_failed == 0
    stand_in.without_ray(monkeypatch, stand_in.RealEngine)
    project.assert_holds(project.fresh("model.dtype=" + summary.actors[0]["dtype"], "cluster.actors=1"))


def test_rows_that_kill_or_hang_actors_become_errors_and_no_others(project, nodes):
    nodes.add(cpus=2)
    records = rows(range(40))
    records[5]["prompt"], records[30]["prompt"] = "POISON", "HANG"
    project.write("a.jsonl", records)
    summary = project.run("cluster.hang_seconds=1")
    errors = {row["prompt"]: (row["error_kind"], row["error"]) for row in summary.table().to_pylist() if row["error"]}
    assert errors.keys() == {"POISON", "HANG"}
    assert errors["POISON"][0] == errors["HANG"][0] == "worker"
    assert "process died" in errors["POISON"][1]
    assert "no progress for 1 s" in errors["HANG"][1]
    assert summary.actors_lost >= 4


def test_a_draining_node_finishes_its_rows_and_gets_no_more(project, nodes, monkeypatch):
    project.write("a.jsonl", rows(range(200)))
    exchange, has_drained = Actor.exchange, []

    def drain_at_the_first_shard(actor, shard):
        exchange(actor, shard)
        if not has_drained:
            nodes.add()
            reason = autoscaler_pb2.DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
            has_drained.append(GcsClient(address=nodes.address).drain_node(actor.node_id, reason, "a spot instance", 0))

    monkeypatch.setattr(Actor, "exchange", drain_at_the_first_shard)
    with ray.init(nodes.address):  # first, so that the driver's node is the head
        nodes.add(STAND_IN_SLOWNESS="200")
        summary = project.run("cluster.actors=1")
    drained, replacement = summary.actors
    assert 0 < drained["rows"] < 50
    assert (drained["rows"] + replacement["rows"], summary.rows_failed, summary.actors_lost) == (200, 0, 0)


def test_nodes_that_come_late_get_work_and_lost_ones_count_against_no_row(project, nodes, monkeypatch):
    monkeypatch.setattr("pipeline.cluster.dispatcher.MAX_DEATHS_ALONE", 1)
    project.write("a.jsonl", rows([0]))

    def come_and_go():
        nodes.wait_for_driver()
        for _ in range(2):
            node = nodes.add(STAND_IN_SLOWNESS="1e6")
            wait_until(lambda: any("exchange" in "".join(actor.cmdline()) for actor in nodes.actors()))
            nodes.kill(node)
        nodes.add()

    (helper := threading.Thread(target=come_and_go)).start()
    summary = project.run()
    helper.join()
    assert (summary.rows_failed, summary.actors_lost) == (0, 2)


def test_a_slow_actor_does_not_hold_up_the_end(project, nodes, monkeypatch):
    monkeypatch.setattr(dispatcher, "IDLE_SECONDS", 0.2)
    nodes.add(STAND_IN_SLOWNESS="1e6")
    project.write("a.jsonl", rows(range(30)))
    helper = threading.Thread(target=lambda: (wait_until(nodes.actors) and time.sleep(3)) or nodes.add())
    helper.start()
    summary = project.run()
    helper.join()
    assert ([actor["rows"] for actor in summary.actors], summary.actors_lost) == ([0, 30], 0)


def test_a_stopped_actor_is_replaced_and_actors_export_metrics(project, nodes):
    node, metrics = nodes.add(), []
    project.write("a.jsonl", rows(range(300)))

    def scrape():
        with suppress(OSError), urllib.request.urlopen(node.metrics_url, timeout=10) as reply:
            return [line for line in reply.read().decode().splitlines() if line.startswith("ray_shardgen_rows_total")]

    def watch():
        # Before Ray 2.57, a scrape deadlocks the agent if it meets the first report of a metric.
        wait_until(lambda: any("exchange" in "".join(actor.cmdline()) for actor in nodes.actors()))
        time.sleep(2)
        metrics.extend(wait_until(scrape, 60))
        nodes.actors()[0].send_signal(signal.SIGSTOP)

    (helper := threading.Thread(target=watch)).start()
    summary = project.run("decoding.max_new_tokens=30", "cluster.hang_seconds=2")
    helper.join()
    assert (summary.rows_failed, summary.actors_lost) == (0, 1)
    assert 0 < float(metrics[0].split()[-1]) <= 300


def test_nodes_that_cannot_load_or_cannot_run_do_not_end_what_another_serves(project, nodes, monkeypatch):
    monkeypatch.setattr(ActorPool, "service", "tests.support.faulty:Faulty")
    project.write("a.jsonl", rows(range(60)))
    nodes.add(FAULT="setup")
    with pytest.raises(JobError, match=r"lower engine\.cache_memory"):
        project.run()

    nodes.add(FAULT="crash", CRASH_LOG=str(project.folder / "crashes"))
    nodes.add(FAULT="wait for crashes", CRASH_LOG=str(project.folder / "crashes"))
    summary = project.run()
    assert (summary.rows_computed, summary.rows_failed, summary.actors_lost) == (60, 0, 4)


def test_an_actor_that_stays_loading_is_given_up(project, nodes, monkeypatch):
    monkeypatch.setattr(ActorPool, "service", "tests.support.faulty:Faulty")
    nodes.add(FAULT="stuck")
    project.write("a.jsonl", rows([0]))
    with pytest.raises(RunError, match=r"still loading after 1 s \(cluster.load_seconds"):
        project.run("cluster.load_seconds=1")


def test_ray_client_and_another_version_are_refused_by_name(project, monkeypatch):
    project.write("a.jsonl", rows([0]))
    both = rf"Ray: {ray.__version__} .*Ray: 2\.0\.0 .*pip install 'ray"
    with monkeypatch.context() as patch:
        patch.setattr(ray, "__version__", "2.0.0")
        with pytest.raises(RunError, match=both):
            project.run()
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(JobError, match=r"Ray Client.*ray job submit"):
        project.run()


def test_a_cluster_that_stays_empty_is_given_up(project):
    project.write("a.jsonl", rows([0]))
    with pytest.raises(RunError, match=r"gave up after 1 s.*0 of 0 CPU"):
        project.run("cluster.wait_seconds=1")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_job_stop_keep_the_work_and_release_everything(project, nodes, stop):
    nodes.add()
    project.write("a.jsonl", rows(range(500)))
    script = f"import pipeline.cluster.pool as p; p.ActorPool.service = {stand_in.SERVICE!r}; import shardgen.__main__"
    script += "; shardgen.__main__.main()"
    job = project.job_file("decoding.max_new_tokens=20")
    driver = subprocess.Popen([COMMAND[0], "-c", script, "run", job], stderr=subprocess.PIPE, text=True)
    wait_until(lambda: segments(project))
    driver.send_signal(stop)
    _, stderr = driver.communicate(timeout=60)
    assert (driver.returncode, stderr.splitlines()[-1]) == (1, "error: interrupted; the same command resumes")
    assert read_status(str(project.out))["state"] == "interrupted"
    assert f"already done: {rows_done(project)};" in invoke("plan", job).stdout
    with ray.init(nodes.address):
        wait_until(lambda: not nodes.actors() and ray.available_resources().get("CPU"), 30)

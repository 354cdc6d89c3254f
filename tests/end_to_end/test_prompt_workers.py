"""Prompt workers on a real cluster."""

import signal

from pipeline.cluster import prompt_workers
from pipeline.cluster.pool import ActorPool
from pipeline.cluster.prompt_workers import PromptWorkers
from pipeline.run.requests import RequestMaker
from tests.support import stand_in
from tests.support.projects import Project, rows
from tests.support.ray_cluster import wait_until


def test_workers_build_the_prompts_and_one_that_is_lost_costs_no_row(zoo, cluster, tmp_path, monkeypatch, caplog):
    project = Project(tmp_path, zoo.path())
    project.write("a.jsonl", rows(range(200)))
    project.overrides = ["decoding={max_new_tokens: 1, temperature: 1}", "prompt.system=Be brief."]
    with monkeypatch.context() as patch:
        stand_in.without_ray(patch)
        expected = project.fresh()

    # Ray puts the working folder on a worker's import path.
    for name in ("pipeline", "workers", "jobs", "cachelib"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ActorPool, "service", stand_in.SERVICE)
    monkeypatch.setattr("pipeline.run.chunks.CHUNK_ROWS", 10)
    monkeypatch.setattr(prompt_workers, "REPLY_SECONDS", 3)
    built_by_driver, submitted = [], []
    build, submit = RequestMaker.build_prompts, PromptWorkers.submit
    faults = {5: signal.SIGKILL, 14: signal.SIGSTOP}

    def count_and_build(prepared, values):
        built_by_driver.extend(row["prompt"] for _, row in values)
        return build(prepared, values)

    def submit_after_fault(workers, values):
        submitted.append(values)
        if fault := faults.get(len(submitted)):
            for process in cluster.actors("PromptWorker"):
                process.send_signal(fault)
        return submit(workers, values)

    monkeypatch.setattr(RequestMaker, "build_prompts", count_and_build)
    monkeypatch.setattr(PromptWorkers, "submit", submit_after_fault)
    # The actor holds every CPU of its node.
    summary = project.run("cluster={actors: 1, cpus_per_actor: 2, gpus_per_actor: 0, prompt_workers: 1}")

    project.assert_holds(expected)
    assert (summary.rows_failed, summary.actors_lost) == (0, 0)
    assert "process died" in caplog.text
    assert "no reply for 3 s" in caplog.text
    # The first chunk is the driver's, as is all that follows a node's second loss. The second worker built some.
    assert {"text 0", "text 40", "text 130", "text 199"} <= set(built_by_driver)
    assert {"text 10", "text 100"}.isdisjoint(built_by_driver)
    wait_until(lambda: not cluster.actors("PromptWorker"), 30)

"""The cheap cases, which also keep the simulation in step with the pool."""

import random

from pipeline.cluster.actor import Actor
from tests.faults.killers import ActorKiller
from tests.faults.simulation import Simulation
from tests.support.projects import Project, rows


def test_actors_that_die_in_every_way_change_no_row(zoo, tmp_path, monkeypatch):
    project, choose, kills = Project(tmp_path, zoo.path()), random.Random(1), []
    project.overrides = ["decoding={temperature: 1, n: 2}", "cluster={actors: 2, cpus_per_actor: 1, hang_seconds: 4}"]
    project.write("a.jsonl", rows(range(150)))
    simulation = Simulation(monkeypatch, choose)
    expected = project.fresh()
    ActorKiller(monkeypatch, range(0, 300, 5), choose, lambda **kill: kills.append(kill["moment"]), simulation)
    project.run()
    project.assert_holds(expected)
    assert set(kills) >= {"killed", "frozen", "killed after its reply", "lost with its node"}


def test_a_link_that_keeps_breaking_is_not_blamed_on_a_row(zoo, tmp_path, monkeypatch, caplog):
    project, exchange, breaks = Project(tmp_path, zoo.path()), Actor.exchange, [True] * 4
    project.write("a.jsonl", rows([0]))
    Simulation(monkeypatch, random.Random(0))

    def lose_the_first_replies(actor, shard):
        exchange(actor, shard)
        if breaks and breaks.pop():
            actor.handle.lose_reply()

    monkeypatch.setattr(Actor, "exchange", lose_the_first_replies)
    summary = project.run("cluster={actors: 1, cpus_per_actor: 1}")
    assert (summary.rows_failed, summary.actors_lost) == (0, 4)
    assert "the connection to it broke" in caplog.text

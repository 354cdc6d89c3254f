"""The one cheap case, which also keeps the simulation in step with the pool."""

import random

from tests.faults.killers import ActorKiller
from tests.faults.simulation import Simulation
from tests.support.projects import Project, rows


def test_actors_that_die_in_every_way_change_no_row(zoo, tmp_path, monkeypatch):
    project, choose, kills = Project(tmp_path, zoo.path()), random.Random(1), []
    project.overrides = ["decoding={temperature: 1, n: 2}", "cluster={actors: 2, cpus_per_actor: 1, hang_seconds: 4}"]
    project.write("a.jsonl", rows(range(100)))
    simulation = Simulation(monkeypatch, choose)
    expected = project.fresh()
    ActorKiller(monkeypatch, range(0, 200, 5), choose, lambda **kill: kills.append(kill["moment"]), simulation)
    project.run()
    project.assert_holds(expected)
    assert set(kills) >= {"killed", "frozen", "killed after its reply", "lost with its node"}

from types import SimpleNamespace

import pytest

from pipeline.cluster import room
from pipeline.cluster.actor import ActorError
from pipeline.cluster.room import NodeHealth, RoomWatch
from pipeline.cluster.sizing import Node, plan_actors
from pipeline.spec.resources import ClusterSpec
from shardgen import JobError, RunError

FAULT, WRONG = ActorError("it died"), ActorError("no such layer", blames_job=True)
FIRST, SECOND = ("a", ("0",)), ("a", ("1",))


def test_a_node_is_barred_by_failed_loads_in_a_row_and_tried_again_later(monkeypatch):
    health = NodeHealth()
    for _ in range(2):
        health.record_load("a")
        for _ in range(2):
            health.record_failed_load("a", FAULT)
    assert not health.barred
    health.record_failed_load("a", FAULT)
    health.lift_old_bars()
    assert "a" in health.barred
    monkeypatch.setattr(room, "BAR_SECONDS", -1)
    health.lift_old_bars()
    assert not health.barred


def test_deaths_are_a_devices_fault_until_their_rows_kill_elsewhere():
    health = NodeHealth()
    assert [health.record_death(FIRST, {7}, FAULT, True) for _ in range(3)] == [False, False, True]
    assert not health.record_death(SECOND, {8}, FAULT, True)
    assert "a" in health.barred
    assert not health.record_death(SECOND, {7}, FAULT, True)
    assert not health.barred


def test_the_only_device_and_one_that_answers_are_never_blamed():
    health = NodeHealth()
    for _ in range(5):
        health.record_answer(SECOND)
        assert not health.record_death(SECOND, {1}, FAULT, True)
        assert not health.record_death(FIRST, {2}, FAULT, False)


def watch(node_ids, errors):
    nodes, health = [Node({"CPU": 1}, {"CPU": 1}, node_id) for node_id in node_ids], NodeHealth()
    for node_id, error in zip(node_ids, errors, strict=False):
        for _ in range(3):
            health.record_failed_load(node_id, error)
    plan = plan_actors(ClusterSpec(actors=1), nodes, 1, 10)
    return RoomWatch(SimpleNamespace(nodes=lambda: nodes, can_grow=True), plan, health, 900)


@pytest.mark.parametrize(
    ("node_ids", "errors", "raised"),
    [("ab", [WRONG, WRONG], JobError), ("ab", [FAULT, WRONG], RunError), ("abcdefgh", [WRONG] * 4, JobError)],
)
def test_the_job_is_wrong_only_if_every_node_that_was_tried_says_so(node_ids, errors, raised):
    watch(node_ids, errors[:-1]).check(1, [], [])
    with pytest.raises(raised):
        watch(node_ids, errors).check(1, [], [])


def test_a_bad_node_does_not_end_the_wait_for_lost_ones_to_be_replaced():
    watch("a", [WRONG]).check(1, [], [SimpleNamespace(node_id="gone")])
    with pytest.raises(RunError, match="no such layer"):
        watch("a", [WRONG]).check(1, [], [SimpleNamespace(node_id="a")])

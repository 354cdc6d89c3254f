"""Waits for the cluster to have room for the actors, and bars the nodes where they cannot load or keep dying."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pipeline.cluster.actor import Actor, ActorError
from pipeline.cluster.connection import Cluster
from pipeline.cluster.sizing import ActorPlan
from pipeline.errors import JobError, RunError

log = logging.getLogger("shardgen")

Device = tuple[str, tuple[str, ...]]  # a node, and the GPUs that the actor had there

MAX_FAILED_LOADS = 3  # in a row, on one node
MAX_DEATHS = 3  # in a row, on one device, with no row answered
BAR_SECONDS = 600
NOTICE_SECONDS = 15
MAX_NODES_TRIED = 3  # beyond one for each actor, while the model has loaded nowhere
# Ray does not say where an actor failed to start, so a sound node gets some time to show itself.
MAX_FAILED_STARTS = 3
START_SECONDS = 30


@dataclass(frozen=True)
class Bar:
    error: ActorError
    is_for_deaths: bool = False  # which a row may have caused, so this never ends a run
    since: float = field(default_factory=lambda: time.monotonic())


class NodeHealth:
    def __init__(self) -> None:
        self.barred: dict[str, Bar] = {}
        self._failed_loads: Counter[str] = Counter()
        self._deaths: Counter[Device] = Counter()
        self._last_rows: dict[Device, frozenset[int]] = {}  # held at its last death

    def record_load(self, node_id: str) -> None:
        del self._failed_loads[node_id]

    def record_failed_load(self, node_id: str, error: ActorError) -> None:
        self._failed_loads[node_id] += 1
        if error.would_recur or self._failed_loads[node_id] >= MAX_FAILED_LOADS:
            self.barred[node_id] = Bar(error)

    def record_answer(self, device: Device) -> None:
        del self._deaths[device]

    def record_death(self, device: Device, rows: Collection[int], error: ActorError, has_alternative: bool) -> bool:
        """Of an actor that had loaded. Returns whether the device is to blame, rather than the rows."""
        node_id = device[0]
        if node_id in self.barred and not self.barred[node_id].is_for_deaths:
            self.lift([node_id])  # a place where the model does load is free again
        for other, other_rows in list(self._last_rows.items()):
            if other != device and not other_rows.isdisjoint(rows):  # these rows kill anywhere
                del self._last_rows[other], self._deaths[other]
                if other[0] in self.barred and self.barred[other[0]].is_for_deaths:
                    self.lift([other[0]])
        self._deaths[device] += 1
        self._last_rows[device] = frozenset(rows)
        if self._deaths[device] < MAX_DEATHS or not has_alternative:
            return False
        self.barred[node_id] = Bar(error, is_for_deaths=True)
        return True

    def lift_old_bars(self) -> None:
        self.lift([node_id for node_id, bar in self.barred.items() if time.monotonic() - bar.since > BAR_SECONDS])

    def lift(self, node_ids: Iterable[str]) -> None:
        for node_id in node_ids:
            del self.barred[node_id], self._failed_loads[node_id]


class RoomWatch:
    def __init__(self, cluster: Cluster, plan: ActorPlan, health: NodeHealth, wait_seconds: float) -> None:
        self._cluster, self._plan, self._health, self._wait_seconds = cluster, plan, health, wait_seconds
        self._had_room_at = self._noticed_at = time.monotonic()
        self._failed_starts = 0

    def check_plan(self, min_actors: int) -> None:
        plan = self._plan
        if not self._cluster.can_grow and plan.room < min_actors:
            raise JobError(f"{self._shortage(min_actors)}. Ask for less under `cluster`, or set RAY_ADDRESS.")
        if plan.room < plan.count:
            log.warning("the cluster now has room for %d of the %d actors", plan.room, plan.count)

    def record_failed_start(self, error: ActorError) -> None:
        self._failed_starts += 1
        if self._failed_starts >= MAX_FAILED_STARTS and time.monotonic() - self._had_room_at > START_SECONDS:
            raise RunError(f"{self._failed_starts} actors in a row failed to start. The last: {error}")

    def check(self, min_actors: int, placed: list[Actor], served: list[Actor]) -> None:
        """Call often. Raises once there is no more hope of `min_actors`."""
        now = time.monotonic()
        if len(placed) >= min_actors:
            self._had_room_at = self._noticed_at = now
            self._failed_starts = 0
        elif self._health.barred and self._is_hopeless(min_actors, placed, served):
            raise self._load_failure(served)
        elif now - self._had_room_at > self._wait_seconds:
            if self._health.barred:
                raise self._load_failure(served)
            raise RunError(
                f"gave up after {self._wait_seconds:g} s (cluster.wait_seconds): {self._shortage(min_actors)}. "
                "Add nodes, or ask for less under `cluster`."
            )
        elif now - self._noticed_at > NOTICE_SECONDS:
            log.info("waiting up to %g s: %s", self._wait_seconds, self._shortage(min_actors))
            self._noticed_at = now

    def _is_hopeless(self, min_actors: int, placed: list[Actor], served: list[Actor]) -> bool:
        barred = self._health.barred
        self._health.lift([node_id for node_id, bar in barred.items() if bar.is_for_deaths])
        places = {node.id: self._plan.size.count_in(node.total) for node in self._cluster.nodes()}
        if barred.keys().isdisjoint(places) or any(actor.node_id not in places for actor in served):
            return False  # nodes were lost, and others may come in their place
        if not served and not placed and len(barred) >= MAX_NODES_TRIED + self._plan.count:
            return True
        held = Counter(actor.node_id for actor in placed)
        return sum(held[node_id] if node_id in barred else count for node_id, count in places.items()) < min_actors

    def _load_failure(self, served: list[Actor]) -> Exception:
        errors = [bar.error for bar in self._health.barred.values()]
        not_the_jobs = [error for error in errors if not error.blames_job]
        if not served and not not_the_jobs:
            return JobError(str(errors[-1]))
        last = (not_the_jobs or errors)[-1]
        return RunError(f"actors failed to load the model on {len(errors)} node(s). The last: {last}")

    def _shortage(self, min_actors: int) -> str:
        nodes = self._cluster.nodes()
        free: Counter[str] = Counter()
        total: Counter[str] = Counter()
        for node in nodes:
            free.update(node.free)
            total.update(node.total)
        has = ", ".join(f"{free[name]:g} of {total[name]:g} {name} free" for name in ("GPU", "CPU"))
        kind = self._plan.size.accelerator_type
        lacks = f", and no GPU of type {kind}" if kind and f"accelerator_type:{kind}" not in total else ""
        return f"the job needs {min_actors} actor(s) with {self._plan.size} each, but Ray has {has}{lacks}"

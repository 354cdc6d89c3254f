"""The actors of one run: starts them, replaces those that are lost, and adds more on new nodes."""

import logging
import pickle
import time
from dataclasses import dataclass, field, replace
from typing import Any, cast

import ray

from pipeline.cluster.actor import Actor, ActorError, answer
from pipeline.cluster.connection import Cluster
from pipeline.cluster.sizing import ActorPlan
from pipeline.errors import JobError, RunError
from pipeline.spec.job import ClusterSpec
from workers.actor import ENGINE_SERVICE, actor_class
from workers.messages import DtypeName, EngineSettings, Placement, Request, Result, Verification

log = logging.getLogger("shardgen")

POLL_SECONDS = 0.25
NODES_SECONDS = 2
WAITING_NOTICE_SECONDS = 15
PING_SECONDS = 30
IMPORT_SECONDS = 300  # an actor cannot answer while it imports torch
MAX_FAILED_LOADS = 3  # in a row, beyond one for each actor


@dataclass(frozen=True)
class ActorFailure:
    actor: Actor
    reason: str
    is_node_lost: bool = False


@dataclass
class Replies:
    results: list[tuple[Actor, Result]] = field(default_factory=list)
    failures: list[ActorFailure] = field(default_factory=list)


class ActorPool:
    service = ENGINE_SERVICE

    def __init__(self, cluster: Cluster, plan: ActorPlan, settings: EngineSettings, spec: ClusterSpec) -> None:
        self._cluster, self._plan, self._settings, self._spec = cluster, plan, settings, spec
        self._actors: list[Actor] = []
        self._pending_node_checks: dict[Any, tuple[ActorFailure, float]] = {}  # by the ping of the lost actor's node
        self._warned: set[str] = set()
        self._places = dict(plan.places)
        self._failed_loads = 0
        self._nodes_seen_at = self._had_room_at = self._noticed_at = time.monotonic()
        self.served: list[Actor] = []  # all that were ever ready
        self.num_lost = 0

    @property
    def placed(self) -> list[Actor]:
        return [actor for actor in self._actors if actor.location]

    @property
    def ready(self) -> list[Actor]:
        return [actor for actor in self._actors if actor.ready_at is not None]

    def start(self) -> None:
        """Returns once `min_actors` are ready. The time limit is on finding room, not on loading."""
        wanted = self._spec.min_actors
        self._check_room(wanted)
        self._request(self._plan.count)
        while len(self.ready) < wanted:
            self.poll(wanted)

    def verify(self, requests: list[Request]) -> Verification:
        """Instead of `start`: one actor checks the engine on these requests."""
        self._check_room(1)
        self._request(1)
        actor = self._actors[0]
        while not ray.wait([actor.call], timeout=POLL_SECONDS)[0]:
            self._wait_for_room(1)
        try:
            actor.receive()
            found: Verification = answer(actor.handle.verify.remote(self._arguments(actor), pickle.dumps(requests)))
        except ActorError as error:
            raise RunError(f"the actor failed: {error}") from error
        self._warn(found.engine.warnings)
        return found

    def poll(self, min_actors: int = 1) -> Replies:
        """Waits a moment for replies."""
        by_call = {actor.call: actor for actor in self._actors if actor.is_busy}
        calls, replies = [*by_call, *self._pending_node_checks], Replies()
        if not ray.wait(calls, timeout=POLL_SECONDS)[0]:
            calls = []
        answered = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
        for call, actor in by_call.items():
            try:
                if call in answered:
                    replies.results += ((actor, result) for result in self._receive(actor))
                    self._check_pulse(actor)
                # A reply may have come while this process was paused, so a silent actor is asked twice.
                elif self._is_overdue(actor) and not ray.wait([call], timeout=POLL_SECONDS)[0]:
                    self._check_pulse(actor)
            except ActorError as error:
                self._replace(actor, str(error))
        replies.failures = self._finish_node_checks(answered)
        self._wait_for_room(min_actors)
        self._follow_nodes()
        return replies

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor.handle)

    def _receive(self, actor: Actor) -> list[Result]:
        was_placed, was_ready = bool(actor.location), actor.ready_at is not None
        results = actor.receive()
        if not was_placed:
            actor.start_loading(self._arguments(actor))
        elif actor.ready_at is not None and not was_ready:
            self._welcome(actor)
        self._warn(actor.report.warnings)
        return results

    def _is_overdue(self, actor: Actor) -> bool:
        limit = self._spec.hang_seconds + (IMPORT_SECONDS if actor.ready_at is None else 0)
        return bool(actor.location) and time.monotonic() - actor.advanced_at > limit

    def _check_pulse(self, actor: Actor) -> None:
        if self._is_overdue(actor):
            raise ActorError(f"it made no progress for {self._spec.hang_seconds:g} s (cluster.hang_seconds)")

    def _replace(self, actor: Actor, reason: str) -> None:
        ray.kill(actor.handle)
        self._actors.remove(actor)
        if actor.location:
            self.num_lost += 1
            self._pending_node_checks[actor.ping_node()] = ActorFailure(actor, reason), time.monotonic() + PING_SECONDS
        # Ray may send a replacement to a node that it does not yet know is gone.
        elif not self.num_lost:
            self._count_failed_load(reason)
        self._request(1)

    def _finish_node_checks(self, answered: set[Any]) -> list[ActorFailure]:
        failures = []
        for ping, (failure, deadline) in list(self._pending_node_checks.items()):
            if ping in answered or time.monotonic() > deadline:
                del self._pending_node_checks[ping]
                if ping not in answered or _has_failed(ping):
                    failure = ActorFailure(failure.actor, "its node is gone", is_node_lost=True)
                elif failure.actor.ready_at is None:
                    self._count_failed_load(failure.reason)
                log.warning("replacing an actor on %s: %s", failure.actor.location["node"], failure.reason)
                failures.append(failure)
        return failures

    def _count_failed_load(self, reason: str) -> None:
        self._failed_loads += 1
        if self._failed_loads >= MAX_FAILED_LOADS + len(self._actors):
            raise RunError(f"{self._failed_loads} actors in a row failed to load the model. The last: {reason}")

    def _follow_nodes(self) -> None:
        if not self._plan.is_elastic or time.monotonic() - self._nodes_seen_at < NODES_SECONDS:
            return
        self._nodes_seen_at, nodes = time.monotonic(), self._cluster.nodes()
        # A new node counts as empty: what runs on it may be our own waiting actors.
        places = sum(self._places.setdefault(node.id, self._plan.places_on_empty(node)) for node in nodes)
        if (more := min(places, self._plan.max_count) - len(self._actors)) > 0:
            log.info("the cluster has grown; adding %d actor(s)", more)
            self._request(more)

    def _request(self, count: int) -> None:
        size = self._plan.size
        remote = actor_class().options(num_cpus=size.cpus, num_gpus=size.gpus, accelerator_type=size.accelerator_type)
        self._actors += (Actor(remote.remote(self._cluster.actor_environment, self.service)) for _ in range(count))

    def _arguments(self, actor: Actor) -> bytes:
        size, node_id = self._plan.size, actor.location["node_id"]
        fits = [size.count_in(node.total) for node in self._cluster.nodes() if node.id == node_id]
        neighbours = max(1, min([len(self._actors), *fits]))
        return pickle.dumps((self._settings, Placement(max(1, int(size.cpus)), size.gpus, 1 / neighbours)))

    def _check_room(self, min_actors: int) -> None:
        plan = self._plan
        if not self._cluster.can_grow and plan.room < min_actors:
            raise JobError(f"{self._shortage(min_actors)}. Ask for less under `cluster`, or set RAY_ADDRESS.")
        if plan.room < plan.count:
            log.warning("the cluster now has room for %d of the %d actors", plan.room, plan.count)

    def _wait_for_room(self, min_actors: int) -> None:
        now, wait_seconds = time.monotonic(), self._spec.wait_seconds
        if len(self.placed) >= min_actors:
            self._had_room_at = self._noticed_at = now
        elif now - self._had_room_at > wait_seconds:
            raise RunError(
                f"gave up after {wait_seconds:g} s (cluster.wait_seconds): {self._shortage(min_actors)}. "
                "Add nodes, or ask for less under `cluster`."
            )
        elif now - self._noticed_at > WAITING_NOTICE_SECONDS:
            log.info("waiting up to %g s: %s", wait_seconds, self._shortage(min_actors))
            self._noticed_at = now

    def _welcome(self, actor: Actor) -> None:
        self.served.append(actor)
        self._failed_loads = 0
        self._warn(actor.engine.warnings)
        self._settings = replace(self._settings, dtype=cast(DtypeName, actor.engine.dtype))
        if len(dtypes := {served.engine.dtype for served in self.served}) > 1:
            raise JobError(f"the actors' devices chose different dtypes ({', '.join(sorted(dtypes))}); set model.dtype")

    def _warn(self, warnings: tuple[str, ...]) -> None:
        for warning in set(warnings) - self._warned:
            log.warning("%s", warning)
        self._warned.update(warnings)

    def _shortage(self, min_actors: int) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        has = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name} free" for name in ("GPU", "CPU"))
        kind = self._plan.size.accelerator_type
        lacks = f", and no GPU of type {kind}" if kind and f"accelerator_type:{kind}" not in total else ""
        return f"the job needs {min_actors} actor(s) with {self._plan.size} each, but Ray has {has}{lacks}"


def _has_failed(call: Any) -> bool:
    try:
        ray.get(call)
    except ray.exceptions.RayError:
        return True
    return False

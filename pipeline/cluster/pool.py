"""The actors of one job: starts or takes them over, replaces those that are lost, and adds more on new nodes."""

import logging
import pickle
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, cast

import ray

from pipeline.cluster.actor import Actor, ActorError, Answered, FatalLoadError, LostReplyError, answer
from pipeline.cluster.connection import Cluster
from pipeline.cluster.kernel_steps import KernelSteps
from pipeline.cluster.room import NodeHealth, RoomWatch
from pipeline.cluster.sizing import ActorPlan, Node, plan_with_size
from pipeline.errors import JobError, RunError
from pipeline.spec.resources import ClusterSpec
from workers.actor import ENGINE_SERVICE, actor_class
from workers.protocol.engine import DtypeName, EngineInfo, EngineSettings, Placement, Verification
from workers.protocol.requests import Request

log = logging.getLogger("shardgen")

POLL_SECONDS = 0.25
NODES_SECONDS = 2
PING_SECONDS = 30
IMPORT_SECONDS = 300  # an actor cannot answer while it imports torch


@dataclass(frozen=True)
class ActorFailure:
    actor: Actor
    reason: str
    is_node_lost: bool = False  # or at fault: either way, the actor's rows are not to blame


@dataclass
class Replies:
    results: list[tuple[Actor, Answered]] = field(default_factory=list)
    failures: list[ActorFailure] = field(default_factory=list)


class ActorPool:
    service = ENGINE_SERVICE

    def __init__(self, cluster: Cluster, plan: ActorPlan, settings: EngineSettings, spec: ClusterSpec) -> None:
        self._cluster, self.plan, self._settings, self._spec = cluster, plan, settings, spec
        self._actors: list[Actor] = []
        self._pending_node_checks: dict[Any, tuple[ActorFailure, float]] = {}  # by the ping of the lost actor's node
        self._drained_failures: list[ActorFailure] = []
        self._warned: set[str] = set()
        self._places = dict(plan.places)
        self._health, self._kernel_steps = NodeHealth(), KernelSteps(settings.kernels)
        self._avoided: set[str] = set()  # the nodes that waiting actors were told to keep off
        self._room = RoomWatch(cluster, plan, self._health, spec.wait_seconds)
        self._nodes_at_start, self._nodes_seen_at = cluster.nodes(), time.monotonic()
        self._first_engine: EngineInfo | None = None
        self.served: list[Actor] = []  # all that were ever ready
        self.num_lost = 0

    @property
    def placed(self) -> list[Actor]:
        return [actor for actor in self._actors if actor.location]

    @property
    def ready(self) -> list[Actor]:
        return [actor for actor in self._actors if actor.ready_at is not None]

    def start(self) -> None:
        """Returns once `min_actors` are ready."""
        wanted = self._spec.min_actors
        self._room.check_plan(wanted)
        self._request(self.plan.count - len(self._actors))
        while len(self.ready) < wanted:
            self.poll(wanted)

    def verify(self, requests: list[Request]) -> Verification:
        """Instead of `start`: one actor checks the engine on these requests."""
        self._room.check_plan(1)
        self._request(1)
        actor = self._actors[0]
        while not ray.wait([actor.call], timeout=POLL_SECONDS)[0]:
            self._room.check(1, [], [])
        limit = self._spec.load_seconds + self._spec.hang_seconds * len(requests)
        try:
            actor.receive()
            call = actor.handle.verify.remote(self._arguments(actor), pickle.dumps(requests))
            if not ray.wait([call], timeout=limit)[0]:
                raise ActorError(f"it took over {limit:g} s (cluster.load_seconds, and hang_seconds for each row)")
            found: Verification = answer(call)
        except FatalLoadError as error:
            if failure := self._kernel_steps.step_down(actor, error):
                raise RunError(f"the actor failed: {failure}") from error
            self._room.check(1, [actor], [])  # it had room until now
            ray.kill(self._actors.pop().handle)
            return self.verify(requests)
        except ActorError as error:
            if error.blames_job:
                raise JobError(str(error)) from None
            raise RunError(f"the actor failed: {error}") from error
        self._warn(found.engine.warnings)
        return found

    def poll(self, min_actors: int = 1, seconds: float = POLL_SECONDS) -> Replies:
        """Waits up to that long for the first reply."""
        by_call = {actor.call: actor for actor in self._actors if actor.is_busy}
        calls, replies = [*by_call, *self._pending_node_checks], Replies()
        answered = _answered(calls, seconds)
        for call, actor in by_call.items():
            try:
                if call in answered:
                    if results := self._receive(actor):
                        replies.results.append((actor, results))
                    self._check_pulse(actor)
                # A reply may have come while this process was paused, so a silent actor is asked twice.
                elif self._is_overdue(actor) and not ray.wait([call], timeout=POLL_SECONDS)[0]:
                    self._check_pulse(actor)
            except ActorError as error:
                self._replace(actor, error)
        replies.failures, self._drained_failures = self._finish_node_checks(answered) + self._drained_failures, []
        self._room.check(min_actors, self.placed, self.served)
        self._return_to_nodes()
        self._follow_nodes()
        self._release_drained()
        return replies

    def end_job(self) -> None:
        """Actors drop what they still hold, and stay. Those that wait for room are no longer wanted."""
        self._kill_waiting()
        for actor in self._actors:
            actor.end_job()

    def can_serve(self, settings: EngineSettings) -> bool:
        if (engine := self._first_engine) is None:
            return False
        dtype = engine.auto_dtype if settings.dtype == "auto" else settings.dtype
        if not settings.with_images:  # text passes a vision tower by
            model = replace(settings.model, max_pixels=self._settings.model.max_pixels)
            settings = replace(settings, model=model, with_images=self._settings.with_images)
        return replace(settings, dtype=cast(DtypeName, dtype)) == self._settings

    def for_next_job(self, spec: ClusterSpec, num_rows: int) -> "ActorPool":
        """A pool that takes over these actors, and none of their accounts."""
        plan = plan_with_size(self.plan.size, spec, self._nodes_without_actors(), self.plan.weight_bytes, num_rows)
        pool = ActorPool(self._cluster, plan, self._settings, spec)
        pool._actors = [actor.for_next_job() for actor in self._actors]
        pool._first_engine, pool._warned = self._first_engine, self._warned
        pool._kernel_steps = self._kernel_steps
        return pool

    def close(self) -> None:
        try:
            self._cluster.released_room.expect(self._nodes_without_actors())
        finally:
            while self._actors:
                ray.kill(self._actors.pop().handle)

    def _nodes_without_actors(self) -> list[Node]:
        if self._first_engine is None:  # they came and went too lately for Ray's accounts to be right
            return self._nodes_at_start
        counts = Counter(actor.node_id for actor in self.placed)
        return [self.plan.size.released_on(node, counts[node.id]) for node in self._cluster.nodes()]

    def _receive(self, actor: Actor) -> Answered | None:
        was_placed, was_ready = bool(actor.location), actor.ready_at is not None
        results = actor.receive()
        if not was_placed:
            actor.start_loading(self._arguments(actor))
        elif actor.ready_at is not None and not was_ready:
            self._welcome(actor)
        elif results:
            self._health.record_answer(actor.device)
        self._warn(actor.report.warnings)
        return results

    def _is_overdue(self, actor: Actor) -> bool:
        return self._why_overdue(actor) is not None

    def _check_pulse(self, actor: Actor) -> None:
        if error := self._why_overdue(actor):
            raise error

    def _why_overdue(self, actor: Actor) -> ActorError | None:
        now, spec, is_loading = time.monotonic(), self._spec, actor.is_loading
        if not actor.location:
            return None
        if is_loading and now - actor.placed_at > spec.load_seconds:
            reason = f"it was still loading after {spec.load_seconds:g} s (cluster.load_seconds)"
            return ActorError(reason, would_recur=True)
        if now - actor.advanced_at > spec.hang_seconds + (IMPORT_SECONDS if is_loading else 0):
            return ActorError(f"it made no progress for {spec.hang_seconds:g} s (cluster.hang_seconds)")
        return None

    def _replace(self, actor: Actor, error: ActorError) -> None:
        ray.kill(actor.handle)
        self._actors.remove(actor)
        if actor.is_draining:  # its replacement has been asked for
            self.num_lost += 1
            self._drained_failures.append(ActorFailure(actor, "its node was taken away", is_node_lost=True))
            return
        if actor in self.served:
            self.num_lost += 1
            rows = actor.held.requests.rows.tolist()
            is_nodes_fault = self._health.record_death(actor.device, rows, error, self._has_alternative(actor))
            failure = ActorFailure(actor, str(error), is_nodes_fault or isinstance(error, LostReplyError))
            self._pending_node_checks[actor.ping_node()] = failure, time.monotonic() + PING_SECONDS
        elif actor.was_loaded:
            log.warning("replacing an actor on %s that was lost between jobs: %s", actor.location["node"], error)
        elif actor.location:
            self.num_lost += 1
            self._record_failed_load(actor, error)
        # Ray may send a replacement to a node that it does not yet know is gone.
        elif not self.num_lost:
            self._room.record_failed_start(error)
        if actor.location and actor.node_id in self._health.barred.keys() - self._avoided:
            log.warning("the node at %s gets no new actor for now", actor.location["node"])
        self._request(1)

    def _record_failed_load(self, actor: Actor, error: ActorError) -> None:
        if failure := self._kernel_steps.step_down(actor, error) if isinstance(error, FatalLoadError) else error:
            self._health.record_failed_load(actor.node_id, failure)
            log.warning("an actor on %s could not load the model: %s", actor.location["node"], failure)

    def _has_alternative(self, lost: Actor) -> bool:
        """Whether the job can go on without the device that this actor had."""
        if any(actor.device != lost.device for actor in self.placed):
            return True
        others = (node for node in self._cluster.nodes() if node.id not in {lost.node_id, *self._health.barred})
        return any(self.plan.size.count_in(node.free) for node in others)

    def _finish_node_checks(self, answered: set[Any]) -> list[ActorFailure]:
        failures = []
        for ping, (failure, deadline) in list(self._pending_node_checks.items()):
            if ping in answered or time.monotonic() > deadline:
                del self._pending_node_checks[ping]
                if ping not in answered or _has_failed(ping):
                    failure = ActorFailure(failure.actor, "its node is gone", is_node_lost=True)
                log.warning("replacing an actor on %s: %s", failure.actor.location["node"], failure.reason)
                failures.append(failure)
        return failures

    def _return_to_nodes(self) -> None:
        """Once a node is no longer barred, actors that wait for room are asked for anew."""
        if self.ready:  # else a run that cannot load anywhere would try for ever
            self._health.lift_old_bars()
        if self._avoided - self._health.barred.keys():
            self._avoided = set()
            self._request(self._kill_waiting())

    def _kill_waiting(self) -> int:
        """Returns how many there were."""
        waiting = [actor for actor in self._actors if not actor.location]
        for actor in waiting:
            ray.kill(actor.handle)
        self._actors = self.placed
        return len(waiting)

    def _follow_nodes(self) -> None:
        if time.monotonic() - self._nodes_seen_at < NODES_SECONDS:
            return
        self._nodes_seen_at, draining = time.monotonic(), self._cluster.draining_nodes()
        for actor in self.placed:
            if actor.node_id in draining and not actor.is_draining:
                log.info("the node at %s is draining; replacing its actor", actor.location["node"])
                actor.is_draining = True
                self._request(1)
        if not self.plan.is_elastic:
            return
        nodes = [node for node in self._cluster.nodes() if node.id not in draining]
        # A new node counts as empty: what runs on it may be our own waiting actors.
        places = sum(self._places.setdefault(node.id, self.plan.places_on_empty(node)) for node in nodes)
        if (more := min(places, self.plan.max_count) - len(self._actors)) > 0:
            log.info("the cluster has grown; adding %d actor(s)", more)
            self._request(more)

    def _release_drained(self) -> None:
        for actor in [actor for actor in self._actors if actor.is_draining and not actor.held.load]:
            ray.kill(actor.handle)
            self._actors.remove(actor)

    def _request(self, count: int) -> None:
        size, barred = self.plan.size, self._health.barred
        self._avoided |= barred.keys()
        self._cluster.released_room.forget()
        remote = actor_class().options(
            num_cpus=size.cpus,
            num_gpus=size.gpus,
            accelerator_type=size.accelerator_type,
            label_selector={"ray.io/node-id": f"!in({','.join(barred)})"} if barred else None,
        )
        self._actors += (Actor(remote.remote(self._cluster.actor_environment, self.service)) for _ in range(count))

    def _arguments(self, actor: Actor) -> bytes:
        size, node_id = self.plan.size, actor.node_id
        fits = [size.count_in(node.total) for node in self._cluster.nodes() if node.id == node_id]
        neighbours = max(1, min([len(self._actors), *fits]))
        actor.kernels = self._kernel_steps.on(node_id)
        settings = replace(self._settings, kernels=actor.kernels)
        return pickle.dumps((settings, Placement(max(1, int(size.cpus)), size.gpus, 1 / neighbours)))

    def _welcome(self, actor: Actor) -> None:
        # Actors that load side by side each choose for their own device. The first decides for all.
        self._first_engine = self._first_engine or actor.engine
        if actor.engine.dtype != (dtype := self._first_engine.dtype):
            raise ActorError(f"its device chose {actor.engine.dtype}, and the run is in {dtype} (model.dtype)")
        self.served.append(actor)
        self._health.record_load(actor.node_id)
        self._warn(actor.engine.warnings)
        self._kernel_steps.explain(self.served)
        self._settings = replace(self._settings, dtype=cast(DtypeName, actor.engine.dtype))

    def _warn(self, warnings: tuple[str, ...]) -> None:
        for warning in set(warnings) - self._warned:
            log.warning("%s", warning)
        self._warned.update(warnings)


def _answered(calls: list[Any], seconds: float) -> set[Any]:
    if not calls:
        time.sleep(seconds)
    elif ray.wait(calls, timeout=seconds)[0]:
        return set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
    return set()


def _has_failed(call: Any) -> bool:
    try:
        ray.get(call)
    except ray.exceptions.RayError:
        return True
    return False

"""The actors of one run, each with at most one call in flight."""

import logging
import pickle
import time
from collections.abc import Callable
from typing import Any

import ray

from pipeline.cluster.connection import Cluster
from pipeline.cluster.sizing import ActorPlan
from pipeline.errors import JobError, RunError, first_line
from workers.actor import actor_class
from workers.messages import EngineInfo, EngineSettings, Placement, Report, Request, Result, SetupError, Verification

log = logging.getLogger("shardgen")

POLL_SECONDS = 0.25
WAITING_NOTICE_SECONDS = 15


class Actor:
    """Goes from requested, to placed on a node, to ready with its engine loaded."""

    def __init__(self, handle: Any, load_arguments: bytes) -> None:
        self.handle = handle
        self.call: Any = handle.locate.remote()
        self.location: dict[str, Any] | None = None
        self.ready_at: float | None = None
        self.engine: EngineInfo
        self.report: Report = Report()
        self.rows: dict[int, int] = {}  # sent, and not yet answered: the windows of each
        self.rows_done = 0
        self.load_arguments = load_arguments

    @property
    def is_busy(self) -> bool:
        return self.call is not None

    def exchange(self, requests: list[Request]) -> None:
        self.rows |= {request.row: request.num_windows for request in requests}
        self.call = self.handle.exchange.remote(requests)

    def receive(self) -> list[Result]:
        reply, self.call = _answer(self.call), None
        if self.location is None:
            self.location = reply
            self.call = self.handle.load.remote(self.load_arguments)
        elif self.ready_at is None:
            self.engine, self.ready_at = reply, time.monotonic()
        else:
            self.report = reply
            results: list[Result] = reply.results
            for result in results:
                del self.rows[result.row]
            self.rows_done += len(results)
            return results
        return []


class ActorPool:
    def __init__(self, cluster: Cluster, plan: ActorPlan, settings: EngineSettings) -> None:
        self._cluster, self._plan, self._settings = cluster, plan, settings
        self._actors: list[Actor] = []
        self._warned: set[str] = set()

    @property
    def placed(self) -> list[Actor]:
        return [actor for actor in self._actors if actor.location is not None]

    @property
    def ready(self) -> list[Actor]:
        return [actor for actor in self._actors if actor.ready_at is not None]

    def start(self, min_actors: int, wait_seconds: float) -> None:
        """Returns once `min_actors` are ready. The time limit is on finding room, not on loading."""
        self._request(min_actors)

        def has_room() -> bool:
            self.poll()
            return len(self.placed) >= min_actors

        self._wait_for_room(min_actors, wait_seconds, has_room)
        while len(self.ready) < min_actors:
            self.poll()

    def verify(self, requests: list[Request], wait_seconds: float) -> Verification:
        """Instead of `start`: one actor checks the engine on these requests."""
        self._request(1)
        actor = self._actors[0]
        self._wait_for_room(1, wait_seconds, lambda: bool(ray.wait([actor.call], timeout=POLL_SECONDS)[0]))
        verification: Verification = _answer(actor.handle.verify.remote(actor.load_arguments, pickle.dumps(requests)))
        self._welcome(verification.engine)
        return verification

    def poll(self) -> list[Result]:
        """Waits a moment for replies, and returns the results in them."""
        by_call = {actor.call: actor for actor in self._actors if actor.is_busy}
        ray.wait(list(by_call), timeout=POLL_SECONDS)
        answered, _ = ray.wait(list(by_call), num_returns=len(by_call), timeout=0)
        results = []
        for actor in (by_call[call] for call in answered):
            was_ready = actor.ready_at is not None
            results += actor.receive()
            if actor.ready_at is not None and not was_ready:
                self._welcome(actor.engine)
        return results

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor.handle)

    def _request(self, min_actors: int) -> None:
        plan, size = self._plan, self._plan.size
        if not self._cluster.can_grow and plan.room < min_actors:
            raise JobError(f"{self._shortage(min_actors)}. Ask for less under `cluster`, or set RAY_ADDRESS.")
        if plan.room < plan.count:
            log.warning("the cluster now has room for %d of the %d actors", plan.room, plan.count)
        placement = Placement(max(1, int(size.cpus)), size.gpus, 1 / plan.most_on_a_node)
        arguments = pickle.dumps((self._settings, placement))
        remote = actor_class().options(num_cpus=size.cpus, num_gpus=size.gpus, accelerator_type=size.accelerator_type)
        for _ in range(plan.count):
            self._actors.append(Actor(remote.remote(self._cluster.actor_environment), arguments))

    def _wait_for_room(self, min_actors: int, wait_seconds: float, has_room: Callable[[], bool]) -> None:
        started = noticed = time.monotonic()
        while not has_room():
            if (now := time.monotonic()) - started > wait_seconds:
                raise RunError(
                    f"gave up after {wait_seconds:g} s (cluster.wait_seconds): {self._shortage(min_actors)}. "
                    "Add nodes, or ask for less under `cluster`."
                )
            if now - noticed > WAITING_NOTICE_SECONDS:
                log.info("waiting up to %g s: %s", wait_seconds, self._shortage(min_actors))
                noticed = now

    def _welcome(self, engine: EngineInfo) -> None:
        for warning in set(engine.warnings) - self._warned:
            log.warning("%s", warning)
        self._warned.update(engine.warnings)
        if len(dtypes := {actor.engine.dtype for actor in self.ready}) > 1:
            raise JobError(f"the actors' devices chose different dtypes ({', '.join(sorted(dtypes))}); set model.dtype")

    def _shortage(self, min_actors: int) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        has = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name} free" for name in ("GPU", "CPU"))
        kind = self._plan.size.accelerator_type
        lacks = f", and no GPU of type {kind}" if kind and f"accelerator_type:{kind}" not in total else ""
        return f"the job needs {min_actors} actor(s) with {self._plan.size} each, but Ray has {has}{lacks}"


def _answer(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, SetupError):
            raise JobError(str(error.cause)) from None
        hint = " Install the same shardgen on every node." if isinstance(error.cause, ImportError) else ""
        raise RunError(f"an actor failed: {type(error.cause).__name__}: {error.cause}.{hint}") from error
    except ray.exceptions.RayError as error:
        raise RunError(
            f"an actor was lost: {first_line(error)} If it ran out of memory, lower engine.cache_memory "
            "or cluster.actors."
        ) from error

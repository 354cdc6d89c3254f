"""The driver's side of one actor, which has at most one call in flight."""

import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.errors import first_line
from workers.protocol.engine import EngineInfo, FatalCudaError, KernelsName, Report, SetupError, UnavailableError
from workers.protocol.requests import Request, Result
from workers.protocol.wire import deserialize_report, serialize_shard


class ActorError(Exception):
    """The actor is of no more use. Another may do better."""

    def __init__(self, reason: str, *, blames_job: bool = False, would_recur: bool = False) -> None:
        super().__init__(reason)
        self.blames_job = blames_job  # if every node says the same, the job is wrong
        self.would_recur = would_recur or blames_job  # on this node


class FatalLoadError(ActorError):
    """A fatal CUDA error at load. Slower kernels may do better."""


class Actor:
    """Goes from requested, to placed on a node, to ready with its engine loaded. Its accounts are of one job."""

    def __init__(self, handle: Any, location: dict[str, Any] | None = None, was_loaded: bool = False) -> None:
        """One that has a `location` is taken over from an earlier job."""
        self.handle = handle
        self.call: Any = handle.ready.remote() if location else handle.locate.remote()
        self.location = location or {}
        self.was_loaded = was_loaded  # before this job
        self.placed_at = time.monotonic()
        self.ready_at: float | None = None
        self.kernels: KernelsName = "auto"  # that it was told to load
        self.engine: EngineInfo
        self.report = Report()
        self.rows: dict[int, tuple[Request, float]] = {}  # not yet answered, and when each was sent
        self.load = 0  # their sequences
        self.rows_done = 0
        self.latency = 0.0  # of the last row that it answered
        self.advanced_at = time.monotonic()  # when it last showed that it works, or had nothing to do

    @property
    def is_busy(self) -> bool:
        return self.call is not None

    @property
    def is_loading(self) -> bool:
        return self.ready_at is None and not self.was_loaded

    @property
    def node_id(self) -> str:
        return str(self.location["node_id"])

    @property
    def device(self) -> tuple[str, tuple[str, ...]]:
        return self.node_id, tuple(self.location["gpu_ids"])

    def start_loading(self, arguments: bytes) -> None:
        self.call = self.handle.load.remote(arguments)

    def end_job(self) -> None:
        """Ray keeps the order of calls, so the next job's come after this one."""
        if self.ready_at is not None:
            self.handle.reset.remote()

    def for_next_job(self) -> "Actor":
        actor = Actor(self.handle, self.location, was_loaded=not self.is_loading)
        actor.kernels = self.kernels
        return actor

    def exchange(self, requests: list[Request]) -> None:
        now = time.monotonic()
        if not self.rows:
            self.advanced_at = now
        self.rows |= {request.row: (request, now) for request in requests}
        self.load += sum(request.num_sequences for request in requests)
        self.call = self.handle.exchange.remote(serialize_shard(requests))

    def receive(self) -> list[Result]:
        reply, self.call, now = answer(self.call), None, time.monotonic()
        if self.ready_at is not None:
            return self._take_report(deserialize_report(reply), now)
        self.advanced_at = now
        if not self.location:
            self.location, self.placed_at = reply, now
        elif reply is None:
            self.call = self.handle.ready.remote()
        else:
            self.engine, self.ready_at = reply, now
        return []

    def ping_node(self) -> Any:
        """A call that returns only if the actor's node is alive."""
        there = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
        return ray.remote(lambda: None).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()

    def _take_report(self, report: Report, now: float) -> list[Result]:
        if report.results or report.steps > self.report.steps:
            self.advanced_at = now
        self.report = report
        for result in report.results:
            request, sent_at = self.rows.pop(result.row)
            self.load -= request.num_sequences
            self.latency = now - sent_at
        return report.results


def answer(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, FatalCudaError):
            raise FatalLoadError(str(error.cause)) from error
        if isinstance(error.cause, SetupError):
            raise ActorError(str(error.cause), blames_job=not isinstance(error.cause, UnavailableError)) from error
        hint = ". Install the same shardgen on every node" if isinstance(error.cause, ImportError) else ""
        raise ActorError(f"{type(error.cause).__name__}: {first_line(error.cause)}{hint}") from error
    except ray.exceptions.OutOfMemoryError as error:
        raise ActorError("its node ran out of memory; lower engine.cache_memory or cluster.actors") from error
    except ray.exceptions.RayError as error:
        if isinstance(error, ray.exceptions.RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
            raise ActorError(f"it could not start: {str(error).strip().splitlines()[-1]}") from error
        raise ActorError("its process died, by a crash or a kill, or for want of memory") from error

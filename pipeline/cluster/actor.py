"""The driver's side of one actor, which has at most one call in flight."""

import time
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.errors import first_line
from workers.protocol.engine import EngineInfo, FatalCudaError, KernelsName, Report, SetupError, UnavailableError
from workers.protocol.wire import NO_REQUESTS, Shard, deserialize_report, serialize_shard

NOTHING_NEW = serialize_shard(NO_REQUESTS)


class ActorError(Exception):
    """The actor is of no more use. Another may do better."""

    def __init__(self, reason: str, *, blames_job: bool = False, would_recur: bool = False) -> None:
        super().__init__(reason)
        self.blames_job = blames_job  # if every node says the same, the job is wrong
        self.would_recur = would_recur or blames_job  # on this node


class FatalLoadError(ActorError):
    """A fatal CUDA error at load. Slower kernels may do better."""


class LostReplyError(ActorError):
    """The actor lives, but its connection broke, and took a reply with it. Its rows are not to blame."""


class Answered(NamedTuple):
    requests: Shard
    results: pa.Table  # in the same order

    def where(self, is_chosen: npt.NDArray[np.bool_]) -> "Answered":
        return self if is_chosen.all() else Answered(self.requests[is_chosen], self.results.filter(is_chosen))


class Held:
    """The requests that an actor has not answered yet."""

    def __init__(self) -> None:
        self.requests, self.sent_at = NO_REQUESTS, np.zeros(0)
        self.load = 0  # their sequences
        self.latency = 0.0  # of the last row that was answered

    def add(self, shard: Shard) -> None:
        if shard:
            self.requests = Shard.joined([self.requests, shard])
            self.sent_at = np.append(self.sent_at, np.full(len(shard), time.monotonic()))
            self.load += shard.num_sequences

    def take(self, results: pa.Table) -> Answered:
        order = np.argsort(rows := self.requests.rows)
        places = order[np.searchsorted(rows, results["row"].to_numpy(), sorter=order)]
        answered, is_open = self.requests[places], np.ones(len(rows), bool)
        self.latency, is_open[places] = time.monotonic() - self.sent_at[places[-1]], False
        self.requests, self.sent_at = self.requests[is_open], self.sent_at[is_open]
        self.load -= answered.num_sequences
        return Answered(answered, results)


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
        self.held = Held()
        self.is_draining = False  # its node is about to go, so it only finishes what it holds
        self.rows_done = 0
        self.advanced_at = time.monotonic()  # when it last showed that it works, or had nothing to do
        self._has_lost_reply = False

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

    def exchange(self, shard: Shard) -> None:
        if not self.held.load:
            self.advanced_at = time.monotonic()
        self.held.add(shard)
        self.call = self.handle.exchange.remote(serialize_shard(shard) if shard else NOTHING_NEW)

    def receive(self) -> Answered | None:
        try:
            reply, self.call, now = answer(self.call), None, time.monotonic()
        except ActorError as error:
            is_unavailable = isinstance(error.__cause__, ray.exceptions.ActorUnavailableError)
            if not is_unavailable or self.ready_at is None or self._has_lost_reply:
                raise
            # Ray may say the same of a process that has just died. Another call tells the two apart.
            self.call, self._has_lost_reply = self.handle.locate.remote(), True
            return None
        if self._has_lost_reply:
            raise LostReplyError("the connection to it broke")
        if self.ready_at is not None:
            return self._take_report(*deserialize_report(reply), now)
        self.advanced_at = now
        if not self.location:
            self.location, self.placed_at = reply, now
        elif reply is None:
            self.call = self.handle.ready.remote()
        else:
            self.engine, self.ready_at = reply, now
        return None

    def ping_node(self) -> Any:
        """A call that returns only if the actor's node is alive."""
        there = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
        return ray.remote(lambda: None).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()

    def _take_report(self, report: Report, results: pa.Table, now: float) -> Answered | None:
        if len(results) or report.steps > self.report.steps:
            self.advanced_at = now
        self.report = report
        return self.held.take(results) if len(results) else None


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

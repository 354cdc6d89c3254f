"""The way from a prepared job to running actors: connect to Ray, plan the actors, start them."""

from contextlib import ExitStack, closing
from functools import cached_property
from typing import Self

from pipeline.cluster.connection import Cluster, connect
from pipeline.cluster.pool import ActorPool
from pipeline.run.prepare import PreparedJob
from pipeline.spec.job import ClusterSpec
from workers.messages import Request, Verification


class Session:
    """Holds the connection and the actors until its `with` block ends. Connects only once actors are needed."""

    def __init__(self) -> None:
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def start_pool(self, prepared: PreparedJob, num_rows: int) -> ActorPool:
        """Returns once `cluster.min_actors` have loaded the model."""
        pool = self._make_pool(prepared, prepared.job.cluster, num_rows)
        pool.start()
        return pool

    def verify(self, prepared: PreparedJob, requests: list[Request]) -> Verification:
        """One actor checks the engine on these requests."""
        spec = prepared.job.cluster.model_copy(update={"actors": 1, "min_actors": 1})
        return self._make_pool(prepared, spec, len(requests)).verify(requests)

    @cached_property
    def _cluster(self) -> Cluster:
        return self._resources.enter_context(connect())

    def _make_pool(self, prepared: PreparedJob, spec: ClusterSpec, num_rows: int) -> ActorPool:
        plan = prepared.plan_actors(spec, self._cluster.nodes(), num_rows)
        pool = ActorPool(self._cluster, plan, prepared.engine_settings(), spec)
        return self._resources.enter_context(closing(pool))

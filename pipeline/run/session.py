"""The way from a prepared job to running actors: connect to Ray, plan the actors, start them."""

import logging
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Self

from pipeline.cluster.connection import Cluster, connect
from pipeline.cluster.pool import ActorPool
from pipeline.cluster.prompt_workers import PromptWorkers
from pipeline.cluster.sizing import ActorPlan
from pipeline.run.prepare import PreparedJob
from pipeline.spec.resources import ClusterSpec
from workers.messages import Request, Verification

log = logging.getLogger("shardgen")


class Session:
    """Holds the connection and the actors until its `with` block ends. Connects only once actors are needed."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self.prompt_workers = PromptWorkers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            self.prompt_workers.close()  # before Ray shuts down

    def start_pool(self, prepared: PreparedJob, num_rows: int) -> ActorPool:
        """Returns once `cluster.min_actors` have loaded the model."""
        spec = prepared.job.cluster
        plan = prepared.plan_actors(spec, self._cluster.nodes(), num_rows)
        pool = self._make_pool(prepared, spec, plan)
        count = None if spec.prompt_workers == "auto" else spec.prompt_workers
        if count or plan.size.gpus or self._cluster.can_grow:
            self.prompt_workers.follow(
                self._cluster, lambda: [actor.location["node_id"] for actor in pool.placed], count
            )
        else:  # this machine's cores run the model, and the driver keeps up with them
            self.prompt_workers.close()
        pool.start()
        return pool

    def verify(self, prepared: PreparedJob, requests: list[Request]) -> Verification:
        """One actor checks the engine on these requests."""
        spec = prepared.job.cluster.model_copy(update={"actors": 1, "min_actors": 1})
        plan = prepared.plan_actors(spec, self._cluster.nodes(), len(requests))
        return self._make_pool(prepared, spec, plan).verify(requests)

    @cached_property
    def _cluster(self) -> Cluster:
        return self._resources.enter_context(connect())

    def _make_pool(self, prepared: PreparedJob, spec: ClusterSpec, plan: ActorPlan) -> ActorPool:
        if spec.gpus_per_actor == "auto" and not plan.size.gpus:
            log.warning("Ray has no GPU, so the job runs on CPUs")
        log.info("loading %s on %d actor(s) with %s each", prepared.job.model.name, plan.count, plan.size)
        pool = ActorPool(self._cluster, plan, prepared.engine_settings(), spec)
        return self._resources.enter_context(closing(pool))

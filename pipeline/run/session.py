"""The way from a prepared job to running actors: connect to Ray, and start actors or take over the last job's."""

import gc
import logging
import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Self
from weakref import WeakSet

from pipeline.cluster.connection import Cluster, connect
from pipeline.cluster.pool import ActorPool
from pipeline.cluster.prompt_workers import PromptWorkers
from pipeline.cluster.sizing import ActorPlan
from pipeline.models import Models, resolve_models
from pipeline.run.prepare import PreparedJob
from pipeline.spec.job import Job
from pipeline.spec.resources import ClusterSpec, ModelSpec
from workers.protocol.engine import EngineSettings, HeadName, Verification
from workers.protocol.requests import Request

MAX_MODELS = 4
CHECKPOINT_FILES = (
    "*",
    "additional_chat_templates/*",
    "[0-9]_*/*",
)  # not deeper: outputs and other checkpoints may lie there

log = logging.getLogger("shardgen")

SIZING_KEYS = {"actors", "min_actors", "accelerator_type", "gpus_per_actor", "cpus_per_actor"}
_sessions: WeakSet["Session"] = WeakSet()


class ModelCache:
    """A Hub name stays at the revision that it first had. A folder is read again once it has changed."""

    def __init__(self) -> None:
        self._resolve = lru_cache(MAX_MODELS)(lambda spec, head, stamp: resolve_models(spec, head))

    def resolve(self, spec: ModelSpec, head: HeadName | None) -> Models:
        models = self._resolve(spec, head, files_stamp(spec))
        if hasattr(models.tokenizer, "src_lang"):  # a job sets its source language there
            self._resolve.cache_clear()
        return models


def files_stamp(spec: ModelSpec) -> Hashable:
    """Changes whenever a file does in one of the local folders that the spec names."""
    stamps = []
    for name in filter(None, (spec.name, spec.tokenizer, spec.assistant, spec.adapter)):
        folder = Path(os.path.abspath(os.path.expanduser(name)))
        for path in sorted(path for pattern in CHECKPOINT_FILES for path in folder.glob(pattern)):
            with suppress(OSError):  # a trainer may be replacing it
                if path.is_file():
                    status = path.stat()  # a copy can keep the time of modification, but not that of change
                    stamps.append((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(stamps)


def actor_settings(job: Job) -> Hashable:
    """Jobs that are equal in these can have the same actors."""
    return job.model, job.head, job.engine, job.prompt.max_pixels, job.cluster.model_dump_json(include=SIZING_KEYS)


class Session:
    """Holds the connection, and the actors of one model. Connects only once actors are needed."""

    def __init__(self, *, keeps_actors: bool = False) -> None:
        """Without `keeps_actors`, it closes at the end of each turn."""
        self.models = ModelCache()
        self._keeps_actors = keeps_actors
        self._connection = ExitStack()
        self._cluster: Cluster | None = None
        self._pool: ActorPool | None = None  # of the current job, or else the last
        self._pool_key: Hashable = None  # what its settings do not say of it
        self._turn = threading.RLock()
        _sessions.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._turn, self._connection:
            self._release_actors()
            self._cluster = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Around all of a job. Threads wait for their turn, and an interrupt releases the actors."""
        with self._turn:
            if self._cluster and not self._cluster.is_connected:
                self.close()
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                self._release_actors()
                raise
            finally:
                if not self._keeps_actors:  # Ray's shutdown may hang, so it comes after the folder is released
                    self.close()

    @contextmanager
    def computing(self, *, is_last: bool = True) -> Iterator[PromptWorkers]:
        """Around a part of a turn that may use actors."""
        try:
            with closing(PromptWorkers()) as prompt_workers:
                yield prompt_workers
        finally:
            if (self._keeps_actors or not is_last) and self._pool and self._pool.served:
                self._pool.end_job()
            else:
                self._release_actors()

    def start_pool(self, prepared: PreparedJob, num_rows: int, prompt_workers: PromptWorkers) -> ActorPool:
        """Returns once `cluster.min_actors` are ready."""
        cluster, spec, settings = self._connect(), prepared.job.cluster, prepared.engine_settings()
        if self._keeps_actors:  # this job may have no use for drafts, where the next one has
            settings = replace(settings, speculation=prepared.job.engine.speculation)
        key = files_stamp(prepared.job.model), spec.model_dump_json(include=SIZING_KEYS)
        if self._pool and key == self._pool_key and self._pool.can_serve(settings):
            pool = self._pool.for_next_job(spec, num_rows)
        else:
            self._release_actors()
            pool = self._new_pool(prepared, settings, spec, num_rows)
            if self._keeps_actors:  # or the first walk over all that was imported would fall in a later, short job
                gc.collect()
        self._pool, self._pool_key = pool, key
        count = None if spec.prompt_workers == "auto" else spec.prompt_workers
        if count or pool.plan.size.gpus or cluster.can_grow:
            prompt_workers.follow(cluster, lambda: [actor.location["node_id"] for actor in pool.placed], count)
        else:  # this machine's cores run the model, and the driver keeps up with them
            prompt_workers.close()
        pool.start()
        return pool

    def verify(self, prepared: PreparedJob, requests: list[Request]) -> Verification:
        """One actor checks the engine on these requests."""
        self._release_actors()
        spec = prepared.job.cluster.model_copy(update={"actors": 1, "min_actors": 1})
        with closing(self._new_pool(prepared, prepared.engine_settings(), spec, len(requests))) as pool:
            return pool.verify(requests)

    def _connect(self) -> Cluster:
        self._cluster = self._cluster or self._connection.enter_context(connect())
        return self._cluster

    def _new_pool(self, prepared: PreparedJob, settings: EngineSettings, spec: ClusterSpec, num_rows: int) -> ActorPool:
        plan = self._plan_actors(prepared, spec, num_rows)
        if spec.gpus_per_actor == "auto" and not plan.size.gpus:
            log.warning("Ray has no GPU, so the job runs on CPUs")
        log.info("loading %s on %d actor(s) with %s each", prepared.job.model.name, plan.count, plan.size)
        return ActorPool(self._connect(), plan, settings, spec)

    def _plan_actors(self, prepared: PreparedJob, spec: ClusterSpec, num_rows: int) -> ActorPlan:
        cluster = self._connect()
        plan = prepared.plan_actors(spec, cluster.nodes(), num_rows)
        for other, _ in _idle_sessions():
            if sum(plan.places.values()) < plan.count:
                log.info("releasing another session's model, to make room")
                other._release_actors()
                plan = prepared.plan_actors(spec, cluster.nodes(), num_rows)
        return plan

    def _release_actors(self) -> None:
        pool, self._pool = self._pool, None
        # After the caller's own `ray.shutdown`, the actors are gone, and any use of Ray would start another.
        if pool and self._cluster and self._cluster.is_connected:
            pool.close()


def make_room_for_tasks() -> None:
    """Ray's tasks would wait for ever behind idle actors that hold every CPU."""
    for session, cluster in _idle_sessions():
        if not any(node.free.get("CPU", 0) >= 1 for node in cluster.nodes()):
            log.info("releasing the loaded model, which holds the CPUs that Ray Data needs")
            session._release_actors()


def _idle_sessions() -> Iterator[tuple[Session, Cluster]]:
    """Those of this process that hold actors. None can begin a job while the caller looks at it."""
    for session in list(_sessions):
        if session._turn.acquire(blocking=False):
            try:
                if session._pool and session._cluster and session._cluster.is_connected:
                    yield session, session._cluster
            finally:
                session._turn.release()

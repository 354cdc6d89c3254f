"""Processes beside the actors that render, tokenise and decode, so that this work grows with the cluster.

They are only ever a help: rows that they cannot take, or lose, the driver builds itself.
"""

import logging
import math
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.cluster.actor import ActorError, answer
from pipeline.cluster.connection import Cluster
from pipeline.errors import first_line
from workers.actor import prompt_worker_class

log = logging.getLogger("shardgen")

ACTORS_PER_WORKER = 2
CALLS_PER_WORKER = 2  # one runs while the next travels
MAX_FAILURES_PER_NODE = 2
POLL_SECONDS = 0.05
START_SECONDS = 60  # that the driver waits for the first worker, before it goes on alone for the time being
REPLY_SECONDS = 30


@dataclass(eq=False)
class _Worker:
    handle: Any
    node_id: str
    loading: Any  # the call, until it has returned
    num_calls: int = 0


@dataclass(frozen=True)
class Call:
    worker: _Worker
    reply: Any


class PromptWorkers:
    """The main thread calls `follow` and `close`; the feed's thread calls the rest."""

    service = "pipeline.run.requests:RequestService"

    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._failures: Counter[str] = Counter()  # by node
        self._arguments: bytes | None = None
        self._hosts: Callable[[], list[str]] = list
        self._first_started_at = math.inf
        self._is_closed = False
        # Held for every use of Ray, and never for long. A use after Ray's shutdown would start a new Ray.
        self._lock = threading.Lock()

    def follow(self, cluster: Cluster, hosts: Callable[[], list[str]], count: int | None) -> None:
        """`hosts` gives the node of each actor. Without a `count`, there are more workers as there are more actors."""
        self._cluster, self._count = cluster, count
        self._hosts = hosts

    def enable(self, *service_arguments: object) -> None:
        try:
            self._arguments = pickle.dumps(service_arguments)
        except Exception as error:  # a tokenizer with parts in Python fails in its own way
            log.warning("the driver builds all prompts, since the tokenizer cannot be sent: %s", first_line(error))

    @property
    def max_calls(self) -> int:
        return CALLS_PER_WORKER * sum(worker.loading is None for worker in self._workers)

    def submit(self, rows: object) -> Call | None:
        """None if no worker can take them. The first workers are waited for: they load while the model does."""
        while self._arguments and not self._is_closed:
            with self._lock:
                if self._is_closed:
                    break
                self._check_loading()
                hosts = Counter(self._hosts())
                self._start_missing(hosts)
                if ready := [worker for worker in self._workers if worker.loading is None]:
                    worker = min(ready, key=lambda worker: worker.num_calls)
                    worker.num_calls += 1
                    return Call(worker, worker.handle.build.remote(pickle.dumps(rows)))
                if (hosts and not self._workers) or time.monotonic() - self._first_started_at > START_SECONDS:
                    break
            time.sleep(POLL_SECONDS)
        return None

    def result(self, call: Call) -> bytes | None:
        """None if the worker is lost."""
        deadline = time.monotonic() + REPLY_SECONDS
        while not self._is_closed:
            with self._lock:
                if self._is_closed or call.worker not in self._workers:
                    break
                try:
                    if ray.wait([call.reply], timeout=POLL_SECONDS)[0]:
                        call.worker.num_calls -= 1
                        return bytes(answer(call.reply))
                    if time.monotonic() > deadline:
                        raise ActorError(f"it gave no reply for {REPLY_SECONDS} s")
                except ActorError as error:
                    self._drop(call.worker, error)
        return None

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            while self._workers:
                ray.kill(self._workers.pop().handle)

    def _check_loading(self) -> None:
        loading = {worker.loading: worker for worker in self._workers if worker.loading is not None}
        for call in ray.wait(list(loading), num_returns=len(loading), timeout=0)[0] if loading else ():
            try:
                answer(call)
                loading[call].loading = None
            except ActorError as error:
                self._drop(loading[call], error)

    def _start_missing(self, hosts: Counter[str]) -> None:
        usable = [node_id for node_id in hosts if self._failures[node_id] < MAX_FAILURES_PER_NODE]
        if not usable:
            return
        wanted = self._count or math.ceil(sum(hosts[node_id] for node_id in usable) / ACTORS_PER_WORKER)
        while len(self._workers) < wanted:
            present = Counter(worker.node_id for worker in self._workers)
            _, node_id = min((present[node_id] / hosts[node_id], node_id) for node_id in usable)
            self._start(node_id)

    def _start(self, node_id: str) -> None:
        # It reserves no CPU: an actor may hold all of its node's, and a worker must never keep an actor out.
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        remote = prompt_worker_class().options(num_cpus=0, scheduling_strategy=there)
        environment = {"RAYON_NUM_THREADS": str(ACTORS_PER_WORKER), **self._cluster.actor_environment}
        handle = remote.remote(environment)
        self._workers.append(_Worker(handle, node_id, handle.load.remote(self.service, self._arguments)))
        self._first_started_at = min(self._first_started_at, time.monotonic())

    def _drop(self, worker: _Worker, error: ActorError) -> None:
        ray.kill(worker.handle)
        self._workers.remove(worker)
        self._failures[worker.node_id] += 1
        log.warning("a prompt worker was lost, which costs no row: %s", error)

"""Joins the user's Ray cluster, or starts a private one that talks to this machine only."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, state, worker
from ray._private.authentication_test_utils import reset_auth_token_state

from pipeline.cluster.head import Head, named_cluster, private_head
from pipeline.cluster.sizing import Node
from pipeline.errors import JobError, RunError, first_line
from pipeline.process import keeping_sigterm_handler

# Ray would otherwise print actors' output to stdout, which is for results.
QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Cluster:
    can_grow: bool
    actor_environment: dict[str, str | None]  # to set (or, for None, unset) in each actor

    def nodes(self) -> list[Node]:
        free = state.available_resources_per_node()
        alive = (node for node in ray.nodes() if node["Alive"])
        return [Node(node["Resources"], free.get(node["NodeID"], {}), node["NodeID"]) for node in alive]


@contextmanager
def connect() -> Iterator[Cluster]:
    if ray.is_initialized():  # the caller's own connection, which stays open
        yield Cluster(can_grow=True, actor_environment={})
        return
    with ExitStack() as stack:
        # Even when quiet, Ray prints every death of an actor or a node to stdout. The pool reports those.
        stack.enter_context(mock.patch.object(worker, "print_to_stdstream", return_value=None))
        if address := named_cluster():
            stack.callback(ray.shutdown)
            yield _join(address)
        else:
            head = stack.enter_context(private_head())
            stack.callback(reset_auth_token_state)
            stack.callback(ray.shutdown)
            yield _join_private(head)


def _init(address: str) -> None:
    with keeping_sigterm_handler():
        ray.init(address, **QUIET)


def _join(address: str) -> Cluster:
    advice = "Unset RAY_ADDRESS to run on this machine alone."
    if address.startswith(("http://", "https://")):
        raise JobError(
            f"RAY_ADDRESS is a dashboard ({address}). Send the job with `ray job submit`, or set it to "
            f"the head's HOST:6379. {advice}"
        )
    try:
        if address != "auto":  # Ray itself retries for many minutes
            parts = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 6379), CONNECT_SECONDS).close()
        _init(address)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise RunError(f"cannot join the Ray cluster at {address}: {first_line(error)}. {advice}") from None
    return Cluster(can_grow=True, actor_environment={})


def _join_private(head: Head) -> Cluster:
    address, overrides = head.wait_for_address(), head.environment
    real: dict[str, str | None] = {name: os.environ.get(name) for name in overrides}
    # Ray read its loopback switch when it was imported, so this process is told directly.
    with mock.patch.dict(os.environ, overrides), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        reset_auth_token_state()  # Ray keeps the first token that a process sees
        try:
            _init(address)
        except (OSError, ValueError, RuntimeError) as error:
            raise RunError(f"cannot start Ray on this machine: {first_line(error)}") from None
    return Cluster(can_grow=False, actor_environment=real)

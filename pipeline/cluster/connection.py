"""Joins the user's Ray cluster, or starts a private one that talks to this machine only."""

import logging
import os
import socket
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, state, worker
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.util import client

from pipeline.cluster.head import TOKEN_VARIABLE, Head, named_cluster, private_head
from pipeline.cluster.sizing import Node, ReleasedRoom
from pipeline.errors import JobError, RunError
from pipeline.process import keeping_sigterm_handler, overriding
from workers.cores import sockets

# Ray would otherwise print actors' output to stdout, which is for results.
QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
CONNECT_SECONDS = 10
NO_CLIENT = (
    "shardgen's driver must run on a node of the cluster, so it cannot use Ray Client (ray://). "
    "Send the job with `ray job submit`, or run it on the head"
)
SAME_VERSIONS = (
    f"The driver needs the same Python and Ray as the cluster, and has Ray {ray.__version__}. "
    "If `ray --version` on the head shows another, install that here: pip install 'ray[default]==VERSION'"
)


class Cluster:
    def __init__(self, *, can_grow: bool, actor_environment: dict[str, str | None], num_sockets: int = 1) -> None:
        self.can_grow, self._num_sockets = can_grow, num_sockets
        self.actor_environment = actor_environment  # to set (or, for None, unset) in each actor
        self.released_room = ReleasedRoom()
        self._connection_id = _connection_id()

    @property
    def is_connected(self) -> bool:
        """The caller's program may have shut Ray down, and even joined it again."""
        return _connection_id() == self._connection_id

    def nodes(self) -> list[Node]:
        free = state.available_resources_per_node()
        alive = (node for node in ray.nodes() if node["Alive"])
        nodes = [
            Node(node["Resources"], free.get(node["NodeID"], {}), node["NodeID"], self._num_sockets) for node in alive
        ]
        return self.released_room.added_to(nodes)

    def draining_nodes(self) -> set[str]:
        """The ids of those that are about to be taken away. Ray places no new actor there."""
        return set(state.state.get_draining_nodes())


def _connection_id() -> Hashable:
    return worker.global_worker.current_cluster_and_job if ray.is_initialized() else None


class _SharedConnection:
    """A process has one connection to Ray, which lasts as long as any session uses it."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._cluster: Cluster | None = None
        self._ref_count = 0
        self._lock = threading.RLock()  # the garbage collector may close a session at any point

    @contextmanager
    def use(self) -> Iterator[Cluster]:
        with self._lock:
            self._ref_count += 1
        try:
            yield self._connected()
        finally:
            with self._lock:
                self._ref_count -= 1
                if not self._ref_count:
                    self._close()

    def _connected(self) -> Cluster:
        with self._lock:
            if self._cluster is None or not self._cluster.is_connected:
                self._close()
                self._cluster = self._resources.enter_context(_open())
            return self._cluster

    def _close(self) -> None:
        self._cluster = None
        self._resources.close()


connect = _SharedConnection().use


@contextmanager
def _open() -> Iterator[Cluster]:
    if client.ray.is_connected():
        raise JobError(NO_CLIENT)
    if ray.is_initialized():  # the caller's own connection, which stays open
        yield Cluster(can_grow=True, actor_environment={})
        return
    with ExitStack() as stack:
        # Even when quiet, Ray prints every death of an actor or a node to stdout. The pool reports those.
        stack.enter_context(overriding(worker, "print_to_stdstream", lambda *_, **__: None))
        if address := named_cluster():
            yield stack.enter_context(_joined(lambda: _join(address)))
        else:
            head = stack.enter_context(private_head())
            stack.enter_context(_as_private_driver(head.token))
            yield stack.enter_context(_joined(lambda: _join_private(head)))


@contextmanager
def _joined(join: Callable[[], Cluster]) -> Iterator[Cluster]:
    cluster = None
    try:
        yield (cluster := join())
    finally:
        if cluster is None or cluster.is_connected:  # a join that fails may leave half a connection
            ray.shutdown()


def _init(address: str) -> None:
    # Before 2.56, Ray warns every driver of a coming change that does not affect our actors.
    with keeping_sigterm_handler(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        ray.init(address, **QUIET)


def _join(address: str) -> Cluster:
    advice = "Unset RAY_ADDRESS to run on this machine alone."
    if address.startswith(("http://", "https://")):
        raise JobError(
            f"RAY_ADDRESS is a dashboard ({address}). Send the job with `ray job submit`, or set it to "
            f"the head's HOST:6379. {advice}"
        )
    if "://" in address:
        raise JobError(f"RAY_ADDRESS is {address}: {NO_CLIENT} with RAY_ADDRESS=auto. {advice}")
    try:
        if address != "auto":  # Ray itself retries for many minutes
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 6379), CONNECT_SECONDS).close()
        _init(address)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        # Releases differ in whether they want a token, and Ray checks the token before it compares versions.
        if isinstance(error, ray.exceptions.AuthenticationError) or "Version mismatch" in str(error):
            advice = SAME_VERSIONS
        raise RunError(f"cannot join the Ray cluster at {address}: {_on_one_line(error)}. {advice}") from None
    return Cluster(can_grow=True, actor_environment={})


def _join_private(head: Head) -> Cluster:
    address = head.wait_for_address()
    try:
        _init(address)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise head.failure(_on_one_line(error)) from None
    environment = {name: os.environ.get(name) for name in head.environment}
    return Cluster(can_grow=False, actor_environment=environment, num_sockets=len(sockets()))


@contextmanager
def _as_private_driver(token: str) -> Iterator[None]:
    """Ray read these settings from the environment when it was imported, so it is told directly."""
    loader = AuthenticationTokenLoader.instance()
    with (
        overriding(ray_constants, "ENABLE_RAY_CLUSTER", False),  # stay on loopback
        overriding(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # `uv run` would upload the folder
    ):
        Config.initialize('{"AUTH_MODE": "token"}')
        _load_token(loader, token)
        try:
            yield
        finally:
            Config.initialize("")  # first: a thread of Ray's that finds token mode and no token aborts
            loader.reset_cache()


def _load_token(loader: Any, token: str) -> None:
    """Ray's C++ side takes a token only from ~/.ray or from `getenv`, and then keeps it.

    So libc holds the variable for this one call. `os.environ` never does.
    """
    os.putenv(TOKEN_VARIABLE, token)
    try:
        loader.reset_cache()
        loader.has_token()
    finally:
        if TOKEN_VARIABLE in os.environ:
            os.putenv(TOKEN_VARIABLE, os.environ[TOKEN_VARIABLE])
        else:
            os.unsetenv(TOKEN_VARIABLE)


def _on_one_line(error: Exception) -> str:
    """A mismatch of versions is told over several lines."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__

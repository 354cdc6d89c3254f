"""The private Ray's head, in a process of its own: it can start while the driver imports and reads."""

import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from pipeline.errors import RunError

# Only requests and results pass through the object store. Its input closes when the driver ends, however it does.
PROGRAM = """
import gc, os, sys
gc.disable()
answer = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
import ray
from ray._private.node import Node
# Nothing here needs the dashboard, the autoscaler or streamed logs, and they are half of Ray's start.
Node.start_api_server = Node.start_monitor = Node.start_log_monitor = lambda *arguments, **options: None
head = ray.init("local", include_dashboard=False, object_store_memory=512 << 20, log_to_driver=False)
print(head.address_info["gcs_address"], file=answer, flush=True)
sys.stdin.read()
"""
_started_early: ContextVar["Head | None"] = ContextVar("started_early", default=None)


def offline_head_environment(home: Path) -> dict[str, str]:
    """Variables under which a Ray head listens on loopback and contacts nothing.

    Even with usage statistics off, a head asks three cloud metadata addresses which cloud it is
    on, unless its home folder holds a cluster config. So it gets a home folder that does.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # packages from `pip install --user` stay importable
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for a loopback node, on Linux too
    }


def named_cluster() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


class Head:
    def __init__(self) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="shardgen-ray-")
        home = Path(self._home.name)
        # A token of its own keeps other users of this machine out, and writes nothing to ~/.ray.
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment, self._log = offline_head_environment(home) | token, home / "head.log"
        # Ray would run actors at nice 15, where any busy program takes almost all of a core from them.
        defaults = {"RAY_worker_niceness": "0"}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM],
                env=defaults | os.environ | self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the driver, which still has answers to collect
            )

    def wait_for_address(self) -> str:
        assert self._process.stdout
        if address := self._process.stdout.readline().decode().strip():
            return address
        reason = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"cannot start Ray on this machine: {reason or 'its head was killed'}")

    def close(self) -> None:
        """Ray's processes go before their home folder does."""
        if self._process.returncode is None:
            with self._process, suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._home.cleanup()


@contextmanager
def private_head() -> Iterator[Head]:
    head = _started_early.get() or Head()
    _started_early.set(None)
    with closing(head):
        yield head


@contextmanager
def starting_head_early() -> Iterator[None]:
    """If the job would use a private Ray, and slow imports are still to come. It may never be used."""
    ray = sys.modules.get("ray")
    if named_cluster() or (ray and ray.is_initialized()) or "pipeline.run.driver" in sys.modules:
        yield
        return
    with closing(Head()) as head:
        _started_early.set(head)
        try:
            yield
        finally:
            _started_early.set(None)

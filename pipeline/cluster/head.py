"""The private Ray's head, in a process of its own: it can start while the driver imports and reads."""

import os
import secrets
import selectors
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

START_SECONDS = 300
TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
PROGRAM = Path(__file__).with_name("head_program.py")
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
        "RAY_USAGE_STATS_REPORT_URL": "",  # or a head from `ray start` reports that its statistics are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for a loopback node, on Linux too
    }


def named_cluster() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


class Head:
    def __init__(self) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="shardgen-ray-")
        # A token of its own keeps other users of this machine out, and writes nothing to ~/.ray.
        self.token = secrets.token_hex(32)
        self.environment = offline_head_environment(Path(self._home.name)) | {
            "RAY_AUTH_MODE": "token",
            TOKEN_VARIABLE: self.token,
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        defaults = {
            "RAY_worker_niceness": "0",  # at Ray's 15, any busy program takes almost all of a core from an actor
            # On a busy machine without a bytecode cache, each of Ray's processes may take minutes to start.
            "RAY_gcs_server_port_wait_time_s": str(START_SECONDS),
            "RAY_worker_register_timeout_seconds": str(START_SECONDS),
            "RAY_agent_register_timeout_ms": str(START_SECONDS * 1000),
        }
        self._has_failed = False
        with tempfile.NamedTemporaryFile(prefix="shardgen-ray-", suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                [sys.executable, "-P", PROGRAM],
                env=defaults | os.environ | self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the driver, which still has answers to collect
            )

    def wait_for_address(self) -> str:
        assert self._process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if not selector.select(START_SECONDS):
                raise self.failure(f"it did not start within {START_SECONDS} s")
        if address := self._process.stdout.readline().decode().strip():
            return address
        raise self.failure(self._log.read_text(errors="replace").strip().rpartition("\n")[2] or "its head was killed")

    def failure(self, reason: str) -> RunError:
        """Keeps the log that it names."""
        self._has_failed = True
        return RunError(f"cannot start Ray on this machine: {reason.rstrip('.')}. Its log is {self._log}")

    def close(self) -> None:
        """Ray's processes go before their home folder does."""
        if self._process.returncode is None:
            with self._process, suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._home.cleanup()
        if not self._has_failed:
            self._log.unlink(missing_ok=True)


@contextmanager
def private_head() -> Iterator[Head]:
    head = _started_early.get() or Head()
    _started_early.set(None)
    with closing(head):
        yield head


@contextmanager
def starting_head_early(may_need_ray: bool = True) -> Iterator[None]:
    """If the job would use a private Ray, and slow imports are still to come. It may never be used."""
    ray = sys.modules.get("ray")
    has_ray = named_cluster() or _started_early.get() or (ray and ray.is_initialized())
    if has_ray or not may_need_ray or "pipeline.run.driver" in sys.modules:
        yield
        return
    _started_early.set(Head())
    try:
        yield
    finally:
        if unused := _started_early.get():  # or else it is the connection's to close
            _started_early.set(None)
            unused.close()

"""A real Ray cluster on loopback, in processes of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub import constants

from pipeline.cluster.connection import offline_head_environment

RAY = str(Path(sys.executable).with_name("ray"))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


class RayCluster:
    def __init__(self, home, *head_options):
        self._home, self._nodes = home, []
        self.environment = os.environ | offline_head_environment(home) | {"HF_HOME": constants.HF_HOME}
        self.environment["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        self.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        port, dashboard_port = free_port(), free_port()
        self.address, self.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}"
        self._start("--head", f"--port={port}", f"--dashboard-port={dashboard_port}", *head_options)

    def close(self):
        for node in reversed(self._nodes):
            self.kill(node)

    @staticmethod
    def kill(node):
        with suppress(psutil.NoSuchProcess):
            for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        node.wait()

    def _start(self, *options):
        log = self._home / f"node-{len(self._nodes)}.log"
        common = ["--block", "--object-store-memory=200000000", f"--dashboard-agent-listen-port={free_port()}"]
        with log.open("w") as file:
            node = subprocess.Popen([RAY, "start", *options, *common], env=self.environment, stdout=file, stderr=file)
        self._nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

"""A real Ray cluster on loopback, in processes of its own."""

import json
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
from ray._raylet import GcsClient

from pipeline.cluster.head import offline_head_environment
from pipeline.cluster.head_program import NO_TPU

RAY = str(Path(sys.executable).with_name("ray"))
QUICK_TO_MISS_A_NODE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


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
        self.environment["RAY_OVERRIDE_RESOURCES"] = json.dumps(NO_TPU)
        self.environment["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        self.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        port, dashboard_port = free_port(), free_port()
        self.address, self.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}"
        ports = (f"--port={port}", f"--dashboard-port={dashboard_port}", f"--dashboard-agent-listen-port={free_port()}")
        any_port = ("--min-worker-port=0", "--max-worker-port=0")
        self._start(
            RAY, "start", "--head", "--block", "--object-store-memory=200000000", *ports, *any_port, *head_options
        )

    def add(self, cpus=1, **environment):
        port = free_port()
        command = [sys.executable, "-m", "tests.support.worker_node", self.address, str(cpus), str(port)]
        node = self._start(*command, **environment)
        node.metrics_url = f"http://127.0.0.1:{port}/metrics"
        return node

    def actors(self, name="Shardgen"):
        found = []
        for node in self._nodes:
            with suppress(psutil.Error):
                processes = psutil.Process(node.pid).children(recursive=True) if node.poll() is None else []
                found += [process for process in processes if f"ray::{name}" in "".join(process.cmdline())]
        return found

    def remove_workers(self):
        for node in self._nodes[1:]:
            self.kill(node)
        gcs = GcsClient(address=self.address)
        wait_until(lambda: sum(node.state == node.ALIVE for node in gcs.get_all_node_info().values()) == 1)

    def wait_for_driver(self):
        """Call before adding a node that will die. Before Ray 2.54, a driver joins any node with its address."""
        gcs = GcsClient(address=self.address)
        wait_until(lambda: any(not job.is_dead for job in gcs.get_all_job_info().values()))

    def close(self):
        for node in reversed(self._nodes):
            self.kill(node)

    @staticmethod
    def kill(node):
        if node.poll() is not None:
            return
        with suppress(psutil.NoSuchProcess):
            for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        node.wait()

    def _start(self, *command, **environment):
        log = self._home / f"node-{len(self._nodes)}.log"
        with log.open("w") as file:
            node = subprocess.Popen(command, env=self.environment | environment, stdout=file, stderr=file)
        self._nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

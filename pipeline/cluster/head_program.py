"""The private Ray's head. `head.py` runs this file, in an environment that keeps Ray on loopback.

It prints its address, and lives until its input closes, which happens however the driver ends.
"""

import gc
import os
import random
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

OBJECT_STORE_BYTES = 512 << 20  # only requests and results pass through it
AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
# Above Ray's own range, and below the one that the system deals from, so a port that is free stays free.
QUIET_PORTS = range(20_000, 32_768)
# Ray asks Google's metadata address about a TPU, and may take a laptop's NPU or any VFIO device for one.
NO_TPU: dict[str, float] = {"TPU": 0}


def free_ports() -> Iterator[int]:
    for port in random.sample(QUIET_PORTS, 1000):
        with suppress(OSError):
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            yield port


def main() -> None:
    gc.disable()
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    import ray
    from ray._private import node

    ray_node: Any = node.Node
    raylet: Any = ray._raylet

    class LeanNode(ray_node):  # type: ignore[misc]
        def __init__(self, ray_params: Any, **options: Any) -> None:
            # A raylet dies if its agents take over 15 s to report their ports, but does not wait for ports it is told.
            ray_params.update(**dict(zip(AGENT_PORTS, free_ports(), strict=False)))
            super().__init__(ray_params, **options)

        def start_head_processes(self) -> None:
            print(f"Ray's own logs are in {self.get_logs_dir_path()}", file=sys.stderr, flush=True)
            # This one port it can be told only through the file that the agent would write.
            if hasattr(raylet, "persist_port"):  # before Ray 2.54, agents report no ports
                name, port = raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME, self.dashboard_agent_listen_port
                raylet.persist_port(self.get_session_dir_path(), self.node_id, name, port)
            super().start_head_processes()

        # Nothing here needs these, and they are half of Ray's start. The first is what asks which cloud it is on.
        def start_api_server(self, **options: Any) -> None:
            pass

        def start_monitor(self) -> None:
            pass

        def start_log_monitor(self) -> None:
            pass

    node.Node = LeanNode  # type: ignore[misc,assignment]
    head: Any = ray.init(
        "local",
        include_dashboard=False,
        resources=NO_TPU,
        object_store_memory=OBJECT_STORE_BYTES,
        log_to_driver=False,
        _system_config={"AUTH_MODE": "token"},  # which a driver takes over, whatever its environment says
    )
    print(head.address_info["gcs_address"], file=answer, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()

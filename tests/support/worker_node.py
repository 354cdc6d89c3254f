"""Joins a cluster as one more node. `ray start` refuses to while Ray is kept on loopback."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, cpus, metrics_port = sys.argv[1:]
    parameters = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        num_cpus=int(cpus),
        object_store_memory=100_000_000,
        metrics_export_port=int(metrics_port),
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        include_log_monitor=False,
    )
    node = Node(parameters, head=False)
    print("Ray runtime started", flush=True)
    signal.pause()

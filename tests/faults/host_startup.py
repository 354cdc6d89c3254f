"""Runs in every Python process of a host, as its `sitecustomize`, and changes two things in how Ray starts.

To find a host's own address, Ray asks the kernel for a route to a public DNS server, even when it was told the address.
Here it asks for a route to the head. And a raylet waits only 15 s for its agent to name a port that it was given,
which a busy machine may not meet. Here the port is named beforehand.
"""

import os
import sys
from importlib.machinery import PathFinder


def adapt(services):
    find_address, start_raylet = services.node_ip_address_from_perspective, services.start_raylet

    def name_port_and_start(*arguments, **keys):
        from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port

        session, node_id = arguments[11], arguments[2]
        persist_port(session, node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, keys["dashboard_agent_listen_port"])
        return start_raylet(*arguments, **keys)

    services.node_ip_address_from_perspective = lambda address=None: find_address(address or os.environ["HEAD_ADDRESS"])
    services.start_raylet = name_port_and_start


class AdaptOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "ray._private.services":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: execute(module) or adapt(module)
        return spec


sys.meta_path.insert(0, AdaptOnImport)

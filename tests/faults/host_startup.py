"""Runs in every Python process of a host, as its `sitecustomize`.

To find a host's own address, Ray asks the kernel for a route to a public DNS server, even when it was told the address.
This has it ask for a route to the head.
"""

import os
import sys
from importlib.machinery import PathFinder


class AskForTheHead:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "ray._private.services":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_redirect(module):
            execute(module)
            real, head = module.node_ip_address_from_perspective, f"{os.environ['HEAD_ADDRESS']}:6379"
            module.node_ip_address_from_perspective = lambda address=None: real(address or head)

        spec.loader.exec_module = execute_and_redirect
        return spec


sys.meta_path.insert(0, AskForTheHead)

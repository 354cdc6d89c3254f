"""The Ray actor: a thin shell around an `EngineService`."""

import importlib
import os
import pickle
from typing import Any

import ray


def actor_class() -> Any:
    """The class is local and names none of our modules, so Ray sends it by value.

    Ray puts the user's working folder first on a worker's import path, where a `workers.py` of
    theirs would hide ours. Nothing of ours may be imported before `shardgen` has claimed its names.
    """

    class ShardgenActor:
        def __init__(self, environment: dict[str, str | None]) -> None:
            for name, value in environment.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

        def locate(self) -> dict[str, Any]:
            return {
                "node": ray.util.get_node_ip_address(),
                "node_id": ray.get_runtime_context().get_node_id(),
                "pid": os.getpid(),
                "gpu_ids": [str(gpu) for gpu in ray.get_gpu_ids()],
                "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            }

        def load(self, pickled_arguments: bytes) -> Any:
            importlib.import_module("shardgen._layers").claim_layers()
            from workers.service import EngineService

            self._service = EngineService(*pickle.loads(pickled_arguments))
            return self._service.ready()

        def verify(self, pickled_arguments: bytes, pickled_requests: bytes) -> Any:
            importlib.import_module("shardgen._layers").claim_layers()
            from workers.service import run_verification

            settings, placement = pickle.loads(pickled_arguments)
            return run_verification(settings, placement, pickle.loads(pickled_requests))

        def exchange(self, requests: list[Any]) -> Any:
            return self._service.exchange(requests)

    return ray.remote(ShardgenActor)

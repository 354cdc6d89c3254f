"""The Ray actors: thin shells around an `EngineService`, and around a service that builds prompts.

Their classes are local and name none of our modules, so Ray sends them by value. Ray puts the user's
working folder first on a worker's import path, where a `workers.py` of theirs would hide ours.
Nothing of ours may be imported before `claim_layers` has run.
"""

import gc
import os
import pickle
import pkgutil
from typing import Any

import ray
from ray.util import metrics

ENGINE_SERVICE = "workers.service:EngineService"


def _process_class() -> Any:
    class Process:
        def __init__(self, environment: dict[str, str | None]) -> None:
            for name, value in environment.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

        def _claim_layers(self) -> None:
            from shardgen_layers import claim_layers  # in a call, so that a node without shardgen can be named

            claim_layers()

        def _start_service(self, name: str, pickled_arguments: bytes) -> Any:
            self._claim_layers()
            # Read when torch is imported. Its idle threads would spin for milliseconds, against the kernels' own.
            os.environ.setdefault("GOMP_SPINCOUNT", "1000")
            gc.disable()  # collecting takes a third of the time of importing torch and transformers
            try:
                make_service = pkgutil.resolve_name(name)
            finally:
                gc.freeze()
                gc.enable()
            return make_service(*pickle.loads(pickled_arguments))

    return Process


def prompt_worker_class() -> Any:
    class PromptWorker(_process_class()):  # type: ignore[misc]
        def load(self, service: str, pickled_arguments: bytes) -> None:
            self._service = self._start_service(service, pickled_arguments)

        def build(self, pickled_rows: bytes) -> Any:
            return self._service.serve(pickle.loads(pickled_rows))

    return ray.remote(PromptWorker)


def actor_class() -> Any:
    class Meters:
        def __init__(self) -> None:
            self._counters: dict[str, metrics.Counter] = {}
            self._totals: dict[str, int] = {}
            self._held = metrics.Gauge("shardgen_rows_held", "Rows that the actor runs or has waiting")
            self._num_held = 0

        def begin_job(self) -> None:
            self._totals, self._num_held = {}, 0
            self._held.set(0)

        def record(self, num_received: int, report: Any) -> None:
            self._num_held += num_received - len(report.results)
            self._held.set(self._num_held)
            rows = self._totals.get("rows", 0) + len(report.results)
            for name, total in {**vars(report.counters), "steps": report.steps, "rows": rows}.items():
                if name not in self._counters:
                    self._counters[name] = metrics.Counter(f"shardgen_{name}", name.replace("_", " "))
                if rise := total - self._totals.get(name, 0):
                    self._counters[name].inc(rise)
                self._totals[name] = total

    class ShardgenActor(_process_class()):  # type: ignore[misc]
        def __init__(self, environment: dict[str, str | None], service: str) -> None:
            super().__init__(environment)
            self._service_name = service
            self._meters = Meters()

        def locate(self) -> dict[str, Any]:
            return {
                "node": ray.util.get_node_ip_address(),
                "node_id": ray.get_runtime_context().get_node_id(),
                "pid": os.getpid(),
                "gpu_ids": [str(gpu) for gpu in ray.get_gpu_ids()],
                "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            }

        def load(self, pickled_arguments: bytes) -> Any:
            self._service = self._start_service(self._service_name, pickled_arguments)
            from workers.protocol.requests import Result
            from workers.protocol.wire import results_batch

            results_batch([Result(0, [])])  # Arrow's first use imports much, which would look like a hang later
            return self._service.ready()

        def ready(self) -> Any:
            return self._service.ready()

        def reset(self) -> None:
            self._service.reset()
            self._meters.begin_job()

        def verify(self, pickled_arguments: bytes, pickled_requests: bytes) -> Any:
            self._claim_layers()
            from workers.service import run_verification

            settings, placement = pickle.loads(pickled_arguments)
            return run_verification(settings, placement, pickle.loads(pickled_requests))

        def exchange(self, shard: bytes) -> bytes:
            from workers.protocol.wire import deserialize_shard, serialize_report

            requests = deserialize_shard(shard)
            report = self._service.exchange(requests)
            self._meters.record(len(requests), report)
            return serialize_report(report)

    return ray.remote(ShardgenActor)

"""Keeps an engine stepping on its own thread, so that it never waits for the driver."""

import gc
import math
import queue
import resource
import sys
import threading
from concurrent.futures import Future, wait
from dataclasses import replace

import torch
import transformers

from workers.cores import stay_on_one_socket, usable_threads
from workers.device import cuda_problem, is_gpu_build, is_out_of_memory
from workers.engine.build import build_any_engine
from workers.engine.encoding import EncoderEngine, Ready
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.engine.results import Finished
from workers.models.weights.load import with_fastest_matmul
from workers.protocol.engine import (
    Counters,
    EngineInfo,
    EngineSettings,
    Placement,
    Report,
    UnavailableError,
    Verification,
)
from workers.protocol.requests import Request
from workers.verification import verify

REPORT_SECONDS = 0.5
READY_SECONDS = 2
NO_CUDA = "Ray gave an actor a GPU that its torch cannot use, so it runs on the CPU; install torch for CUDA"


class EngineService:
    """Only the engine's thread touches torch, so there is one pool of compute threads. The caller's detokenises."""

    def __init__(self, settings: EngineSettings, placement: Placement) -> None:
        self._inbox: queue.SimpleQueue[list[Request] | None] = queue.SimpleQueue()  # None asks for a reset
        self._outbox: queue.SimpleQueue[Finished | Ready] = queue.SimpleQueue()
        self._wants_work = threading.Event()
        self._is_idle = threading.Event()  # after a reset, or for good after a failure
        self._loaded: Future[EngineInfo] = Future()
        self._counters = Counters()
        self._steps = self._chunk_tokens = 0
        self._warnings: list[str] = []
        self._failure: BaseException | None = None
        threading.Thread(target=self._serve, args=(settings, placement), name="engine", daemon=True).start()

    def ready(self) -> EngineInfo | None:
        """None if it is still loading after a moment."""
        if self._failure:
            raise self._failure
        return self._loaded.result() if wait([self._loaded], READY_SECONDS).done else None

    def reset(self) -> None:
        """Drops all that is left of a job. A failure is for `ready` to report, since nobody waits for this."""
        self._is_idle.clear()
        self._inbox.put(None)
        if not self._failure:
            self._is_idle.wait()
        for _ in range(self._outbox.qsize()):
            self._outbox.get()
        self._steps = self._chunk_tokens = 0

    def exchange(self, requests: list[Request]) -> Report:
        """Queues requests, and answers once the engine runs short of work or a report is due."""
        if requests:
            self._inbox.put(requests)
        self._wants_work.wait(REPORT_SECONDS)
        self._wants_work.clear()
        results = [self._outbox.get().result() for _ in range(self._outbox.qsize())]
        if self._failure and not results:
            raise self._failure
        counters, warnings = replace(self._counters), tuple(self._warnings)
        return Report(results, counters, _peak_memory_bytes(), self._steps, self._chunk_tokens, warnings)

    def _serve(self, settings: EngineSettings, placement: Placement) -> None:
        try:
            hardware = _claim(placement)
            engine, info = build_any_engine(settings, hardware, self._warnings)
            auto_weights = with_fastest_matmul(settings.model, hardware.weight_config("auto"))
            info = replace(info, auto_dtype=info.dtype if settings.dtype == "auto" else auto_weights.name)
            if placement.gpus and hardware.device.type == "cpu":
                info = replace(info, warnings=(*info.warnings, NO_CUDA))
            self._counters = engine.counters
            # The collector would otherwise walk the libraries' million objects, in the middle of steps.
            gc.collect()
            gc.freeze()
            self._loaded.set_result(info)
            while True:
                self._step(engine)
        except BaseException as error:
            self._failure = _explained(error)
            if not self._loaded.done():
                self._loaded.set_exception(self._failure)
            self._wants_work.set()
            self._is_idle.set()

    def _step(self, engine: Engine | EncoderEngine) -> None:
        while not engine.has_work or not self._inbox.empty():
            if (requests := self._inbox.get()) is None:
                engine.reset()
                self._is_idle.set()
            for request in requests or ():
                engine.add(request)
        finished, limits = engine.advance(), engine.limits
        self._steps, self._chunk_tokens = self._steps + 1, limits.chunk_tokens
        for answered in finished:
            self._outbox.put(answered)
        if finished and engine.num_waiting <= limits.max_sequences // 2:
            self._wants_work.set()


def run_verification(settings: EngineSettings, placement: Placement, requests: list[Request]) -> Verification:
    return verify(settings, _claim(placement), requests)


def _claim(placement: Placement) -> Hardware:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads := usable_threads(placement.threads))
    if not (placement.gpus and is_gpu_build()):
        stay_on_one_socket(threads)
        return Hardware(torch.device("cpu"), placement.node_share)
    if problem := cuda_problem():
        raise UnavailableError(
            f"Ray gave an actor a GPU that torch cannot use: {problem}. `shardgen doctor` on that node says more; "
            "cluster.gpus_per_actor=0 runs on CPUs"
        )
    # Ray shows an actor only the GPUs it was given, numbered from 0.
    return Hardware(torch.device("cuda", 0), min(placement.gpus, 1), math.ceil(placement.gpus))


def _explained(error: BaseException) -> BaseException:
    if is_out_of_memory(error):
        return MemoryError(
            "out of memory; lower engine.cache_memory, engine.chunk_tokens or engine.max_sequences, "
            f"or use a smaller model.dtype ({error})"
        )
    return error


def _peak_memory_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024

"""Records a function's launches as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

Action = Callable[[], None]


class Recorder(Protocol):
    def record(self, action: Action) -> Action:
        """What repeats the action's work on the same memory. It may run the action."""


class CudaRecorder:
    """For the device that is current when it is made and used."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # graphs run in turn, so they share their scratch memory
        self._stream = torch.cuda.Stream()  # torch's own is on whichever device recorded first

    def record(self, action: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()  # steps in flight use the same buffers, on another stream
        with torch.cuda.stream(self._stream):  # this also restores the stream after a capture that failed
            try:
                action()  # compiles kernels, and fills caches
                _run_without_waiting(action)
            finally:
                self._stream.synchronize()
            with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                action()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might destroy an old graph, and that would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _run_without_waiting(action: Action) -> None:
    """Code that waits for the device cannot be recorded. Here it fails cleanly, and not in mid-capture."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        action()
    finally:
        torch.cuda.set_sync_debug_mode(mode)

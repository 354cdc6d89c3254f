"""Replays small steps as CUDA graphs. Launching a pass's hundreds of kernels takes longer than running them."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch

from cachelib.arrays import Ints
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.device import is_fatal
from workers.kernels.gpu.graph_inputs import ArraySpec, PaddedArrays
from workers.kernels.interface import StepAttention
from workers.kernels.plan import AttentionPlan, Tiling

Action = Callable[[], None]

SIZES = (16, 32, *range(64, 1024, 64), *range(1024, 2048 + 1, 128))  # in tokens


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


class GraphInputs(NamedTuple):
    """On the device, and padded to the graph's size. A spare token is stored nowhere, and its attention is zero."""

    steps: Mapping[int, StepAttention]  # by group of layers
    arrays: Mapping[str, torch.Tensor]  # int32
    hidden: tuple[torch.Tensor, ...]  # [size, ...], zero for spare tokens; they may be changed in place


# Returns tensors of [size, ...]. It may not wait for the device, nor read anything else that steps change.
Forward = Callable[[PagedStorage, GraphInputs], Sequence[torch.Tensor]]


@dataclass
class _Recordings:
    recorder: Recorder
    replays: dict[int, Action] = field(default_factory=dict)  # by size


class StepGraphs:
    """The graphs of one device. One is recorded when first needed, and lives as long as the storage it points into.

    Recording runs a blank step, in which every array is all `fill`: that must leave the storage as it is.
    If recording fails, `warn` is told and no later step gets a graph.
    """

    def __init__(
        self,
        forward: Forward,
        device: torch.device,
        tiling: Tiling,
        specs: Mapping[str, ArraySpec],
        warn: Callable[[str], None],
        make_recorder: Callable[[], Recorder] = CudaRecorder,
    ) -> None:
        self._forward, self._device, self._tiling, self._specs = forward, device, tiling, specs
        self._warn, self._make_recorder = warn, make_recorder
        self.has_failed = False
        self._recordings: WeakKeyDictionary[PagedStorage, _Recordings] = WeakKeyDictionary()
        self._layouts: dict[int, PaddedArrays] = {}  # by size
        # Graphs of all sizes share these. Steps in flight do too, because one stream runs them in turn.
        self._buffer = torch.empty(0, dtype=torch.int32, device=device)
        self._hidden: list[torch.Tensor] = []
        self._outputs: list[torch.Tensor] = []

    @torch.inference_mode()
    def run(
        self,
        storage: PagedStorage,
        num_tokens: int,
        plans: Mapping[int, AttentionPlan],
        arrays: Mapping[str, Ints],
        hidden: Sequence[torch.Tensor] = (),
    ) -> list[torch.Tensor] | None:
        """The outputs' first `num_tokens` rows, which the next run overwrites; or None if no graph holds the step.

        Every run has `plans` for the same groups, and `hidden` tensors of the same widths, from any device.
        """
        if self.has_failed or num_tokens > SIZES[-1]:
            return None
        if not self._layouts:
            self._allocate(list(plans), hidden)
        size = SIZES[bisect_left(SIZES, num_tokens)]
        staged = self._layouts[size].stage(plans, arrays)
        if staged is None:
            return None
        with torch.cuda.device_of(self._buffer):
            replay = self._replay_for(storage, size)
            if replay is None:
                return None
            self._load(staged, size, hidden)
            replay()
        return [output[:num_tokens] for output in self._outputs]

    def _allocate(self, groups: list[int], hidden: Sequence[torch.Tensor]) -> None:
        self._layouts = {size: PaddedArrays(size, self._specs, groups, self._tiling) for size in SIZES}
        self._buffer = self._buffer.new_zeros(max(layout.max_length for layout in self._layouts.values()))
        self._hidden = [self._with_max_rows(tensor) for tensor in hidden]

    def _with_max_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_zeros((SIZES[-1], *tensor.shape[1:]), device=self._device)

    def _load(self, staged: Ints, size: int, hidden: Sequence[torch.Tensor]) -> None:
        # `upload` takes new pinned memory each time, which torch does not hand out again until the copy is done.
        self._buffer[: len(staged)] = upload(staged, self._device)
        for static, tensor in zip(self._hidden, hidden, strict=True):
            static[: len(tensor)].copy_(tensor, non_blocking=True)
            static[len(tensor) : size].zero_()

    def _replay_for(self, storage: PagedStorage, size: int) -> Action | None:
        try:
            if storage not in self._recordings:
                self._recordings[storage] = _Recordings(self._make_recorder())
            recordings = self._recordings[storage]
            # The largest comes first, so that the others fit into its scratch memory.
            for needed in (SIZES[-1], size):
                if needed not in recordings.replays:
                    recordings.replays[needed] = self._record(recordings.recorder, storage, needed)
        except Exception as error:  # running out of memory too: the step itself may still fit
            if is_fatal(error):
                raise
            self.has_failed = True
            self._warn(f"{self._device} runs without CUDA graphs, because recording one failed: {error}")
            return None
        return recordings.replays[size]

    def _record(self, recorder: Recorder, storage: PagedStorage, size: int) -> Action:
        layout = self._layouts[size]
        self._load(layout.stage_blank(), size, [static[:0] for static in self._hidden])
        hidden = tuple(static[:size] for static in self._hidden)
        inputs = GraphInputs(layout.steps(self._buffer), layout.arrays(self._buffer), hidden)

        def action() -> None:
            outputs = self._forward(storage, inputs)
            if not self._outputs:  # in the first warm-up, which is not captured
                self._outputs = [self._with_max_rows(output) for output in outputs]
            for static, output in zip(self._outputs, outputs, strict=True):
                static[:size] = output

        return recorder.record(action)

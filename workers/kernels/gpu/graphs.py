"""Records small steps as CUDA graphs. Launching a pass's hundreds of kernels takes longer than running them."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

import torch

from cachelib.batch import Batch
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.kernels.gpu.tasks import ENOUGH_SPANS, MOST_SPLITS, Room, Tasks
from workers.kernels.interface import Steps
from workers.kernels.plan import Tiling, plan_attention

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)  # in tokens
TABLE_ROOM = 1 << 18  # blocks, of all a step's sequences
Action = Callable[[], None]
# (storage, steps, [2, tokens] of tokens and positions) -> [tokens, vocabulary]
Forward = Callable[[PagedStorage, Steps, torch.Tensor], torch.Tensor]


class Recorder(Protocol):
    def record(self, action: Action) -> Action:
        """What repeats the action's work on the same memory. It may run the action."""


class CudaRecorder:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # graphs run in turn, so they share their scratch memory

    def record(self, action: Action) -> Action:
        action()  # compiles kernels, and fills caches
        # Code that waits for the device cannot be recorded. Here it fails cleanly, and not in mid-capture.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            action()
        return graph.replay


@dataclass
class _Graph:
    inputs: torch.Tensor
    packed: list[torch.Tensor]  # for each group of layers
    replay: Action | None = None


@dataclass
class _Recordings:
    recorder: Recorder
    graphs: dict[Room, _Graph] = field(default_factory=dict)


class StepGraphs:
    """A graph is recorded when its size is first needed, and lives as long as the storage that it points into."""

    def __init__(self, forward: Forward, vocabulary_size: int, make_recorder: Callable[[], Recorder]) -> None:
        self._forward, self._vocabulary_size, self._make_recorder = forward, vocabulary_size, make_recorder
        self._recordings: WeakKeyDictionary[PagedStorage, _Recordings] = WeakKeyDictionary()
        self._logits: torch.Tensor | None = None  # all graphs write here

    def run(self, storage: PagedStorage, batch: Batch) -> torch.Tensor | None:
        """Every token's logits, valid until the next run; or None if no graph holds the step."""
        if len(batch.tokens) > SIZES[-1]:
            return None
        size, device = SIZES[bisect_left(SIZES, len(batch.tokens))], storage.pages.device
        groups = [Tasks.of(plan_attention(batch, group, Tiling())) for group in range(len(storage.layout.groups))]
        room = _room(size, has_wide=any(len(tasks.wide) for tasks in groups))
        if not all(room.holds(tasks.room) and len(tasks.plan.block_tables) <= TABLE_ROOM for tasks in groups):
            return None

        if self._logits is None:
            self._logits = torch.empty(SIZES[-1], self._vocabulary_size, dtype=storage.layout.dtype, device=device)
        if storage not in self._recordings:
            self._recordings[storage] = _Recordings(self._make_recorder())
        recordings = self._recordings[storage]
        if room not in recordings.graphs:
            packed = [torch.zeros(sum(room.lengths) + TABLE_ROOM, dtype=torch.int32, device=device) for _ in groups]
            recordings.graphs[room] = _Graph(torch.zeros(2, size, dtype=torch.long, device=device), packed)
        graph, spare = recordings.graphs[room], [0] * (size - len(batch.tokens))

        graph.inputs.copy_(upload([batch.tokens.tolist() + spare, batch.positions.tolist() + spare], device))
        for place, tasks in zip(graph.packed, groups, strict=True):
            numbers = upload(tasks.packed(room), device)
            place[: len(numbers)] = numbers
        # Recording runs this very step, which does no harm: it stores the same keys and values again.
        graph.replay = graph.replay or recordings.recorder.record(self._action(storage, graph, room, self._logits))
        graph.replay()
        return self._logits

    def _action(self, storage: PagedStorage, graph: _Graph, room: Room, logits: torch.Tensor) -> Action:
        from workers.kernels.gpu.step import TritonStep

        steps = {(group, packed.device): TritonStep(packed, room) for group, packed in enumerate(graph.packed)}

        def action() -> None:
            logits[: room.queries] = self._forward(storage, steps, graph.inputs)

        return action


def _room(size: int, *, has_wide: bool) -> Room:
    """For rows that decode under a few levels of shared prefixes, or few rows whose long contexts are split."""
    splits = ENOUGH_SPANS + MOST_SPLITS
    wide = size // 4 + splits // 2 if has_wide else 0
    return Room(queries=size, slots=size, narrow=2 * size + splits, wide=wide, partials=8 * size + 4 * splits)

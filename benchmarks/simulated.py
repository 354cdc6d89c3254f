"""The real engine, with a GPU's settings, over devices that only keep time.

All that the host does in a step runs: scheduling, the cache, attention plans, staging for CUDA graphs or for
single launches, the sampler's settings, and the handling of picks. What is left out is CUDA's own calls.
"""

import gc
import time
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.synthetic import VOCABULARY, WORKLOADS, prompts_of
from cachelib.arrays import Ints
from cachelib.batch import Batch
from cachelib.layout import CacheLayout, LayerShape
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.transfer import Download, upload
from workers.engine.build import step_limits
from workers.engine.engine import Engine
from workers.engine.hardware import Hardware
from workers.engine.scheduler import Scheduler
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import AttentionLayer
from workers.kernels.plan import plan_attention
from workers.kernels.sampler import SamplingBatch, check_draws, stage_draws
from workers.models.runners.flat import Stage, Step
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Request
from workers.sampling.grammar import Guides
from workers.sampling.picker import Picker
from workers.sequence import SequenceTable

CPU = torch.device("cpu")
OPERATIONS_A_SECOND, BYTES_A_SECOND = 798e12, 3e12  # an H100's in bfloat16, as others have measured them
NUM_PAGES = 28_000  # what an H100 has left beside an 8B model


@dataclass(frozen=True)
class Model:
    """Llama 3's weights. In bfloat16, a weight is two bytes to read and two operations for a token."""

    layer_weights: float
    head_weights: float
    heads: int
    num_devices: int

    def seconds(self, num_weights: float, num_tokens: int) -> float:
        """Of the matmuls alone: the longer of their arithmetic and of reading the weights."""
        if not num_tokens:
            return 0
        return 2 * num_weights * max(num_tokens / OPERATIONS_A_SECOND, 1 / BYTES_A_SECOND)


MODELS = {"8B": Model(6.98e9, 0.525e9, 32, 1), "70B": Model(68.45e9, 1.05e9, 64, 4)}


class Timeline:
    """The host's clock is its CPU time plus its waits, so other programs on the machine do not move it."""

    def __init__(self, num_devices: int) -> None:
        self._origin, self._waited = time.thread_time(), 0.0
        self.free_at, self.busy_seconds = [0.0] * num_devices, [0.0] * num_devices

    @property
    def host_seconds(self) -> float:
        return time.thread_time() - self._origin

    @property
    def now(self) -> float:
        return self.host_seconds + self._waited

    def launch(self, device: int, seconds: float) -> None:
        """A copy between GPUs holds up the sender until the receiver has finished its earlier work."""
        start = max(self.now, *self.free_at[max(device - 1, 0) : device + 1])
        if device:
            self.free_at[device - 1] = start
        self.free_at[device] = start + seconds
        self.busy_seconds[device] += seconds

    def download(self, tensor: torch.Tensor) -> Download:
        return _TimedDownload(tensor, self)

    def wait_until(self, moment: float) -> None:
        self._waited += max(moment - self.now, 0)


class _TimedDownload(Download):
    def __init__(self, tensor: torch.Tensor, timeline: Timeline) -> None:
        super().__init__(tensor)
        self._timeline, self._arrives_at = timeline, timeline.free_at[-1]

    def wait(self) -> np.ndarray:
        self._timeline.wait_until(self._arrives_at)
        return super().wait()


class _NoRecorder:
    def record(self, action):
        return lambda: None


class _Runner:
    context_length, vocabulary_size, encoder, projection = 8192, VOCABULARY, None, None

    def __init__(self, model: Model) -> None:
        self.timeline, self._model, self._kernels = Timeline(model.num_devices), model, TritonKernels()
        self.num_devices = model.num_devices
        self._kernels.check_attention(AttentionLayer(LayerShape(8, 128, 128), model.heads, 1))
        self._stages = [Stage(CPU, self._kernels, lambda storage, inputs: ()) for _ in range(model.num_devices)]
        for stage in self._stages:
            stage.use_graphs(lambda layout: {}, print, _NoRecorder)

    def run(self, storage: PagedStorage, batch: Batch, num_logits: Ints) -> torch.Tensor:
        model, tokens = self._model, upload(batch.tokens, CPU, torch.long)
        step = Step(storage, [plan_attention(batch, 0, self._kernels.tiling)], len(tokens))
        wanted = upload(batch.last_tokens(num_logits), CPU, torch.long)
        for device, stage in enumerate(self._stages):
            stage.run(step, ())
            seconds = model.seconds(model.layer_weights / model.num_devices, len(tokens))
            if stage is self._stages[-1]:
                seconds += model.seconds(model.head_weights, len(wanted))
            self.timeline.launch(device, seconds)
        return torch.empty(len(wanted), 1)


class _Sampler:
    def sample(self, scores: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
        check_draws(batch, scores)
        upload(stage_draws(batch), CPU)
        return torch.ones(len(batch), dtype=torch.long)


def simulate(workload: str, model: Model, scale: float = 1) -> Timeline:
    runner, sequences = _Runner(model), SequenceTable()
    storage = PagedStorage(CacheLayout((LayerShape(1, 1, 1),), torch.float32), NUM_PAGES, CPU)
    hardware = Hardware(torch.device("cuda"), num_devices=model.num_devices)
    limits = step_limits(EngineSettings(Checkpoint(""), Checkpoint("")), hardware, runner)
    scheduler = Scheduler(CacheManager(storage, sequences.tokens), sequences, limits)
    picker = Picker(_Sampler(), Guides(None, VOCABULARY), sequences)
    engine = Engine(runner, scheduler, picker, lambda tokens: "", download=lambda picks: timeline.download(picks))
    prompts, decoding = prompts_of(workload, scale), WORKLOADS[workload].decoding
    gc.collect()
    gc.freeze()  # as the actor does
    timeline = runner.timeline = Timeline(model.num_devices)
    for row, prompt in enumerate(prompts):
        engine.add(Request(row, prompt, decoding, b"%d" % row))
    while engine.has_work:
        engine.advance()
    gc.unfreeze()  # or Triton reports its objects as leaked at exit
    if engine.counters.generated_tokens != len(prompts) * decoding.max_new_tokens:
        raise RuntimeError("some rows did not get all their tokens")
    return timeline

"""The state of the simulated GPUs, and what they saw."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.support.simulated_gpu import interpreter
from tests.support.simulated_gpu.memory import gpu_of, tensors_in
from tests.support.simulated_gpu.violation import Violation, caller


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int, int]
    device: int
    constants: dict


class Wait(NamedTuple):
    reason: str
    where: str


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.graph, self.is_on_side_stream = 0, None, False


@dataclass(eq=False)
class SimulatedGpu:
    capability: tuple[int, int] = (9, 0)
    num_devices: int = 1
    memory: int = 8 << 30  # of each device
    runs_kernels: bool = True  # if not, all but the sampler's are checked but not run, and their outputs are zero
    runs_warm_ups: bool = False  # the blank passes before a capture, which are on a side stream
    checks_races: bool = True

    launches: list[Launch] = field(default_factory=list, init=False, repr=False)  # those in replays too
    matmuls: Counter = field(default_factory=Counter, init=False)  # torch's, by name; not those in replays
    waits: list[Wait] = field(default_factory=list, init=False, repr=False)  # all but those for an event
    transfers: list = field(default_factory=list, init=False, repr=False)  # between GPUs: (from, to, shape)
    events: list[str] = field(default_factory=list, init=False, repr=False)  # "record" and "wait", in their order
    num_captures: int = field(default=0, init=False)
    num_replays: int = field(default=0, init=False)

    def __post_init__(self):
        self.before_launch = lambda name: None  # may raise, as a compiler would
        self.sticky_error = None  # once set, every later use of a GPU raises it
        self.compiled = set()
        self.thread, self.downloads = _ThreadState(), defaultdict(list)
        self.is_installed, self.sync_debug_mode = False, 0

    @property
    def kernels(self):
        return {launch.kernel for launch in self.launches}

    @property
    def stale_byte(self):
        """What fresh memory holds: NaN as a float, and -1 as an integer."""
        return 255 if self.runs_kernels else 0

    def forget(self):
        """Starts the records again, as after loading."""
        for record in (self.launches, self.matmuls, self.waits, self.transfers, self.events):
            record.clear()
        self.num_captures = self.num_replays = 0

    def number_of(self, device):
        """None for a device that is no GPU."""
        if not isinstance(device, int):
            device = torch.device(device)
            if device.type != "cuda":
                return None
            device = self.thread.device if device.index is None else device.index
        if device >= self.num_devices:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return device

    def raise_if_broken(self):
        if self.sticky_error:
            raise self.sticky_error.with_traceback(None)

    def wait(self, reason):
        self._check_wait(reason)
        if self.sync_debug_mode in ("error", 2):
            raise RuntimeError(f"called a synchronizing CUDA operation ({reason} at {caller()})")
        self.waits.append(Wait(reason, caller()))

    def wait_for_event(self):
        self._check_wait("an event")
        self.events.append("wait")

    def _check_wait(self, reason):
        self.raise_if_broken()
        if self.thread.graph:
            raise Violation(f"{reason} waits for the device in a capture, at {caller()}")

    def start_download(self, tensor, source):
        tensor.untyped_storage().is_downloading = True
        self.downloads[source].append(tensor.untyped_storage())

    def finish_downloads(self, storages):
        for storage in storages:
            storage.is_downloading = False
        for pending in self.downloads.values():
            pending[:] = [storage for storage in pending if storage.is_downloading]

    def launch(self, kernel, *arguments, grid, warmup, **options):
        """Takes the place of a Triton kernel's `run`."""
        name, device, graph = kernel.__name__, self.thread.device, self.thread.graph
        self.raise_if_broken()
        self.before_launch(name)
        with torch._C.DisableTorchFunction():
            arguments = interpreter.bind(kernel, arguments, options)
            for tensor in tensors_in(arguments):
                if tensor.numel() and (number := gpu_of(tensor)) != device:
                    owner = "the host" if number is None else f"cuda:{number}"
                    raise Violation(f"{name} is launched on cuda:{device} with memory of {owner}")
            version = device, name, *(_specialization(kernel, *argument) for argument in arguments.items())
            if graph and version not in self.compiled:
                raise Violation(f"{name} is compiled in a capture")
            self.compiled.add(version)
            constants = {key: value for key, value in arguments.items() if interpreter.is_constant(kernel, key)}
            launch = Launch(name, interpreter.full_grid(kernel, grid, arguments), device, constants)
            if graph:
                graph.add(lambda **arguments: self._execute(kernel, launch, arguments), (), arguments)
            elif not warmup and (self.runs_warm_ups or not self.thread.is_on_side_stream):
                self._execute(kernel, launch, arguments)

    def _execute(self, kernel, launch, arguments):
        self.launches.append(launch)
        if self.runs_kernels or "sampler" in kernel.fn.__module__:  # the engine needs real tokens
            interpreter.execute(kernel, launch.grid, arguments, checks_races=self.checks_races)


def _specialization(kernel, name, value):
    """What of an argument makes Triton compile another version."""
    if interpreter.is_constant(kernel, name) or value is None:
        return value
    if isinstance(value, tuple):
        return tuple(_specialization(kernel, name, item) for item in value)
    is_specialized = name not in (kernel.kwargs.get("do_not_specialize") or ())
    if isinstance(value, torch.Tensor):
        return value.dtype, is_specialized and value.data_ptr() % 16 == 0
    if isinstance(value, int) and is_specialized:
        return value == 1, value % 16 == 0
    return type(value)

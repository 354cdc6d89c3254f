"""What `torch.cuda` offers on a simulated GPU."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

from tests.support.simulated_gpu.graph import Graph


class Event:
    """The device is always late: its work is done only when the host waits for it."""

    def __init__(self, gpu, stream):
        self._gpu, self._downloads = gpu, list(gpu.downloads[stream.number])
        gpu.events.append("record")

    def query(self):
        return not any(storage.is_downloading for storage in self._downloads)

    def synchronize(self):
        self._gpu.wait_for_event()
        self._gpu.finish_downloads(self._downloads)


class Stream:
    def __init__(self, gpu, device=None):
        self._gpu, self.number = gpu, gpu.number_of("cuda" if device is None else device)

    def record_event(self):
        return Event(self._gpu, self)

    def synchronize(self):
        self._gpu.wait("synchronize")
        self._gpu.finish_downloads(self._gpu.downloads[self.number])


def cuda_api(gpu):
    """By name in `torch.cuda`. The allocator is not simulated, so all memory is always free."""

    def exchange_device(number):
        if number < 0:
            return -1
        before, gpu.thread.device = gpu.thread.device, number
        return before

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        gpu.num_captures += 1
        with mock.patch.object(gpu.thread, "graph", graph):
            yield

    def nothing(*arguments, **options):
        return None

    def zero(device=None):
        return 0

    properties = SimpleNamespace(
        name="Simulated GPU",
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.memory,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        is_integrated=False,
    )
    return {
        "is_available": lambda: True,
        "device_count": lambda: gpu.num_devices,
        "current_device": lambda: gpu.thread.device,
        "set_device": lambda device: exchange_device(gpu.number_of(device)),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "get_device_name": lambda device=None: properties.name,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_properties": lambda device=None: properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpu.capability >= (8, 0),
        "mem_get_info": lambda device=None: (gpu.memory, gpu.memory),
        "memory_allocated": zero,
        "memory_reserved": zero,
        "max_memory_allocated": zero,
        "max_memory_reserved": zero,
        "reset_peak_memory_stats": nothing,
        "empty_cache": nothing,
        "synchronize": lambda device=None: Stream(gpu, device).synchronize(),
        "current_stream": partial(Stream, gpu),
        "Stream": partial(Stream, gpu),
        "stream": lambda stream: mock.patch.object(gpu.thread, "is_on_side_stream", True),
        "graph_pool_handle": nothing,
        "CUDAGraph": partial(Graph, gpu),
        "graph": capture,
        "is_current_stream_capturing": lambda: gpu.thread.graph is not None,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, gpu, "sync_debug_mode"),
    }

"""A CUDA graph: a replay repeats the captured calls on the captured memory, and runs none of the Python around them."""

import weakref

import torch

from tests.support.simulated_gpu.memory import gpu_of, tensors_in
from tests.support.simulated_gpu.violation import Violation, caller


class Graph:
    def __init__(self, gpu):
        self._gpu, self._calls = gpu, []

    def add(self, function, arguments, options, outputs=()):
        """`outputs` are the tensors that the call allocated. They belong to the graph, which keeps them alive."""
        self._calls.append((function, _replaced((arguments, options), torch.Tensor, _captured), list(outputs)))

    def replay(self):
        self._gpu.raise_if_broken()
        self._gpu.num_replays += 1
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for function, inputs, outputs in self._calls:
                arguments, options = _replaced(inputs, _Address, _Address.tensor)
                for captured, new in zip(outputs, tensors_in(function(*arguments, **options)), strict=False):
                    captured.copy_(new)


class _Address:
    """Memory that a graph points to, and does not keep alive."""

    def __init__(self, tensor):
        self._storage, self._where = weakref.ref(tensor.untyped_storage()), caller()
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if (storage := self._storage()) is None:
            raise Violation(f"a graph replays on freed memory, captured at {self._where}")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


def _captured(tensor):
    """A scalar on the host is captured by value."""
    return tensor.clone() if gpu_of(tensor) is None else _Address(tensor)


def _replaced(value, kind, replace):
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {name: _replaced(item, kind, replace) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_replaced(item, kind, replace) for item in value])
    return value

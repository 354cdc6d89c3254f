"""A GPU that has only memory: its tensors are meta tensors of real sizes, held by a model of torch's CUDA allocator."""

import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from tests.support.simulated_gpu.cuda_api import cuda_api
from tests.support.simulated_gpu.device import SimulatedGpu
from tests.support.simulated_gpu.memory import tensors_in
from workers.device import capability

MIB = 1 << 20
GPU = torch.device("cuda", 0)
# What a meta tensor cannot answer. With these answers every check passes.
ANSWERS = {"equal": True, "__bool__": True, "__float__": 0.0}
REPEATED = {"abs", "amax", "clamp", "div", "mul", "add", "cat", "matmul", "linear", "pow", "neg", "silu"}  # never views


@dataclass(eq=False)
class Block:
    size: int
    is_free: bool = True


class CachingAllocator:
    """The pool of blocks over 1 MiB, with default settings: best fit, splitting, merging, and whole segments freed."""

    def __init__(self):
        self.segments, self.peak = [], 0

    def allocate(self, size):
        size = -(-size // 512) * 512
        fitting = [(block, one) for one in self.segments for block in one if block.is_free and block.size >= size]
        block, segment = min(fitting, key=lambda pair: pair[0].size) if fitting else self._new_segment(size)
        if block.size - size > MIB:
            segment.insert(segment.index(block) + 1, Block(block.size - size))
            block.size = size
        block.is_free = False
        return block, segment

    def _new_segment(self, size):
        block = Block(20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB)
        self.segments.append([block])
        self.peak = max(self.peak, self.reserved())
        return block, self.segments[-1]

    def free(self, block, segment):
        block.is_free = True
        for place in range(len(segment) - 1, 0, -1):
            if segment[place].is_free and segment[place - 1].is_free:
                segment[place - 1].size += segment.pop(place).size

    def empty_cache(self):
        self.segments = [segment for segment in self.segments if len(segment) > 1 or not segment[0].is_free]

    def reserved(self, device=None):
        return sum(block.size for segment in self.segments for block in segment)

    def allocated(self, device=None):
        return sum(block.size for segment in self.segments for block in segment if not block.is_free)


class _GpuMemory(TorchFunctionMode):
    """A meta tensor is on the GPU if its storage says so. Any other stands for one on the host."""

    def __init__(self, allocator):
        super().__init__()
        self._allocator, self._layouts = allocator, {}

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        inputs = tensors_in((arguments, options))
        is_on_gpu = any(map(_is_on_gpu, inputs))
        if name == "__get__" and is_on_gpu:
            answers = {"device": GPU, "is_cuda": True, "is_meta": False}
            if (attribute := function.__self__.__name__) in answers:
                return answers[attribute]
        if name in ANSWERS and inputs[0].is_meta:
            return ANSWERS[name]
        if name == "_has_compatible_shallow_copy_type":
            return False  # so that `Module.to` replaces a parameter, as it does between CUDA and meta
        if name in ("to", "cpu"):
            return self._move(*arguments, **options) if name == "to" else self._move(*arguments, "cpu")
        if options.get("device") is not None and (is_on_gpu := torch.device(options["device"]).type == "cuda"):
            options["device"] = "meta"
            options.pop("generator", None)
        result = self._recall(function, arguments, options) if name in REPEATED else function(*arguments, **options)
        return self._hold(result) if is_on_gpu else result

    def _recall(self, function, arguments, options):
        """torch works out a meta tensor's shape in slow Python, and every layer asks the same."""
        if not any(tensor.is_meta for tensor in tensors_in(arguments)):
            return function(*arguments, **options)
        key = function, repr(tree_map_only(torch.Tensor, _layout, (arguments, options)))
        if key not in self._layouts:
            self._layouts[key] = _layout(function(*arguments, **options))
        shape, strides, dtype = self._layouts[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def _move(self, tensor, *arguments, **options):
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        goes_to_gpu = device.type == "cuda" if device else _is_on_gpu(tensor)
        if goes_to_gpu != _is_on_gpu(tensor):
            moved = torch.empty_like(tensor, dtype=dtype, device="meta")
        else:
            moved = tensor.to(dtype or tensor.dtype)
        return self._hold(moved) if goes_to_gpu else moved

    def _hold(self, result):
        for tensor in tensors_in(result):
            if tensor.is_meta and not _is_on_gpu(tensor):
                storage = tensor.untyped_storage()
                storage.is_on_gpu = True
                if storage.nbytes() > MIB:
                    weakref.finalize(storage, self._allocator.free, *self._allocator.allocate(storage.nbytes()))
        return result


def _layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_gpu")


def _launch_nothing(*arguments, **options):
    """A mock would keep its arguments alive."""


class _HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return torch._C.Generator()


@contextmanager
def modelled_memory(size):
    """Yields the allocator. It holds for this thread, and no Triton kernel is run."""
    allocator = CachingAllocator()
    api = cuda_api(SimulatedGpu(memory=size)) | {
        "empty_cache": allocator.empty_cache,
        "memory_reserved": allocator.reserved,
        "memory_allocated": allocator.allocated,
        "mem_get_info": lambda device=None: (size - allocator.reserved(), size),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **api))
        stack.enter_context(mock.patch.object(torch.backends.cuda, "preferred_blas_library"))
        stack.enter_context(mock.patch.object(InterpretedFunction, "run", _launch_nothing))
        stack.enter_context(mock.patch.object(torch, "Generator", _HostGenerator))
        stack.callback(capability.cache_clear)
        stack.enter_context(_GpuMemory(allocator))
        yield allocator

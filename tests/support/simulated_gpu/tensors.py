"""Gives torch's functions the rules that they have on CUDA: where results live, what may meet, and what waits."""

from functools import partial

import torch
from torch._C._functorch import is_batchedtensor
from torch.overrides import TorchFunctionMode

from tests.support.simulated_gpu.cublas import MATMULS
from tests.support.simulated_gpu.memory import fill_bytes, gpu_of, is_downloading, is_pinned, storage_of, tensors_in
from tests.support.simulated_gpu.violation import Violation, caller

METADATA = {
    *("__get__", "__set__", "untyped_storage", "data_ptr", "size", "dim", "stride", "numel", "__len__", "element_size"),
    *("is_floating_point", "is_contiguous", "is_same_size", "result_type", "_has_compatible_shallow_copy_type"),
    *("view_as", "expand_as"),
}
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "is_nonzero", "equal", "allclose"}
SIZED_BY_DATA = {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount", "argwhere"}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
MOVES = {"to", "cuda", "cpu", "type_as"}


class CudaTensors(TorchFunctionMode):
    """A mode holds for one thread."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        inputs = tensors_in((arguments, options))
        if not self._gpu.is_installed:
            return function(*arguments, **options)
        if name in METADATA:
            attribute = getattr(function.__self__, "__name__", "") if name == "__get__" else ""
            if attribute in ("device", "is_cuda", "is_cpu") and (number := gpu_of(arguments[0])) is not None:
                return torch.device("cuda", number) if attribute == "device" else attribute == "is_cuda"
            return function(*arguments, **options)
        if name in ("device", "_parse_to"):
            if arguments and type(arguments[0]) is int:
                arguments = (f"cuda:{arguments[0]}", *arguments[1:])
            return function(*arguments, **options)
        if name == "get_device":
            return -1 if (number := gpu_of(arguments[0])) is None else number
        if name == "is_pinned":
            return is_pinned(arguments[0])

        if any(map(is_downloading, inputs)):
            raise Violation(f"{name} reads a download before its event, at {caller()}")
        if name in MOVES:
            return self._move(name, *arguments, **options)
        if name == "as_tensor" and isinstance(arguments[0], torch.Tensor):
            return self._move("to", *arguments, **options)
        if name == "pin_memory":
            return _pinned(arguments[0])
        if options.pop("pin_memory", False):
            return _pinned(function(*arguments, **options))
        if name == "copy_":
            return self._copy(*arguments, **options)
        return self._compute(name, function, arguments, options, inputs)

    def _compute(self, name, function, arguments, options, inputs):
        number = self._common_gpu(name, arguments, inputs)
        if options.get("device") is not None and (number := self._gpu.number_of(options["device"])) is not None:
            options["device"] = "cpu"
        if number is None:
            return function(*arguments, **options)
        if name in ("numpy", "__array__"):
            raise Violation(f"{name} of a CUDA tensor, at {caller()}")
        if reason := _reason_to_wait(name, arguments, options, inputs):
            self._gpu.wait(reason)
        if name in MATMULS:
            self._gpu.matmuls[name] += 1
            function = partial(MATMULS[name], self._gpu)
        if name == "histc":
            function = _histc
        return self._run(name, function, arguments, options, inputs, number)

    def _common_gpu(self, name, arguments, inputs):
        if name in INDEXING:
            number, indices = gpu_of(arguments[0]), tensors_in(arguments[1])
            if set(map(gpu_of, indices)) - {None, number}:
                raise Violation(f"indices are on another device than their tensor, at {caller()}")
            if name == "__setitem__" and not indices and isinstance(arguments[2], torch.Tensor):
                self._note_transfer(arguments[2], number, non_blocking=False)
                return number
            inputs = [arguments[0], *tensors_in(arguments[2:])]
        # A scalar on the host may meet any tensor.
        numbers = {gpu_of(one) for one in inputs if (one.ndim or gpu_of(one) is not None) and not one.is_meta}
        if len(numbers) > 1:
            raise Violation(f"{name} mixes the devices {numbers}, at {caller()}")
        return next(iter(numbers), None)

    def _note_transfer(self, tensor, target, non_blocking):
        source = gpu_of(tensor)
        if source == target:
            return
        if source is not None and target is not None:
            self._gpu.transfers.append((source, target, tuple(tensor.shape)))
        elif target is None and not non_blocking:
            self._gpu.wait("a blocking download")
        elif source is None and not (non_blocking and is_pinned(tensor)):
            self._gpu.wait("a blocking upload")
        elif self._gpu.thread.graph:
            raise Violation(f"a copy to or from the host is captured, at {caller()}")

    def _copy(self, target, source, non_blocking=False):
        self._note_transfer(source, gpu_of(target), non_blocking)
        self._run("copy_", torch.Tensor.copy_, (target, source), {}, [target, source], gpu_of(target))
        if non_blocking and gpu_of(source) is not None and gpu_of(target) is None:
            self._gpu.start_download(target, gpu_of(source))
        return target

    def _move(self, name, tensor, *arguments, device=None, dtype=None, non_blocking=False, **options):
        for argument in arguments:
            if isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, bool):
                non_blocking = argument
            elif isinstance(argument, torch.Tensor):
                dtype, device = argument.dtype, argument.device if gpu_of(argument) is None else gpu_of(argument)
            elif argument is not None:
                device = argument
        if device is None and name in ("cpu", "cuda"):
            device = name
        source = target = gpu_of(tensor)
        if device is not None:
            target = self._gpu.number_of(device)
            if tensor.is_meta or (target is None and torch.device(device).type == "meta"):
                return tensor.to(device if target is None else "cpu", dtype)
        if source != target:
            self._note_transfer(tensor, target, non_blocking)
            options["copy"] = True
        moved = self._run("to", torch.Tensor.to, (tensor, dtype or tensor.dtype), options, [tensor], target)
        if non_blocking and source is not None and target is None:
            self._gpu.start_download(moved, source)
        return moved

    def _run(self, name, function, arguments, options, inputs, number):
        """Runs a function whose results are on the GPU `number`, or with None on the host."""
        if number is None:
            return function(*arguments, **options)
        self._gpu.raise_if_broken()
        result = function(*arguments, **options)
        if name in FROM_PYTHON:
            result = result.clone()  # it may be an array's memory
        known = {id(storage_of(tensor)) for tensor in inputs}
        fresh = [tensor for tensor in tensors_in(result) if id(storage_of(tensor)) not in known]
        for tensor in fresh:
            storage_of(tensor).gpu = number
        if "empty" in name and fresh:  # a replay finds stale memory there too
            function, arguments, options = fill_bytes, (result, self._gpu.stale_byte), {}
            fill_bytes(*arguments)
        thread = self._gpu.thread
        if thread.graph and (fresh or _is_in_place(name, options)):
            if number != thread.device:
                raise Violation(f"{name} on cuda:{number} escapes the capture on cuda:{thread.device}, at {caller()}")
            thread.graph.add(function, arguments, options, fresh)
        return result


def _histc(tensor, *arguments, **options):
    """Only CUDA's takes integers."""
    return torch.histc(tensor.double(), *arguments, **options).to(tensor.dtype)


def _pinned(tensor):
    if gpu_of(tensor) is not None:
        raise Violation(f"only CPU tensors can be pinned, at {caller()}")
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    pinned.untyped_storage().is_page_locked = True
    return pinned.copy_(tensor)


def _is_in_place(name, options):
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in READS)
    return name.endswith("_") or "out" in options or options.get("inplace")


def _reason_to_wait(name, arguments, options, inputs):
    if name in READS or name in SIZED_BY_DATA or name in FROM_PYTHON or (name == "where" and len(arguments) == 1):
        return name
    if name == "repeat_interleave" and len(inputs) > 1 and options.get("output_size") is None:
        return name
    if name in INDEXING:
        for index in arguments[1] if type(arguments[1]) is tuple else (arguments[1],):
            is_tensor = isinstance(index, torch.Tensor)
            if is_tensor and gpu_of(index) is not None:
                if index.dtype == torch.bool or not (index.ndim or is_batchedtensor(index)):
                    return "a mask or a scalar as an index"
            elif isinstance(index, list | range) or getattr(index, "ndim", 0):
                return "an index from the host"
    return None

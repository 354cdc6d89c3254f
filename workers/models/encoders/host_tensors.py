"""Lets transformers' vision towers keep their sizes on the host, so that they never wait for the GPU.

A tower reads its grids with `tolist`, splits by them, and derives positions from them. On the GPU, each such read waits
for all queued work. Given grids on the host it does all that there, and only lacks the uploads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cachelib.transfer import upload


class UploadOnUse(TorchFunctionMode):
    """Within it, a host tensor stays there until an op combines it with a GPU's, and is then uploaded with no wait."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function in (torch.tensor, torch.as_tensor) and not getattr(arguments[0], "is_cuda", False):
            return function(*arguments, **options | {"device": "cpu"})
        tensors = _tensors_in(arguments)
        on_gpu = [tensor for tensor in tensors if tensor.is_cuda] if len(tensors) > 1 else []
        if 0 < len(on_gpu) < len(tensors):
            arguments = _uploaded(arguments, on_gpu[0].device)
        return function(*arguments, **options)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if type(value) in (tuple, list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _uploaded(value: Any, device: torch.device) -> Any:
    """A scalar stays: ops take it from the host, and it may be a size."""
    if type(value) in (tuple, list):
        return type(value)(_uploaded(item, device) for item in value)
    return upload(value, device) if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim else value

"""Moves numbers to and from a device without waiting for the work that it has queued."""

from typing import Any

import numpy.typing as npt
import torch


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """On a CPU the result may share an array's memory."""
    tensor = torch.as_tensor(values, dtype=dtype)
    # A copy from ordinary memory would wait. torch reuses pinned memory only once its copy is done.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Download:
    """A tensor on its way to the host. Work that is queued after it does not hold it up."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._arrival: torch.cuda.Event | None = None
        self._tensor = tensor.to("cpu", non_blocking=True)  # into pinned memory
        if tensor.is_cuda:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def wait(self) -> npt.NDArray[Any]:
        if self._arrival:
            self._arrival.synchronize()
        return self._tensor.numpy()

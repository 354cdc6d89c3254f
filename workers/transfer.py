"""Moves numbers to a device without waiting for it, so that a step waits only once: for its tokens."""

from typing import Any

import torch


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy from ordinary memory would wait for all the work that the device has queued."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

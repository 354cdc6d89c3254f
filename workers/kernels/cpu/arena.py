"""Huge pages for prepacked weights, which every step streams. Most layers are too small to get any by themselves."""

import threading

import torch

from cachelib.layout import ALIGNMENT
from cachelib.storage import huge_pages

SLAB_BYTES = 64 << 20


class Arena:
    """A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._free, self._lock = torch.empty(0, dtype=torch.uint8), threading.Lock()

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous copy."""
        with self._lock, torch.inference_mode(False):  # a slab may be written to outside the mode that began it
            if len(self._free) < tensor.nbytes:
                self._free = huge_pages(max(tensor.nbytes, SLAB_BYTES))
            memory, self._free = self._free[: tensor.nbytes], self._free[tensor.nbytes + -tensor.nbytes % ALIGNMENT :]
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


WEIGHTS = Arena()

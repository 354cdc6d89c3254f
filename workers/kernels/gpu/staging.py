"""Lays a step's host arrays end to end, so that one copy takes them all to a device."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch

from cachelib.arrays import Ints
from cachelib.transfer import upload

ALIGNMENT = 4  # entries: Triton compiles a kernel again for an array that is not aligned to 16 bytes


def aligned_starts(lengths: Iterable[int]) -> list[int]:
    """Where each array begins, and then where the last ends."""
    return list(accumulate((length + -length % ALIGNMENT for length in lengths), initial=0))


def upload_together(arrays: Sequence[Ints], device: torch.device) -> list[torch.Tensor]:
    """Each array flattened, as int32."""
    *starts, end = aligned_starts(array.size for array in arrays)
    staged = np.empty(end, np.int32)
    for start, array in zip(starts, arrays, strict=True):
        staged[start : start + array.size] = array.ravel()
    uploaded = upload(staged, device)
    return [uploaded[start : start + array.size] for start, array in zip(starts, arrays, strict=True)]

"""Where a tensor's memory is, and whether an error means that it ran out."""

import torch


def device_number(tensor: torch.Tensor) -> int:
    return tensor.device.index or 0


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, and CUDA libraries that allocate for themselves, raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)

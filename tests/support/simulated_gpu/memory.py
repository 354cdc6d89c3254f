"""GPU memory is CPU memory with a label. Labels are on storages, so views share them."""

import torch

MAX_FILLED_BYTES = 256 << 20  # filling more would make the operating system commit it all


def gpu_of(tensor):
    """The number of its GPU, or None on the host."""
    return getattr(tensor.untyped_storage(), "gpu", None)


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


def is_downloading(tensor):
    return getattr(tensor.untyped_storage(), "is_downloading", False)


def fill_bytes(tensor, byte):
    if tensor.nbytes <= MAX_FILLED_BYTES:
        tensor.untyped_storage().fill_(byte)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return []
    return [tensor for item in value for tensor in tensors_in(item)]

"""GPU memory is CPU memory with a label. Labels are on storages, so views share them."""

import torch
from torch._C._functorch import get_unwrapped, is_batchedtensor

MAX_FILLED_BYTES = 256 << 20  # filling more would make the operating system commit it all


def storage_of(tensor):
    while is_batchedtensor(tensor):  # under vmap, with which transformers makes some masks
        tensor = get_unwrapped(tensor)
    return tensor.untyped_storage()


def gpu_of(tensor):
    """The number of its GPU, or None on the host."""
    return getattr(storage_of(tensor), "gpu", None)


def is_pinned(tensor):
    return getattr(storage_of(tensor), "is_page_locked", False)


def is_downloading(tensor):
    return getattr(storage_of(tensor), "is_downloading", False)


def fill_bytes(tensor, byte):
    if tensor.nbytes <= MAX_FILLED_BYTES:
        storage_of(tensor).fill_(byte)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return []
    return [tensor for item in value for tensor in tensors_in(item)]

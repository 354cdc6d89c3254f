"""How much memory the host has free, and how loading keeps the allocators from wasting any."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, Self, TypeVar

import psutil
import torch

from workers.cores import CGROUP

TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3  # as numbered in malloc.h
MEBIBYTES_WHILE_LOADING = {TRIM_THRESHOLD: 1, TOP_PAD: 0, MMAP_THRESHOLD: 1}
MEBIBYTES_WHILE_RUNNING = {TRIM_THRESHOLD: 512, TOP_PAD: 64, MMAP_THRESHOLD: 32}
SEGMENT_ROUNDING = 2 << 20  # torch's CUDA allocator rounds a large segment up to a multiple of this


class Movable(Protocol):
    def to(self, device: torch.device) -> Self: ...


Weights = TypeVar("Weights", bound=Movable)


def free_host_bytes() -> float:
    """psutil reports the host's memory; a container is killed at its own limit."""
    return min(float(psutil.virtual_memory().available), _container_free_bytes())


def _container_free_bytes() -> float:
    for limit, statistics, used in (
        ("memory.max", "memory.stat", "anon"),  # cgroup v2
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),  # v1
    ):
        try:
            counts = dict(line.split() for line in (CGROUP / statistics).read_text().splitlines())
            return int((CGROUP / limit).read_text()) - int(counts[used])
        except (OSError, KeyError, ValueError):  # another version, or the limit is "max"
            continue
    return float("inf")


def release_cached_memory() -> None:
    """Call it before allocating what stays on a GPU.

    torch's allocator would cut that from any larger segment that is free. It can give back only whole segments, so
    the rest would be lost to the KV cache.
    """
    torch.cuda.empty_cache()


def without_stranding(make: Callable[[], Weights], device: torch.device) -> Weights:
    """For weights that are computed on a device. If they land in a temporary's segment, they are moved out of it."""
    if device.type != "cuda":
        return make()
    before = _stranded_bytes(device)
    weights = make()
    if _stranded_bytes(device) - before <= SEGMENT_ROUNDING:
        return weights
    weights = weights.to(torch.device("cpu"))
    release_cached_memory()
    return weights.to(device)


def _stranded_bytes(device: torch.device) -> int:
    release_cached_memory()
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For loading, where scratch tensors in the heap would leave holes between the weights, as large as those.

    Afterwards freed memory is kept, or each step would fault its activations in again.
    """
    _configure_malloc(MEBIBYTES_WHILE_LOADING)
    try:
        yield
    finally:
        _configure_malloc(MEBIBYTES_WHILE_RUNNING)


def _configure_malloc(mebibytes: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, size in mebibytes.items():
            ctypes.CDLL(None).mallopt(option, size << 20)

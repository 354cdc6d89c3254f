"""Settings of glibc's allocator, which holds a CPU's tensors."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3  # as numbered in malloc.h
MEBIBYTES_WHILE_LOADING = {TRIM_THRESHOLD: 1, TOP_PAD: 0, MMAP_THRESHOLD: 1}
MEBIBYTES_WHILE_RUNNING = {TRIM_THRESHOLD: 512, TOP_PAD: 64, MMAP_THRESHOLD: 32}


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For loading, where scratch tensors in the heap would leave holes between the weights, as large as those.

    Afterwards freed memory is kept, or each step would fault its activations in again.
    """
    _configure(MEBIBYTES_WHILE_LOADING)
    try:
        yield
    finally:
        _configure(MEBIBYTES_WHILE_RUNNING)


def _configure(mebibytes: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, size in mebibytes.items():
            ctypes.CDLL(None).mallopt(option, size << 20)

"""The few operations on host arrays that batches are made with."""

from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.signedinteger[Any]]
Bools = npt.NDArray[np.bool_]
Floats = npt.NDArray[np.floating[Any]]
Scalar = TypeVar("Scalar", bound=np.generic)


def offsets_of(counts: Ints) -> Ints:
    """The start of each run when the runs are concatenated, followed by the total length."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets


def ranges(starts: Ints, counts: Ints) -> Ints:
    """`range(start, start + count)` for each pair, concatenated."""
    offsets = offsets_of(counts)
    return np.arange(offsets.item(-1)) + (starts - offsets[:-1]).repeat(counts)


def num_equal_leading(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def grown(array: npt.NDArray[Scalar], *sizes: int) -> npt.NDArray[Scalar]:
    """Returns the array if its first axes have at least these sizes, and otherwise a larger, zero-padded copy."""
    shape = list(array.shape)
    for axis, size in enumerate(sizes):
        if size > shape[axis]:
            shape[axis] = max(size, 2 * shape[axis])
    if tuple(shape) == array.shape:
        return array
    larger = np.zeros(shape, array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger

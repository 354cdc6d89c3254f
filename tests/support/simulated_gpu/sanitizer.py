"""The checks of compute-sanitizer for one launch of a kernel: bounds, alignment and races."""

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.support.simulated_gpu.violation import Violation


class _Access(NamedTuple):
    addresses: np.ndarray
    low: int
    high: int
    program: int

    def meets(self, other):
        return self.low <= other.high and other.low <= self.high and np.isin(self.addresses, other.addresses).any()


class Sanitizer:
    def __init__(self, name, tensors, *, checks_races=True):
        self._name, self._checks_races = name, checks_races
        self._starts, self._ends = [], []  # of the regions that the arguments cover
        for start, end in sorted(_span(tensor) for tensor in tensors if tensor.numel()):
            if self._ends and start < self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        self._program, self._has_atomics = -1, False
        self._loads, self._stores = defaultdict(list), defaultdict(list)  # by region
        self._since_barrier = []  # the current program's stores

    def start_program(self):
        self._program += 1
        self.barrier()

    def barrier(self):
        self._since_barrier = []

    def load(self, pointers, mask):
        for region, access in self._accesses(pointers, mask):
            self._loads[region].append(access)
            if any(map(access.meets, self._since_barrier)):
                raise Violation(f"{self._name}: a program reads what its other threads stored, with no barrier between")

    def store(self, pointers, mask):
        for region, access in self._accesses(pointers, mask):
            self._stores[region].append(access)
            self._since_barrier.append(access)

    def atomic(self, pointers, mask):
        self._accesses(pointers, mask)
        self._has_atomics = True

    def finish(self):
        if not self._program or self._has_atomics:  # with atomics, programs may take turns
            return
        for region, stores in self._stores.items():
            written = np.concatenate([store.addresses for store in stores])
            writers = np.repeat([store.program for store in stores], [len(store.addresses) for store in stores])
            order = written.argsort(kind="stable")
            written, writers = written[order], writers[order]
            if ((written[1:] == written[:-1]) & (writers[1:] != writers[:-1])).any():
                raise Violation(f"{self._name}: two programs write one address")
            for load in self._loads[region]:
                places = written.searchsorted(load.addresses).clip(max=len(written) - 1)
                if ((written[places] == load.addresses) & (writers[places] != load.program)).any():
                    raise Violation(f"{self._name}: a program reads what another writes")

    def _accesses(self, pointers, mask):
        """Checks the addresses, and returns those that the race checks need, by region."""
        addresses = pointers.data[mask.data.astype(bool, copy=False)]
        if not addresses.size:
            return []
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        if int(addresses[0]) % size:  # the others are whole elements away from it
            raise Violation(f"{self._name}: misaligned address")
        accesses = self._by_region(addresses, size)
        return accesses if self._checks_races else []

    def _by_region(self, addresses, size):
        low, high = addresses.item(addresses.argmin()), addresses.item(addresses.argmax())  # faster than min and max
        region = bisect_right(self._starts, low) - 1
        if region < 0 or low + size > self._ends[region]:
            raise Violation(f"{self._name}: illegal memory access")
        if high + size <= self._ends[region]:
            return [(region, _Access(addresses, low, high, self._program))]
        is_inside = addresses + size <= self._ends[region]
        return self._by_region(addresses[is_inside], size) + self._by_region(addresses[~is_inside], size)


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize

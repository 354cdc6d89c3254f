"""The tokens of every sequence, in one array, so that a step reads and writes them all at once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cachelib.arrays import Ints, grown, ranges

MIN_CAPACITY = 64
TOKEN_BYTES = 4


class TokenTable:
    """Hands out the ids that caches and the engine index their arrays by. A removed sequence's id is used again.

    Draft tokens may follow a sequence's known ones, where `make_room` has left room.
    """

    def __init__(self) -> None:
        self.lengths = np.zeros(0, np.int64)  # known tokens, by id
        self._starts = np.zeros(0, np.int64)  # in `_values`, by id
        self._capacities: list[int] = []  # powers of two, by id
        self._values = np.zeros(0, np.int32)
        self._num_used_values = 0
        self._spare_starts: defaultdict[int, list[int]] = defaultdict(list)  # by capacity
        self._spare_ids: list[int] = []

    def __len__(self) -> int:
        return len(self._capacities) - len(self._spare_ids)

    def __getitem__(self, sequence: int) -> Ints:
        """The known tokens: a view, valid until the table next changes."""
        return self.run(sequence, 0, self.lengths.item(sequence))

    def run(self, sequence: int, start: int, end: int) -> Ints:
        offset = self._starts.item(sequence)
        return self._values[offset + start : offset + end]

    def read(self, sequences: Ints, starts: Ints, counts: Ints) -> Ints:
        """Returns a run of tokens from each sequence, concatenated."""
        return self._values[ranges(self._starts[sequences] + starts, counts)]

    def write(self, sequences: Ints, positions: Ints, tokens: Ints) -> None:
        """Leaves the sequences' lengths unchanged."""
        self._values[self._starts[sequences] + positions] = tokens

    def add(self, tokens: Sequence[int] | Ints, capacity: int = 0) -> int:
        if self._spare_ids:
            sequence = self._spare_ids.pop()
        else:
            sequence = len(self._capacities)
            self._capacities.append(0)
            if sequence == len(self.lengths):
                self.lengths, self._starts = grown(self.lengths, sequence + 1), grown(self._starts, sequence + 1)
        self._allocate(sequence, max(len(tokens), capacity))
        self.lengths[sequence] = len(tokens)
        self[sequence][:] = tokens
        return sequence

    def copy(self, sequence: int) -> int:
        return self.add(self[sequence], self._capacities[sequence])

    def extend(self, sequence: int, tokens: Sequence[int]) -> None:
        length = self.lengths.item(sequence)
        self.make_room(sequence, length + len(tokens))
        self.run(sequence, length, length + len(tokens))[:] = tokens
        self.lengths[sequence] = length + len(tokens)

    def make_room(self, sequence: int, capacity: int) -> None:
        if capacity > self._capacities[sequence]:
            tokens = self[sequence]
            self._release(sequence)
            self._allocate(sequence, capacity)
            self[sequence][:] = tokens

    def remove(self, sequence: int) -> None:
        self._release(sequence)
        self._spare_ids.append(sequence)

    def _allocate(self, sequence: int, min_capacity: int) -> None:
        capacity = self._capacities[sequence] = max(1 << (min_capacity - 1).bit_length(), MIN_CAPACITY)
        if spare := self._spare_starts[capacity]:
            self._starts[sequence] = spare.pop()
            return
        self._starts[sequence] = self._num_used_values
        self._num_used_values += capacity
        if self._num_used_values > len(self._values):
            self._values = grown(self._values, self._num_used_values)

    def _release(self, sequence: int) -> None:
        self._spare_starts[self._capacities[sequence]].append(self._starts.item(sequence))

"""What images in a prompt change: which prefixes are equal, the positions of tokens, and what a token may see."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from cachelib.arrays import Ints, grown
from cachelib.batch import Batch, ImageInput, ImageRun
from cachelib.tokens import TokenTable

NUM_AXES = 3  # time, height and width
MAX_REMEMBERED_IMAGES = 1 << 16  # a prefix with a forgotten image is computed again


class ImageTable:
    """The images of open sequences. Python sees a sequence only in the steps that run its images."""

    def __init__(self, tokens: TokenTable, *, is_bidirectional: bool) -> None:
        self._tokens, self._is_bidirectional = tokens, is_bidirectional
        self._images: dict[int, Sequence[ImageInput]] = {}
        self._ends = np.zeros(0, np.int64)  # by id: where the last image ends
        self._shifts = np.zeros(0, np.int64)  # by id: how far the images shift the positions after them
        numbers = itertools.count(-1, -1)

        @functools.lru_cache(MAX_REMEMBERED_IMAGES)
        def number_of(key: Hashable) -> int:
            """The number is negative, so it equals no token, and no other image gets it."""
            return next(numbers)

        self._number_of = number_of

    def __getitem__(self, sequence: int) -> Sequence[ImageInput]:
        return self._images.get(sequence, ())

    def add(self, sequence: int, images: Sequence[ImageInput]) -> None:
        if images:
            self._ends, self._shifts = grown(self._ends, sequence + 1), grown(self._shifts, sequence + 1)
            self._images[sequence] = images
            self._ends[sequence], self._shifts[sequence] = images[-1].end, sum(map(_shift_after, images))

    def remove(self, sequence: int) -> None:
        if self._images.pop(sequence, None):
            self._ends[sequence] = self._shifts[sequence] = 0

    def prefix_key(self, sequence: int, images: Sequence[ImageInput]) -> Ints:
        """The tokens, with an image's number in place of its placeholders, which are equal for all images."""
        if not images:
            return self._tokens[sequence]
        key = self._tokens[sequence].copy()
        for image in images:
            key[image.start : image.end] = self._number_of(image.key)
        return key

    def cut_by(self, sequence: int, end: int) -> ImageInput | None:
        """The image that a run ending at `end` would cut, if images have bidirectional attention."""
        if not self._is_bidirectional:
            return None
        return next((image for image in self[sequence] if image.start < end < image.end), None)

    def describe(self, sequences: Ints, batch: Batch) -> Batch:
        """Adds the images to a batch of these sequences."""
        if not self._images:
            return batch
        size = len(self._tokens.lengths)
        self._ends, self._shifts = grown(self._ends, size), grown(self._shifts, size)
        is_past_images = batch.starts >= self._ends[sequences]
        shifts = np.where(is_past_images, self._shifts[sequences], 0)
        axis_positions = np.tile(batch.positions + shifts[batch.owners], (NUM_AXES, 1))
        runs: list[ImageRun] = []
        last_keys = batch.positions.copy() if self._is_bidirectional else None
        for place in np.flatnonzero(~is_past_images).tolist():
            sequence, first_row, start = sequences.item(place), batch.offsets.item(place), batch.starts.item(place)
            end = start + batch.counts.item(place)
            assert not self.cut_by(sequence, end)
            axis_positions[:, first_row : first_row + end - start] = _axis_positions(self[sequence], start, end)
            for image in self[sequence]:
                tokens = self._tokens.run(sequence, image.start, image.end)
                positions = image.start + np.flatnonzero(tokens == tokens[0])
                first, last = positions.searchsorted([start, end]).tolist()
                if first < last:
                    rows = first_row + positions[first:last] - start
                    runs.append(ImageRun(image, first, rows))
                    if last_keys is not None:
                        last_keys[rows] = _last_of_runs(positions)[first:last]
        return replace(batch, image_runs=runs, axis_positions=axis_positions, last_keys=last_keys)


def _shift_after(image: ImageInput) -> int:
    """A grid takes as many positions as its longest side has tokens."""
    return max(image.grid) - (image.end - image.start) if image.grid else 0


def _axis_positions(images: Sequence[ImageInput], start: int, end: int) -> Ints:
    """[axes, end - start]"""
    positions = np.tile(np.arange(max(end, images[-1].end)), (NUM_AXES, 1))
    for image in images:
        if image.grid:
            first = positions.item(0, image.start)
            positions[:, image.start : image.end] = first + np.indices(image.grid).reshape(NUM_AXES, -1)
            positions[:, image.end :] += _shift_after(image)
    return positions[:, start:end]


def _last_of_runs(positions: Ints) -> Ints:
    """For each position, the last one in its consecutive run. An image with several crops has several runs."""
    lasts: Ints = positions[np.diff(positions, append=-1) != 1]
    return lasts[lasts.searchsorted(positions)]

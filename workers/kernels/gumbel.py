"""Sampling noise as a pure function of a draw's key and position. The sampler kernels make the same numbers.

Changing anything here changes every user's samples.
"""

import numpy as np
import numpy.typing as npt

from cachelib.arrays import Ints

Words = npt.NDArray[np.uint64]
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def gumbel_noise(keys: Words, positions: Ints, width: int) -> npt.NDArray[np.float32]:
    """[len(keys), width]"""
    streams = _split_mix(keys, positions.astype(np.uint64))
    bits = _split_mix(streams[:, None], np.arange(width, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # strictly between 0 and 1
    return (-np.log(-np.log(uniform))).astype(np.float32)


def _split_mix(state: Words, index: Words) -> Words:
    """Output number `index` of the SplitMix64 generator that starts at `state`."""
    bits = state + (index + np.uint64(1)) * _GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))

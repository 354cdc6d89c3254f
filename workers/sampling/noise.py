"""Sampling noise as a pure function of (seed, row identity, sample, position).

Changing anything here changes every user's samples.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def noise_key(seed: int, identity: bytes, sample_index: int) -> int:
    digest = hashlib.blake2b(f"{seed}:{sample_index}:".encode() + identity, digest_size=8).digest()
    return int.from_bytes(digest, "little")


def gumbel_noise(keys: Sequence[int], positions: Sequence[int], width: int) -> npt.NDArray[np.float32]:
    """[len(keys), width]. Drawn on the host, so that every device gets the same numbers."""
    streams = _split_mix(np.array(keys, np.uint64), np.array(positions, np.uint64))
    bits = _split_mix(streams[:, None], np.arange(width, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # strictly between 0 and 1
    return (-np.log(-np.log(uniform))).astype(np.float32)


def _split_mix(state: npt.NDArray[np.uint64], index: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """Output number `index` of the SplitMix64 generator that starts at `state`."""
    bits = state + (index + np.uint64(1)) * _GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))

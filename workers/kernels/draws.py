"""The host's part of a sampler kernel: a batch as one array, for one upload."""

import numpy as np
import numpy.typing as npt
import torch

from workers.kernels.sampler import NO_MASK, SamplingBatch

# A draw's 32-bit words. `Draw` in cpu/sampler.c has the same layout.
NOISE_KEY_LOW, NOISE_KEY_HIGH, ROW, POSITION, TOP_K, MASK_ROW, TEMPERATURE, TOP_P, MIN_P = range(9)
DRAW_WORDS = 10  # even, which aligns the noise keys
MAX_TOP_K = 2**31 - 1


def pack_draws(batch: SamplingBatch) -> npt.NDArray[np.int32]:
    """The draws, and then the masks."""
    size = len(batch) * DRAW_WORDS
    packed = np.empty(size + batch.masks.size, np.int32)
    integers = packed[:size].reshape(-1, DRAW_WORDS)
    integers.view(np.uint64)[:, NOISE_KEY_LOW] = batch.noise_keys
    integers[:, ROW] = batch.rows
    integers[:, POSITION] = batch.positions
    integers[:, TOP_K] = np.minimum(batch.top_ks, MAX_TOP_K)
    integers[:, MASK_ROW] = batch.mask_rows
    floats = integers.view(np.float32)
    floats[:, TEMPERATURE] = batch.temperatures
    floats[:, TOP_P] = batch.top_ps
    floats[:, MIN_P] = batch.min_ps
    packed[size:] = batch.masks.view(np.int32).ravel()
    return packed


def check_draws(batch: SamplingBatch, scores: torch.Tensor) -> None:
    """A kernel reads wherever it is told to."""
    num_rows, vocabulary = scores.shape
    num_masks, mask_words = batch.masks.shape
    if scores.stride(1) != 1:
        raise ValueError("a row of scores must be dense")
    if batch.rows.min(initial=0) < 0 or batch.rows.max(initial=-1) >= num_rows:
        raise ValueError(f"a draw reads outside the {num_rows} rows of scores")
    if batch.mask_rows.max(initial=NO_MASK) >= num_masks or (num_masks and 32 * mask_words < vocabulary):
        raise ValueError(f"{num_masks} masks of {mask_words} words do not cover the draws")

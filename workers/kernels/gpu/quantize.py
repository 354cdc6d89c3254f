"""Quantizes the activations of a W8A8 matmul: codes, and one scale for each token. See ../int8.py and ../fp8.py."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from workers.kernels import fp8, int8
from workers.kernels.gpu.hadamard import hadamard
from workers.kernels.gpu.pool import round_to_integer

ROTATED = tl.constexpr(int8.ROTATED)
INT8_MAX, INT8_MIN_MAGNITUDE = tl.constexpr(int8.MAX_CODE), tl.constexpr(int8.MIN_MAGNITUDE)
FP8_MAX, FP8_MIN_MAGNITUDE = tl.constexpr(fp8.MAX_CODE), tl.constexpr(fp8.MIN_MAGNITUDE)
MAX_CHUNK = 4096  # features that a program holds at a time
FEATURES_PER_WARP = 512


class W8A8Weights(NamedTuple):
    """What the W8A8 matmuls take, whether the codes were made at load or come from a checkpoint."""

    codes: torch.Tensor  # int8 or fp8 [out, in]
    scales: torch.Tensor  # float32 [out], or [out, blocks]
    bias: torch.Tensor | None
    is_rotated: bool = False  # then `in` is padded, and the activations are rotated too
    block_size: int | None = None  # inputs that share a scale, if not all do


class Inputs(NamedTuple):
    """Of a matmul. A kernel that makes `values` for W8A8 fills the codes and scales in the same launch."""

    values: torch.Tensor  # [tokens, in]
    codes: torch.Tensor | None = None  # [tokens, the weights' `in`]
    scales: torch.Tensor | None = None  # float32 [tokens]
    is_rotated: bool = False

    @classmethod
    def around(cls, values: torch.Tensor, weights: object) -> "Inputs":
        """With room for codes and scales, if the weights need them."""
        if not isinstance(weights, W8A8Weights):
            return cls(values)
        codes = weights.codes.new_empty(len(values), weights.codes.shape[1])
        return cls(values, codes, weights.scales.new_empty(len(values)), weights.is_rotated)


def chunk_for(width: int) -> int:
    return max(min(int(triton.next_power_of_2(width)), MAX_CHUNK), int8.ROTATED)


def warps_for(num_features: int) -> int:
    return min(max(num_features // FEATURES_PER_WARP, 1), 16)


@triton.jit
def _round_to_fp8(values: tl.tensor) -> tl.tensor:
    """Still float32, so that the cast is exact: how Triton's own rounds differs between its targets."""
    powers = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    # The last bit of this sum is worth an eighth of the value's power of two, or of fp8's smallest normal number.
    large = tl.maximum(powers, 2.0**-6) * (1.5 * 2**20)
    return (values + large) - large


@triton.jit
def _read_chunk(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, IS_ROTATED: tl.constexpr) -> tl.tensor:
    values = tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    if IS_ROTATED:
        values = hadamard(values, ROTATED)
    return values


@triton.jit
def quantize_row(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    token: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    IS_ROTATED: tl.constexpr,
) -> None:
    """Reads the row twice, the second time from a cache, so that a row of any width fits into the registers."""
    IS_INT8: tl.constexpr = codes.dtype.element_ty == tl.int8
    NUM_CODES: tl.constexpr = (WIDTH + ROTATED - 1) // ROTATED * ROTATED if IS_ROTATED else WIDTH
    row, largest = values + token * WIDTH, tl.zeros([CHUNK], tl.float32)
    for start in range(0, WIDTH, CHUNK):
        chunk = _read_chunk(row, start + tl.arange(0, CHUNK), WIDTH, IS_ROTATED)
        # A maximum skips NaN, which must reach the outputs.
        largest = tl.maximum(largest, tl.where(chunk == chunk, tl.abs(chunk), float("inf")))
    if IS_INT8:
        scale = tl.maximum(tl.max(largest), INT8_MIN_MAGNITUDE) / INT8_MAX
    else:
        scale = tl.maximum(tl.max(largest), FP8_MIN_MAGNITUDE) / FP8_MAX
    tl.store(scales + token, scale)
    for start in range(0, WIDTH, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        scaled = _read_chunk(row, columns, WIDTH, IS_ROTATED) / scale
        rounded = round_to_integer(scaled) if IS_INT8 else _round_to_fp8(scaled)
        tl.store(codes + token * NUM_CODES + columns, rounded.to(codes.dtype.element_ty), mask=columns < NUM_CODES)


@triton.jit
def quantize_rows(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    IS_ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Grid: tokens."""
    quantize_row(values, codes, scales, tl.program_id(0).to(tl.int64), WIDTH, CHUNK, IS_ROTATED)


def inputs_for(weights: object, values: torch.Tensor) -> Inputs:
    inputs, (num_tokens, width) = Inputs.around(values.contiguous(), weights), values.shape
    if inputs.codes is not None:
        chunk = chunk_for(width)
        quantize_rows[(num_tokens,)](*inputs, WIDTH=width, CHUNK=chunk, num_warps=warps_for(chunk))
    return inputs

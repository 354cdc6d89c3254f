"""Expands a quantized checkpoint's weights: a layer for one product, or a tile within one. See ../quantized.py."""

import math

import torch
import triton
import triton.language as tl

from workers.kernels.quantized import QuantizedMatrix

TILE_ROWS, TILE_DEPTH = 16, 256


@triton.jit
def _small_floats(codes: tl.tensor, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr) -> tl.tensor:
    """From the bits, since cards before Ada have no cast from e4m3."""
    BIAS: tl.constexpr = 2 ** (EXPONENT_BITS - 1) - 1
    SIGN: tl.constexpr = 2 ** (EXPONENT_BITS + MANTISSA_BITS)
    bits = (codes & (SIGN - 1)) << (23 - MANTISSA_BITS) | (codes & SIGN) << (31 - EXPONENT_BITS - MANTISSA_BITS)
    # The exponent still has the small format's bias. Subnormal codes are subnormal floats, and scale with the rest.
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # these two may be None
    groups: tl.tensor,
    rows: tl.tensor,  # int64, none out of range
    start: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    RUN: tl.constexpr,  # this many neighbouring inputs are sure to be of one group
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Float32 [rows, STEP], of the inputs from `start`. Past the last input they are finite, and of no meaning."""
    PER_BYTE: tl.constexpr = 2 if ELEMENT == "int4" or ELEMENT == "fp4" else 1
    ROW_BYTES: tl.constexpr = (DEPTH + PER_BYTE - 1) // PER_BYTE
    places = start // PER_BYTE + tl.arange(0, STEP // PER_BYTE)[None, :]
    places = tl.max_contiguous(tl.multiple_of(places, [1, STEP // PER_BYTE]), [1, STEP // PER_BYTE])
    stored = tl.load(codes + rows[:, None] * ROW_BYTES + places, mask=places < ROW_BYTES, other=0).to(tl.int32)
    if PER_BYTE == 2:
        stored = tl.interleave(stored & 15, stored >> 4)
    if ELEMENT == "int4":
        values = (stored - 8).to(tl.float32)
    elif ELEMENT == "int8":
        values = ((stored ^ 128) - 128).to(tl.float32)
    elif ELEMENT == "fp4":
        values = _small_floats(stored, 2, 1)
    else:
        values = _small_floats(stored, 4, 3)

    firsts = tl.minimum(start + tl.arange(0, STEP // RUN) * RUN, DEPTH - 1)
    group = firsts // GROUP_SIZE if groups is None else tl.load(groups + firsts)
    group_places = rows[:, None] * NUM_GROUPS + group[None, :]
    values = tl.reshape(values, [rows.shape[0], STEP // RUN, RUN])
    if zeros is not None:
        values -= tl.load(zeros + group_places).to(tl.float32)[:, :, None]
    scale = tl.load(scales + group_places)
    if scales.dtype.element_ty == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(values * scale.to(tl.float32)[:, :, None], [rows.shape[0], STEP])


@triton.jit
def dequantize_tiles(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Grid: tiles of rows, and of inputs."""
    rows, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * STEP
    read_rows, features = tl.minimum(rows, WIDTH - 1), start + tl.arange(0, STEP)[None, :]
    values = load_weights(
        codes, scales, zeros, groups, read_rows, start, ELEMENT, GROUP_SIZE, NUM_GROUPS, RUN, DEPTH, STEP
    )
    tl.store(out + rows[:, None] * DEPTH + features, values, mask=(rows[:, None] < WIDTH) & (features < DEPTH))


def packing_constants(matrix: QuantizedMatrix, step: int) -> dict[str, int | str]:
    """Those of `load_weights`."""
    return {
        "ELEMENT": matrix.element,
        "GROUP_SIZE": matrix.group_size,
        "NUM_GROUPS": matrix.scales.shape[-1],
        "RUN": math.gcd(matrix.group_size, step) if matrix.groups is None else 1,
    }


def dequantize(matrix: QuantizedMatrix) -> torch.Tensor:
    """Its tensors must be contiguous."""
    width, depth = matrix.shape
    out = matrix.codes.new_empty(width, depth, dtype=matrix.dtype)
    dequantize_tiles[triton.cdiv(width, TILE_ROWS), triton.cdiv(depth, TILE_DEPTH)](
        *matrix.tensors.values(),
        out,
        **packing_constants(matrix, TILE_DEPTH),
        WIDTH=width,
        DEPTH=depth,
        ROWS=TILE_ROWS,
        STEP=TILE_DEPTH,
    )
    return out

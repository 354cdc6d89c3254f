"""Dequantizes a checkpoint's weights: a tile inside a matmul, or a whole layer to memory. See ../quantized.py."""

import math
from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl

from workers.device import has_tensor_memory
from workers.kernels.gpu.matmul import MIN_LARGE_TILES, Matmul, MatmulTile, float_matmuls, output_tile, store_tile
from workers.kernels.gpu.quantize import Inputs
from workers.kernels.linear import CheckpointWeights, FloatWeights
from workers.kernels.quantized import QuantizedMatrix

TILE_ROWS, TILE_DEPTH = 16, 256
INTEGER_UNIT = tl.constexpr(2.0**-23)

# The fused matmul dequantizes the weights again for each tile of rows. Beyond this, doing so once to memory is faster.
MAX_FUSED_ROWS = 256
# A few rows do not fill a GPU unless their tiles are narrow.
FEW_ROWS_TILE = MatmulTile(16, 32, 512, 4, 3)
NARROW_TILE, WIDE_TILE = MatmulTile(64, 32, 256, 4, 3), MatmulTile(64, 128, 128, 4, 3)
FLOAT32_TILE = MatmulTile(32, 64, 128, 8, 2)


@triton.jit
def _integers(codes: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Unsigned codes that lie SHIFT bits up, in units of INTEGER_UNIT.

    A cast would be several times as slow. The bits are a subnormal float32 already: the code times 2 ** -149.
    """
    return codes.to(tl.float32, bitcast=True) * 2.0 ** (126 - SHIFT)


@triton.jit
def _small_floats(codes: tl.tensor, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr) -> tl.tensor:
    """From the bits, since GPUs before Ada have no cast from e4m3."""
    BIAS: tl.constexpr = 2 ** (EXPONENT_BITS - 1) - 1
    SIGN: tl.constexpr = 2 ** (EXPONENT_BITS + MANTISSA_BITS)
    bits = (codes & (SIGN - 1)) << (23 - MANTISSA_BITS) | (codes & SIGN) << (31 - EXPONENT_BITS - MANTISSA_BITS)
    # The exponent still has the small format's bias. Subnormal codes are subnormal floats, and scale with the rest.
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,  # these three may be None
    zeros: tl.tensor,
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
    if DEPTH % STEP:
        stored = tl.load(codes + rows[:, None] * ROW_BYTES + places, mask=places < ROW_BYTES, other=0).to(tl.int32)
    else:
        stored = tl.load(codes + rows[:, None] * ROW_BYTES + places).to(tl.int32)
    if ELEMENT == "int4":
        values = tl.interleave(_integers(stored & 15, 0), _integers(stored & 240, 4))
    elif ELEMENT == "int8":
        values = _integers(stored ^ 128, 0)
    elif ELEMENT == "fp4":
        values = tl.interleave(_small_floats(stored & 15, 2, 1), _small_floats(stored >> 4, 2, 1))
    else:
        values = _small_floats(stored, 4, 3)

    firsts = tl.minimum(start + tl.arange(0, STEP // RUN) * RUN, DEPTH - 1)
    group = firsts // GROUP_SIZE if groups is None else tl.load(groups + firsts)
    group_places = rows[:, None] * NUM_GROUPS + group[None, :]
    values = tl.reshape(values, [rows.shape[0], STEP // RUN, RUN])
    UNIT: tl.constexpr = INTEGER_UNIT if ELEMENT == "int4" or ELEMENT == "int8" else 1.0
    origin = 8.0 if ELEMENT == "int4" else 128.0 if ELEMENT == "int8" else 0.0
    if zeros is not None:
        origin += tl.load(zeros + group_places).to(tl.float32)[:, :, None]
    values -= origin * UNIT
    scale = tl.load(scales + group_places)
    if row_scales is not None:
        scale = _small_floats(scale.to(tl.int32), 4, 3) * tl.load(row_scales + rows)[:, None]
    elif scales.dtype.element_ty == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(values * (scale.to(tl.float32) * (1 / UNIT))[:, :, None], [rows.shape[0], STEP])


@triton.jit
def dequantize_tiles(
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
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
        codes, scales, row_scales, zeros, groups, read_rows, start, ELEMENT, GROUP_SIZE, NUM_GROUPS, RUN, DEPTH, STEP
    )
    tl.store(out + rows[:, None] * DEPTH + features, values, mask=(rows[:, None] < WIDTH) & (features < DEPTH))


@triton.jit(do_not_specialize=["num_rows"])
def multiply_quantized(
    inputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,  # these four may be None
    zeros: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    ELEMENT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Grid: tiles of the output. It has the reduction order of a float matmul of the dequantized weights.

    Each tile of weights is dequantized one turn before its use. That overlaps the two kinds of work, and keeps Triton
    from reordering the features to suit narrow loads, which would change the reduction order.
    """
    rows, columns = output_tile(num_rows, WIDTH, ROWS, COLUMNS)
    features, weight_rows = tl.arange(0, STEP)[None, :], tl.minimum(columns, WIDTH - 1).to(tl.int64)
    input_places = inputs + rows.to(tl.int64)[:, None] * DEPTH + features
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    weights = load_weights(
        codes, scales, row_scales, zeros, groups, weight_rows, 0, ELEMENT, GROUP_SIZE, NUM_GROUPS, RUN, DEPTH, STEP
    ).to(inputs.dtype.element_ty)
    for start in tl.range(0, DEPTH, STEP, num_stages=STAGES):
        is_input = (rows < num_rows)[:, None]
        if DEPTH % STEP:
            is_input &= features < DEPTH - start
        left = tl.load(input_places + start, mask=is_input, other=0.0)
        sums = tl.dot(left, tl.trans(weights), sums, input_precision="ieee")
        ahead = tl.minimum(start + STEP, (DEPTH - 1) // STEP * STEP)
        weights = load_weights(
            codes,
            scales,
            row_scales,
            zeros,
            groups,
            weight_rows,
            ahead,
            ELEMENT,
            GROUP_SIZE,
            NUM_GROUPS,
            RUN,
            DEPTH,
            STEP,
        ).to(left.dtype)
    store_tile(out, sums, bias, rows, columns, num_rows, WIDTH)


def dequantize_constants(matrix: QuantizedMatrix, step: int) -> dict[str, int | str]:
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
        **dequantize_constants(matrix, TILE_DEPTH),
        WIDTH=width,
        DEPTH=depth,
        ROWS=TILE_ROWS,
        STEP=TILE_DEPTH,
    )
    return out


def checkpoint_matmuls(weights: CheckpointWeights) -> list[Matmul[CheckpointWeights]]:
    """For 16-bit or float32 activations, fastest first. The last is batch invariant by construction."""
    *fast, fixed = float_matmuls(weights.device)
    if weights.matrix.groups is not None:  # a scale's address for each weight would not fit into the registers
        return [partial(_dequantized_matmul, dense) for dense in (*fast, fixed)]
    # On some GPUs the tile for few rows takes another tensor-core instruction, which may round in another way.
    fused = [partial(_fused_matmul, dense, few) for few in (FEW_ROWS_TILE.rows, 0) for dense in fast]
    return [*fused, partial(_dequantized_matmul, fixed)]


def _dequantized_matmul(dense: Matmul[FloatWeights], weights: CheckpointWeights, inputs: Inputs) -> torch.Tensor:
    matrix = replace(weights.matrix, dtype=inputs.values.dtype)
    return dense(FloatWeights(dequantize(matrix), bias=weights.bias), inputs)


def _fused_matmul(
    dense: Matmul[FloatWeights], max_few_rows: int, weights: CheckpointWeights, inputs: Inputs
) -> torch.Tensor:
    values, matrix, (width, depth) = inputs.values, weights.matrix, weights.matrix.shape
    num_rows = len(values)
    if num_rows > MAX_FUSED_ROWS:
        return _dequantized_matmul(dense, weights, inputs)
    if values.dtype == torch.float32:
        tile = FLOAT32_TILE
    elif num_rows <= max_few_rows:
        tile = FEW_ROWS_TILE
    else:
        tile = WIDE_TILE if WIDE_TILE.count(num_rows, width) >= MIN_LARGE_TILES else NARROW_TILE
    out, step = values.new_empty(num_rows, width), tile.depth_bytes // values.itemsize
    multiply_quantized[(tile.count(num_rows, width),)](
        values,
        *matrix.tensors.values(),
        weights.bias,
        out,
        num_rows,
        **dequantize_constants(matrix, step),
        WIDTH=width,
        DEPTH=depth,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=step,
        STAGES=tile.num_stages,
        num_warps=tile.num_warps,
        maxnreg=192 if has_tensor_memory(values.device) else None,  # or ptxas may spill to stay within 72
    )
    return out

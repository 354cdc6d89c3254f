"""Batch-invariant matmuls, and the trial that picks the fastest for a shape of weights.

Ours sum each output in one program, from the first input feature to the last. So the reduction order is the same at
every batch size. A library's is used only where the trial finds that too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch.nn import functional

from workers.device import allows_fallback, has_tensor_memory, has_unsplit_blas
from workers.kernels import fp8
from workers.kernels.gpu.quantize import Inputs, W8A8Weights, inputs_for
from workers.kernels.linear import FloatWeights

ROW_GROUP = tl.constexpr(8)  # tiles of rows that go through the weights together, which they find in the L2 cache
MIN_LARGE_TILES = 96  # with fewer, they would leave part of a GPU idle

Weights = TypeVar("Weights")
Matmul = Callable[[Weights, Inputs], torch.Tensor]
MIN_LIBRARY_ROWS = 16  # below this cuBLAS changes to kernels that sum in another order
# cuBLAS chooses its kernel by the number of rows. These have every size of tile, full and not.
CHECKED_ROWS = (1, 7, 16, 17, 32, 50, 64, 77, 128, 192, 256, 300, 384, 512, 777, 1024, 1536, 2048, 3000, 4096, 8192)
MAX_CHECKED_ENTRIES = 1 << 27  # of the inputs or the outputs


@dataclass(frozen=True)
class MatmulTile:
    rows: int
    columns: int
    depth_bytes: int
    num_warps: int
    num_stages: int

    def count(self, num_rows: int, width: int) -> int:
        return -(-num_rows // self.rows) * -(-width // self.columns)


# These have rows enough for the same tensor-core instruction, which is what orders the sum.
SMALL_TILE = MatmulTile(64, 64, 128, 4, 4)
LARGE_TILES = {1: MatmulTile(128, 128, 128, 8, 3), 2: MatmulTile(128, 128, 64, 4, 4)}  # by the bytes of an input
# Scales by block need a second set of sums in registers. On Blackwell, those of a large tile would spill.
BLACKWELL_BLOCK_TILE = MatmulTile(128, 64, 128, 8, 3)
FLOAT32_TILE = MatmulTile(64, 64, 64, 8, 3)


@triton.jit
def output_tile(
    num_rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's rows and columns. Some may lie outside the output."""
    GROUP_TILES: tl.constexpr = ROW_GROUP * ((WIDTH + COLUMNS - 1) // COLUMNS)
    first_tile, within = tl.program_id(0) // GROUP_TILES * ROW_GROUP, tl.program_id(0) % GROUP_TILES
    group_size = tl.minimum(tl.cdiv(num_rows, ROWS) - first_tile, ROW_GROUP)
    rows = (first_tile + within % group_size) * ROWS + tl.arange(0, ROWS)
    return rows, within // group_size * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def store_tile(
    out: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if bias is not None:
        result += tl.load(bias + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    places = out + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.store(places, result, mask=(rows < num_rows)[:, None] & (columns < WIDTH)[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def multiply_tiles(
    inputs: tl.tensor,
    input_scales: tl.tensor,  # these three may be None
    weight_scales: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: tiles of the output. A column of weights has a scale for each BLOCK inputs, or with None just one."""
    rows, columns = output_tile(num_rows, WIDTH, ROWS, COLUMNS)
    is_row, is_column, features = rows < num_rows, columns < WIDTH, tl.arange(0, STEP)
    # Spare rows and columns repeat the last, so that loads need no mask for them.
    input_places = inputs + tl.minimum(rows, num_rows - 1).to(tl.int64)[:, None] * DEPTH + features[None, :]
    weight_places = weights + tl.minimum(columns, WIDTH - 1).to(tl.int64)[None, :] * DEPTH + features[:, None]

    sums = tl.zeros([ROWS, COLUMNS], tl.int32 if weights.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, DEPTH, STEP):
        if DEPTH % STEP:
            left = tl.load(input_places, mask=features[None, :] < DEPTH - start, other=0.0)
            right = tl.load(weight_places, mask=features[:, None] < DEPTH - start, other=0.0)
        else:
            left, right = tl.load(input_places), tl.load(weight_places)
        if BLOCK is None:
            sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)
        else:
            tl.static_assert(BLOCK % STEP == 0)
            scale_places = weight_scales + columns * ((DEPTH + BLOCK - 1) // BLOCK) + start // BLOCK
            sums += tl.dot(left, right) * tl.load(scale_places, mask=is_column, other=0.0)[None, :]
        input_places += STEP
        weight_places += STEP

    result = sums.to(tl.float32)
    if input_scales is not None:
        result *= tl.load(input_scales + rows, mask=is_row, other=0.0)[:, None]
        if BLOCK is None:
            result *= tl.load(weight_scales + columns, mask=is_column, other=0.0)[None, :]
    store_tile(out, result, bias, rows, columns, num_rows, WIDTH)


def matmul(weights: FloatWeights | W8A8Weights, inputs: Inputs, *, is_tile_fixed: bool = False) -> torch.Tensor:
    left = inputs.values if inputs.codes is None else inputs.codes
    if isinstance(weights, FloatWeights):
        right, scales, block_size = weights.values, None, None
    else:
        right, scales, block_size = weights.codes, weights.scales, weights.block_size
    num_rows, (width, depth) = len(left), right.shape
    tile = _choose_tile(left, width, has_blocks=block_size is not None, is_fixed=is_tile_fixed)
    out = inputs.values.new_empty(num_rows, width)
    multiply_tiles[(tile.count(num_rows, width),)](
        left,
        inputs.scales,
        scales,
        weights.bias,
        right,
        out,
        num_rows,
        WIDTH=width,
        DEPTH=depth,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        STEP=tile.depth_bytes // left.itemsize,
        BLOCK=block_size,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


def _choose_tile(left: torch.Tensor, width: int, *, has_blocks: bool, is_fixed: bool) -> MatmulTile:
    if left.dtype == torch.float32:
        return FLOAT32_TILE
    large = BLACKWELL_BLOCK_TILE if has_blocks and has_tensor_memory(left.device) else LARGE_TILES[left.itemsize]
    fills_gpu = len(left) > SMALL_TILE.rows and large.count(len(left), width) >= MIN_LARGE_TILES
    return large if is_fixed or fills_gpu else SMALL_TILE


def library_matmul(weights: FloatWeights, inputs: Inputs) -> torch.Tensor:
    rows = inputs.values
    if len(rows) < MIN_LIBRARY_ROWS:
        rows = functional.pad(rows, (0, 0, 0, MIN_LIBRARY_ROWS - len(rows)))
    return functional.linear(rows, weights.values, weights.bias)[: len(inputs.values)]


def library_fp8_matmul(weights: W8A8Weights, inputs: Inputs) -> torch.Tensor:
    if inputs.values.dtype != torch.bfloat16:  # with a scale for each row, older torch has no other output
        return matmul(weights, inputs, is_tile_fixed=True)
    assert inputs.codes is not None
    assert inputs.scales is not None
    scales = inputs.scales[:, None], weights.scales[None, :]
    return torch._scaled_mm(
        inputs.codes, weights.codes.T, *scales, bias=weights.bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def float_matmuls(device: torch.device) -> list[Matmul[FloatWeights]]:
    """Fastest first. The last is batch invariant by construction."""
    ours: list[Matmul[FloatWeights]] = [matmul, partial(matmul, is_tile_fixed=True)]
    if not has_unsplit_blas(device):
        return ours
    _forbid_split_sums()
    return [library_matmul, *ours]


def w8a8_matmuls(weights: W8A8Weights) -> list[Matmul[W8A8Weights]]:
    """Fastest first. The last is batch invariant by construction."""
    ours: list[Matmul[W8A8Weights]] = [matmul, partial(matmul, is_tile_fixed=True)]
    has_library = weights.codes.is_cuda and weights.codes.dtype == fp8.DTYPE and not weights.block_size
    return [library_fp8_matmul, *ours] if has_library else ours


def first_invariant(
    candidates: Sequence[Matmul[Weights]], weights: Weights, shape: tuple[int, int], like: torch.Tensor
) -> Matmul[Weights]:
    """The first that gives a row equal bits at every batch size, or else the last. `like` has the inputs' dtype."""
    counts = [count for count in CHECKED_ROWS if count == 1 or count * max(shape) <= MAX_CHECKED_ENTRIES]
    generator = torch.Generator(like.device).manual_seed(0)
    rows = torch.randn(counts[-1], shape[1], generator=generator, dtype=like.dtype, device=like.device)

    def is_invariant(candidate: Matmul[Weights]) -> bool:
        try:
            whole = candidate(weights, inputs_for(weights, rows))
            # The last rows, so that each also moves to another place in its tile.
            parts = (candidate(weights, inputs_for(weights, rows[-count:].clone())) for count in counts[:-1])
            return all(torch.equal(part, whole[-len(part) :]) for part in parts)
        except Exception as error:  # a library refuses some shapes, and compilers some GPUs
            if not allows_fallback(error):
                raise
            return False

    return next(filter(is_invariant, candidates[:-1]), candidates[-1])


def _forbid_split_sums() -> None:
    """For the whole process. With split-K, how a sum is cut up depends on the number of rows."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)

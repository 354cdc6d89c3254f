"""A mixture of experts in four launches, whose sizes depend on the number of tokens alone.

A pair is a token and one of its experts, numbered token * top_k + rank. The pairs are sorted by expert on the device,
and each expert's are cut into tiles of rows. There are programs for as many tiles as any routing could need, and the
spare ones return at once. Tiles have one shape and sums one order, so a token's bits do not depend on its neighbours.
Quantized weights are dequantized a tile at a time, since a layer's experts are too large to write out for each step.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.experts import Experts
from workers.kernels.gpu.dequantize import dequantize_constants, load_weights
from workers.kernels.quantized import QuantizedMatrix

SORTED_PAIRS = 1024  # at a time
TILE_ROWS, TILE_COLUMNS = 64, 128
TILE_DEPTH_BYTES = 128  # with three stages, the tiles fit every GPU's shared memory
ACT_ORDER_TILE_DEPTH = 32
SUMMED_COLUMNS = 1024
NEIGHBOURING_TILES = tl.constexpr(8)  # of rows, which run side by side and so read the same weights from the cache


def triton_experts(experts: Experts, inputs: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    inputs, chosen, weights = inputs.contiguous(), chosen.contiguous(), weights.contiguous()
    (num_tokens, top_k), width = chosen.shape, inputs.shape[1]
    out = torch.empty_like(inputs)
    if not num_tokens:
        return out
    order = chosen.new_empty(chosen.numel(), dtype=torch.int32)
    counts = chosen.new_empty(len(experts.up), dtype=torch.int32)
    with torch.cuda.device_of(inputs):  # Triton launches on the current device
        sort_pairs[(len(counts),)](chosen, order, counts, len(order), PAIRS=SORTED_PAIRS)
        is_fused = experts.activation is None
        inner = _project(inputs, experts.up, experts.up_bias, order, counts, pairs_per_row=top_k, swiglu=is_fused)
        if experts.activation:
            inner = experts.activation(inner).contiguous()
        outputs = _project(inner, experts.down, experts.down_bias, order, counts, pairs_per_row=1, swiglu=False)
        sum_pairs[num_tokens, triton.cdiv(width, SUMMED_COLUMNS)](
            outputs, weights, out, WIDTH=width, TOP_K=top_k, COLUMNS=SUMMED_COLUMNS
        )
    return out


def _project(
    inputs: torch.Tensor,
    weights: torch.Tensor | QuantizedMatrix,
    biases: torch.Tensor | None,
    order: torch.Tensor,
    counts: torch.Tensor,
    *,
    pairs_per_row: int,
    swiglu: bool,
) -> torch.Tensor:
    """[pairs, out]: each pair's row of the inputs, through its expert."""
    num_experts, width, depth = weights.shape
    width, columns = (width // 2, TILE_COLUMNS // 2) if swiglu else (width, TILE_COLUMNS)
    out = inputs.new_empty(len(order), width)
    max_tiles = min(len(order) // TILE_ROWS + num_experts, len(order))  # each expert may have one that is not full
    step = TILE_DEPTH_BYTES // inputs.element_size()
    if isinstance(weights, QuantizedMatrix):
        if weights.groups is not None:  # each weight then has a scale's address of its own, in a register
            step = min(step, ACT_ORDER_TILE_DEPTH)
        tensors, constants = list(weights.tensors.values()), dequantize_constants(weights, step)
    else:
        tensors, constants = [weights, None, None, None, None], {}
    # Float32 is multiplied without tensor cores, in registers, which is also where quantized weights are dequantized.
    needs_registers = inputs.dtype == torch.float32 or isinstance(weights, QuantizedMatrix)
    multiply_by_experts[(max_tiles * triton.cdiv(width, columns),)](
        inputs,
        *tensors,
        None if biases is None else biases.contiguous(),
        order,
        counts,
        out,
        *(weights.codes if isinstance(weights, QuantizedMatrix) else weights).stride(),
        EXPERTS=num_experts,
        EXPERTS_TILE=triton.next_power_of_2(num_experts),
        PAIRS_PER_ROW=pairs_per_row,
        SWIGLU=swiglu,
        WIDTH=width,
        DEPTH=depth,
        ROWS=TILE_ROWS,
        COLUMNS=columns,
        STEP=step,
        **constants,
        num_warps=8 if needs_registers else 4,
        num_stages=3,
    )
    return out


@triton.jit(do_not_specialize=["num_pairs"])
def sort_pairs(
    chosen: tl.tensor, order: tl.tensor, counts: tl.tensor, num_pairs: tl.tensor, PAIRS: tl.constexpr
) -> None:
    """A program counts the pairs of earlier experts, and lists its own expert's after them."""
    expert = tl.program_id(0)
    earlier = tl.zeros((PAIRS,), tl.int32)
    for first in range(0, num_pairs, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        earlier += (tl.load(chosen + pairs, mask=pairs < num_pairs, other=expert) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, num_pairs, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        is_its = tl.load(chosen + pairs, mask=pairs < num_pairs, other=-1) == expert
        tl.store(order + end + tl.cumsum(is_its.to(tl.int32), 0) - 1, pairs, mask=is_its)
        end += tl.sum(is_its.to(tl.int32))
    tl.store(counts + expert, end - start)


@triton.jit
def _find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, EXPERTS_TILE: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tile's expert, its first place in the order, and where that expert's places end."""
    experts = tl.arange(0, EXPERTS_TILE)
    num_pairs = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    num_tiles = (num_pairs + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    start = tl.sum(tl.where(is_earlier, num_pairs, 0))
    first = start + (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * ROWS
    return expert, first, start + tl.load(counts + expert, mask=expert < EXPERTS, other=0)


@triton.jit
def multiply_by_experts(
    inputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,  # these four are None unless the weights are quantized
    row_scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    biases: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_TILE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    SWIGLU: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ELEMENT: tl.constexpr = None,
    GROUP_SIZE: tl.constexpr = None,
    NUM_GROUPS: tl.constexpr = None,
    RUN: tl.constexpr = None,
) -> None:
    """With SWIGLU, an expert's first WIDTH outputs are gates, and as many more follow."""
    program, column_tiles = tl.program_id(0), (WIDTH + COLUMNS - 1) // COLUMNS
    row_tiles = tl.num_programs(0) // column_tiles
    tile, column_tile = tl.swizzle2d(
        program // column_tiles, program % column_tiles, row_tiles, column_tiles, NEIGHBOURING_TILES
    )
    expert, first, end = _find_tile(counts, tile, EXPERTS, EXPERTS_TILE, ROWS)
    if expert >= EXPERTS:
        return
    places, columns = first + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = (places < end)[:, None], (columns < WIDTH)[None, :]
    pairs = tl.load(order + places, mask=places < end, other=0).to(tl.int64)
    depths = tl.arange(0, STEP)
    inputs += (pairs // PAIRS_PER_ROW)[:, None] * DEPTH + depths[None, :]
    if scales is None:
        weights += expert.to(tl.int64) * expert_stride + depths[:, None] * depth_stride
        weights += columns[None, :] * column_stride
    else:
        packed_rows = expert.to(tl.int64) * (2 * WIDTH if SWIGLU else WIDTH) + tl.minimum(columns, WIDTH - 1)
        if groups is not None:
            groups += expert * DEPTH

    total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, DEPTH, STEP):
        in_depth = depths < DEPTH - done
        rows = tl.load(inputs + done, mask=is_row & in_depth[None, :], other=0.0)
        for half in tl.static_range(2 if SWIGLU else 1):
            if scales is None:
                block_places = weights + done * depth_stride + half * WIDTH * column_stride
                block = tl.load(block_places, mask=in_depth[:, None] & is_column, other=0.0)
            else:
                half_rows = packed_rows + half * WIDTH
                block = load_weights(
                    weights,
                    scales,
                    row_scales,
                    zeros,
                    groups,
                    half_rows,
                    done,
                    ELEMENT,
                    GROUP_SIZE,
                    NUM_GROUPS,
                    RUN,
                    DEPTH,
                    STEP,
                )
                block = tl.trans(block.to(rows.dtype))
            if half:
                up = tl.dot(rows, block, up, input_precision="ieee")
            else:
                total = tl.dot(rows, block, total, input_precision="ieee")
    if biases is not None:
        biases += expert * (2 * WIDTH if SWIGLU else WIDTH)
        total += tl.load(biases + columns[None, :], mask=is_column, other=0.0).to(tl.float32)
        if SWIGLU:
            up += tl.load(biases + WIDTH + columns[None, :], mask=is_column, other=0.0).to(tl.float32)
    if SWIGLU:
        total = total * tl.sigmoid(total) * up
    tl.store(out + pairs[:, None] * WIDTH + columns[None, :], total, mask=is_row & is_column)


@triton.jit
def sum_pairs(
    outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        output = tl.load(outputs + pair * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        total += tl.load(weights + pair).to(tl.float32) * output.to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)

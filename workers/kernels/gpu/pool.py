"""Reads and writes the rows of the paged KV cache. cachelib/quantization.py defines their quantized form.

A tile's columns are a row's features, padded to a power of two. For a quantized row they are in the order
[group, byte of the group, code in the byte], with the first two padded: `features_of` says which is which.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from cachelib.layout import BLOCK_SIZE
from cachelib.quantization import RowQuantizer
from cachelib.storage import Slots
from workers.kernels.gpu.hadamard import hadamard

MIN_TILE = 16  # that a matmul takes

BLOCK = tl.constexpr(BLOCK_SIZE)
MIN_STEP = tl.constexpr(1e-30)
STORED_FEATURES = 2048  # by one program


class RowFormat(NamedTuple):
    """Of one head's keys, or its values. Kernels are compiled for it."""

    dim: int
    width: int  # of a stored row, in the pool's elements
    tile: int
    bits: int = 0  # 0 if not quantized, and then the rest is unused
    rotation: int = 0
    group: int = 0
    groups_tile: int = 0
    bytes_tile: int = 0  # of a group


@cache
def _row_format(dim: int, quantizer: RowQuantizer | None) -> RowFormat:
    if quantizer is None:
        return RowFormat(dim, dim, max(triton.next_power_of_2(dim), MIN_TILE))
    groups_tile = triton.next_power_of_2(dim // quantizer.group)
    group_tile = max(triton.next_power_of_2(quantizer.group), MIN_TILE)
    return RowFormat(
        dim,
        quantizer.row_bytes,
        groups_tile * group_tile,
        quantizer.bits,
        rotation=quantizer.rotation_size,
        group=quantizer.group,
        groups_tile=groups_tile,
        bytes_tile=group_tile * quantizer.bits // 8,
    )


def row_format(slots: Slots) -> RowFormat:
    return _row_format(slots.quantizer.dim if slots.quantizer else slots.rows.shape[-1], slots.quantizer)


@triton.jit
def features_of(FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[1, tile] twice: each column's feature, and whether it has one."""
    columns = tl.arange(0, FORMAT.tile)[None, :]
    if FORMAT.bits:
        GROUP_TILE: tl.constexpr = FORMAT.tile // FORMAT.groups_tile
        groups, within = columns // GROUP_TILE, columns % GROUP_TILE
        is_real = (groups < FORMAT.dim // FORMAT.group) & (within < FORMAT.group)
        if FORMAT.bits == 4:
            within = within // 2 + within % 2 * (FORMAT.group // 2)
        features = groups * FORMAT.group + within
    else:
        features, is_real = columns, columns < FORMAT.dim
    return features, is_real


@triton.jit
def _quantized_places(rows: tl.tensor, is_row: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Pointers and masks: to the codes, [rows, groups, bytes], and to the steps, [rows, groups, 1]."""
    GROUP_BYTES: tl.constexpr = FORMAT.group * FORMAT.bits // 8
    groups, within = tl.arange(0, FORMAT.groups_tile)[None, :, None], tl.arange(0, FORMAT.bytes_tile)[None, None, :]
    is_group = is_row[:, None, None] & (groups < FORMAT.dim // FORMAT.group)
    codes = rows[:, None, None] + (groups * GROUP_BYTES + within)
    steps = (rows[:, None, None] + (FORMAT.dim * FORMAT.bits // 8 + groups * 4)).to(tl.pointer_type(tl.uint16))
    return codes, is_group & (within < GROUP_BYTES), steps, is_group


@triton.jit
def _from_bfloat16_bits(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _to_bfloat16_bits(values: tl.tensor) -> tl.tensor:
    """To the nearest, and ties to even."""
    bits = values.to(tl.uint32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)


@triton.jit
def round_to_integer(values: tl.tensor) -> tl.tensor:
    """Ties go to even, as in torch: a float32 of this size has no bits for a fraction."""
    return (values + 12582912.0) - 12582912.0


@triton.jit
def read_rows(rows: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From [rows] pointers to [rows, tile] values. Quantized ones stay rotated."""
    if FORMAT.bits:
        code_places, is_code, step_places, is_group = _quantized_places(
            rows, tl.full(rows.shape, True, tl.int1), FORMAT
        )
        codes = tl.load(code_places, mask=is_code, other=0)
        if FORMAT.bits == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        step = _from_bfloat16_bits(tl.load(step_places, mask=is_group, other=0))
        lowest = _from_bfloat16_bits(tl.load(step_places + 1, mask=is_group, other=0))
        values = tl.reshape(tl.fma(codes.to(tl.float32), step, lowest), [rows.shape[0], FORMAT.tile])
    else:
        features, is_feature = features_of(FORMAT)
        values = tl.load(rows[:, None] + features, mask=is_feature, other=0.0)
    return values


@triton.jit
def _quantize_rows(rows: tl.tensor, is_row: tl.tensor, values: tl.tensor, FORMAT: tl.constexpr) -> None:
    """The arithmetic of `RowQuantizer.quantize`."""
    TOP: tl.constexpr = (1 << FORMAT.bits) - 1
    GROUP_TILE: tl.constexpr = FORMAT.tile // FORMAT.groups_tile
    features, is_feature = features_of(FORMAT)
    order = tl.broadcast_to(tl.where(is_feature, features, 0), values.shape)
    groups = tl.gather(hadamard(values.to(tl.float32), FORMAT.rotation), order, 1)
    groups = tl.reshape(groups, [rows.shape[0], FORMAT.groups_tile, GROUP_TILE])
    is_member = tl.arange(0, GROUP_TILE)[None, None, :] < FORMAT.group

    lowest = tl.min(tl.where(is_member, groups, float("inf")), 2, keep_dims=True)
    highest = tl.max(tl.where(is_member, groups, float("-inf")), 2, keep_dims=True)
    step = tl.maximum((highest - lowest) / TOP, MIN_STEP)
    if FORMAT.bits == 4:
        groups = tl.where(is_member, groups, 0.0)
        first_codes = tl.where(is_member, round_to_integer((groups - lowest) / step), 0.0)
        middle = tl.sum(first_codes, 2, keep_dims=True) / FORMAT.group
        centred = tl.where(is_member, first_codes - middle, 0.0)
        spread = tl.maximum(tl.sum(centred * centred, 2, keep_dims=True), 1.0)
        slope = tl.sum(centred * groups, 2, keep_dims=True) / spread
        step, lowest = tl.maximum(slope, MIN_STEP), tl.sum(groups, 2, keep_dims=True) / FORMAT.group - slope * middle
    step_bits, lowest_bits = _to_bfloat16_bits(step), _to_bfloat16_bits(lowest)
    levels = (groups - _from_bfloat16_bits(lowest_bits)) / _from_bfloat16_bits(step_bits)
    codes = round_to_integer(tl.minimum(tl.maximum(levels, 0.0), TOP)).to(tl.uint8)
    if FORMAT.bits == 4:
        low, high = tl.split(tl.reshape(codes, [rows.shape[0], FORMAT.groups_tile, FORMAT.bytes_tile, 2]))
        codes = low | (high << 4)

    code_places, is_code, step_places, is_group = _quantized_places(rows, is_row, FORMAT)
    tl.store(code_places, codes, mask=is_code)
    tl.store(step_places, step_bits, mask=is_group)
    tl.store(step_places + 1, lowest_bits, mask=is_group)


@triton.jit
def heads_of(
    program: tl.tensor, num_tokens: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A program's share of all tokens' heads. [ROWS] three times: the token, the head, and whether there is one."""
    rows = program * ROWS + tl.arange(0, ROWS)
    return (rows // HEADS).to(tl.int64), rows % HEADS, rows // HEADS < num_tokens


@triton.jit
def write_rows(
    pool: tl.tensor,
    page_stride: tl.tensor,
    slots: tl.tensor,  # [rows]; negative for one that is not stored
    heads: tl.tensor,
    values: tl.tensor,  # [rows, tile], with the features in order
    FORMAT: tl.constexpr,
) -> None:
    rows = pool + (slots // BLOCK).to(tl.int64) * page_stride + (heads * BLOCK + slots % BLOCK) * FORMAT.width
    if FORMAT.bits:
        _quantize_rows(rows, slots >= 0, values, FORMAT)
    else:
        features, is_feature = features_of(FORMAT)
        tl.store(rows[:, None] + features, values, mask=(slots >= 0)[:, None] & is_feature)


@triton.jit(do_not_specialize=["num_tokens"])
def store_heads(
    pool: tl.tensor,
    page_stride: tl.tensor,
    slots: tl.tensor,
    new: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    num_tokens: tl.tensor,
    KV_HEADS: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: groups of ROWS heads."""
    tokens, heads, is_row = heads_of(tl.program_id(0), num_tokens, KV_HEADS, ROWS)
    rows, features = new + tokens * token_stride + heads.to(tl.int64) * head_stride, tl.arange(0, FORMAT.tile)[None, :]
    values = tl.load(rows[:, None] + features, mask=is_row[:, None] & (features < FORMAT.dim), other=0.0)
    write_rows(pool, page_stride, tl.load(slots + tokens, mask=is_row, other=-1), heads, values, FORMAT)


def store(target: Slots, slots: torch.Tensor, new: torch.Tensor) -> None:
    """`new` is [num_kv_heads, slots, dim], with unit stride along the last."""
    form = row_format(target)
    rows = STORED_FEATURES // form.tile
    store_heads[(triton.cdiv(len(slots) * len(new), rows),)](
        target.rows,
        target.rows.stride(0),
        slots,
        new,
        new.stride(0),
        new.stride(1),
        len(slots),
        KV_HEADS=len(new),
        FORMAT=form,
        ROWS=rows,
    )

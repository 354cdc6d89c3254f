"""How a stored row of the pool maps to the columns of a tile.

The columns are the row's features, padded to a power of two. For a packed row they are in the order
[group, byte of the group, code in the byte], with the first two padded: `features_of` says which is which.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from cachelib.quantization import LARGEST_ROTATION, Packing
from cachelib.storage import Slots

MIN_TILE = 16  # that a matrix product takes


class RowFormat(NamedTuple):
    """Of one head's keys, or its values. Kernels are compiled for it."""

    dim: int
    width: int  # of a stored row, in the pool's elements
    tile: int
    bits: int = 0  # 0 if not packed, and then the rest is unused
    rotation: int = 0
    group: int = 0
    groups_tile: int = 0
    bytes_tile: int = 0  # of a group


@cache
def _row_format(dim: int, packing: Packing | None) -> RowFormat:
    if packing is None:
        return RowFormat(dim, dim, max(triton.next_power_of_2(dim), MIN_TILE))
    groups_tile = triton.next_power_of_2(dim // packing.group)
    group_tile = max(triton.next_power_of_2(packing.group), MIN_TILE)
    return RowFormat(
        dim,
        packing.row_bytes,
        groups_tile * group_tile,
        packing.bits,
        rotation=min(dim & -dim, LARGEST_ROTATION),
        group=packing.group,
        groups_tile=groups_tile,
        bytes_tile=group_tile * packing.bits // 8,
    )


def row_format(slots: Slots) -> RowFormat:
    return _row_format(slots.packing.dim if slots.packing else slots.rows.shape[-1], slots.packing)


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

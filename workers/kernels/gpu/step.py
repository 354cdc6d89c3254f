"""Launches `paged.py` for one step. No layer waits for the device, or loops over sequences."""

from itertools import accumulate

import torch
import triton

from cachelib.storage import LayerPool, Slots
from workers.kernels.gpu import paged
from workers.kernels.gpu.tasks import NARROW_QUERIES, Room
from workers.kernels.interface import AttentionLayer
from workers.kernels.plan import Tiling

SMALLEST_TILE = 16  # that a matrix product takes
WIDE_ROWS = 64
STORED_TOKENS = 32
TILE_BYTES = 16 << 10  # of keys: with values, queries and pipelining, this fits every card's shared memory


class TritonStep:
    def __init__(self, packed: torch.Tensor, room: Room) -> None:
        """The launches depend on `room` alone, and read `packed` (see `Tasks.packed`) when they run."""
        pieces = packed.tensor_split(list(accumulate(room.lengths)))
        self._positions, self._slots, narrow, wide, self._partials, self._partial_starts, self._tables = pieces
        self._num_partials, self._num_slots = room.partials, room.slots
        launches = (
            (narrow, room.narrow, NARROW_QUERIES, SMALLEST_TILE),
            (wide, room.wide, Tiling().span_queries, WIDE_ROWS),
        )
        self._launches = [launch for launch in launches if launch[1]]

    def __call__(
        self, layer: AttentionLayer, pool: LayerPool, query: torch.Tensor, new: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        with torch.cuda.device_of(query):  # Triton launches on the current device
            return self._attend(layer, pool, query, new)

    def _attend(
        self, layer: AttentionLayer, pool: LayerPool, query: torch.Tensor, new: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        for slots, heads in zip((pool.keys, pool.values), new or (), strict=False):
            self._store(slots, heads)
        # Packed rows are read as stored, so the query is rotated like the keys, and the output back.
        key_packing, value_packing, dtype = pool.keys.packing, pool.values.packing, query.dtype
        query = _dense_rows(key_packing.rotate(query).to(dtype) if key_packing else query)
        shape, num_queries = layer.shape, query.shape[1]
        partial_out = query.new_empty((self._num_partials, layer.heads, shape.value_dim), dtype=torch.float32)
        partial_log_total = partial_out.new_empty(partial_out.shape[:2])
        sharing, key_tile, value_tile = layer.heads // shape.key_heads, _tile(shape.key_dim), _tile(shape.value_dim)
        most_rows = min(max(TILE_BYTES // (max(key_tile, value_tile) * dtype.itemsize), SMALLEST_TILE), WIDE_ROWS)
        for tasks, count, longest, rows in self._launches:
            paged.attend[count, shape.key_heads, triton.cdiv(longest * sharing, min(rows, most_rows))](
                tasks,
                self._tables,
                self._positions,
                query,
                *query.stride()[:2],
                pool.keys.rows,
                pool.values.rows,
                pool.keys.rows.stride(0),
                layer.bias,
                partial_out,
                partial_log_total,
                layer.scale,
                HEADS=layer.heads,
                SHARING=sharing,
                WINDOW=layer.window or 0,
                SOFTCAP=layer.softcap or 0,
                BIAS_LENGTH=0 if layer.bias is None else layer.bias.shape[1],
                BITS=key_packing.bits if key_packing else 0,
                KEY_DIM=shape.key_dim,
                KEY_TILE=key_tile,
                KEY_GROUP=key_packing.group if key_packing else 0,
                VALUE_DIM=shape.value_dim,
                VALUE_TILE=value_tile,
                VALUE_GROUP=value_packing.group if value_packing else 0,
                ROWS=min(rows, most_rows),
                KEYS=most_rows,
                num_stages=2,
            )
        out = query.new_empty(num_queries, layer.heads, shape.value_dim)
        paged.merge[(num_queries,)](
            self._partials,
            self._partial_starts,
            partial_out,
            partial_log_total,
            layer.sinks,
            out,
            HAS_SINKS=layer.sinks is not None,
            HEADS=layer.heads,
            HEADS_TILE=triton.next_power_of_2(layer.heads),
            VALUE_DIM=shape.value_dim,
            VALUE_TILE=value_tile,
        )
        return value_packing.rotate(out).to(dtype) if value_packing else out

    def _store(self, slots: Slots, new: torch.Tensor) -> None:
        """`new` is [key_heads, slots, dim]."""
        new = _dense_rows(slots.packing.pack(new) if slots.packing else new.to(slots.dtype))
        paged.store_rows[triton.cdiv(self._num_slots, STORED_TOKENS), len(new)](
            slots.rows,
            slots.rows.stride(0),
            self._slots,
            new,
            *new.stride()[:2],
            self._num_slots,
            WIDTH=new.shape[2],
            WIDTH_TILE=_tile(new.shape[2]),
            TOKENS=STORED_TOKENS,
        )


def _tile(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), SMALLEST_TILE)


def _dense_rows(heads: torch.Tensor) -> torch.Tensor:
    return heads if heads.stride(2) == 1 else heads.contiguous()

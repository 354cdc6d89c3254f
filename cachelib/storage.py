"""The memory behind the KV cache's pages, and each layer's view of it."""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cachelib import int16
from cachelib.layout import BLOCK_SIZE, STATE_UNIT_BYTES, CacheLayout
from cachelib.quantization import RowQuantizer
from cachelib.transfer import upload

MAX_COPY_BYTES = 16 << 20  # of scratch memory


@dataclass(frozen=True)
class Slots:
    """One layer's keys, or its values, in every page."""

    rows: torch.Tensor  # [pages, num_kv_heads, BLOCK_SIZE, dim], or [..., row_bytes] if quantized
    quantizer: RowQuantizer | None
    dtype: torch.dtype

    def write(self, pages: torch.Tensor, offsets: torch.Tensor, new: torch.Tensor) -> None:
        """`new` is [tokens, num_kv_heads, dim]."""
        self.rows[pages, :, offsets] = self.quantizer.quantize(new) if self.quantizer else new.to(self.dtype)

    def read(self, pages: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """[*pages.shape, num_kv_heads, dim]"""
        rows = self.rows[pages, :, offsets]
        return self.quantizer.dequantize(rows).to(self.dtype) if self.quantizer else rows


@dataclass(frozen=True)
class Int16Slots(Slots):
    """`rows` has a block's bytes, which are not in the order of its tokens. See int16.py."""

    dim: int
    are_keys: bool

    def write(self, pages: torch.Tensor, offsets: torch.Tensor, new: torch.Tensor) -> None:
        codes, scales = int16.split_blocks(self.rows, are_keys=self.are_keys)
        new_codes, scales[pages, :, offsets] = int16.quantize(new, are_keys=self.are_keys)
        codes[pages, :, offsets // 2, offsets % 2] = new_codes.unflatten(-1, (-1, 2))

    def read(self, pages: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        codes, scales = int16.split_blocks(self.rows, are_keys=self.are_keys)
        return codes[pages, :, offsets // 2, offsets % 2].flatten(-2) * scales[pages, :, offsets, None]


@dataclass(frozen=True)
class LayerPool:
    keys: Slots
    values: Slots
    group: int  # which of a sequence's tables holds this layer's pages
    device: torch.device

    def write(self, pages: torch.Tensor, offsets: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Keys and values are [num_kv_heads, tokens, dim]."""
        self.keys.write(pages, offsets, keys.transpose(0, 1))
        self.values.write(pages, offsets, values.transpose(0, 1))


@dataclass(frozen=True)
class StatePool:
    """One device's pages, as its recurrent layers see them. A state is the units of some pages, end to end."""

    units: torch.Tensor  # float32 [pages * page_units, floats in a unit]
    page_units: int

    @classmethod
    def of(cls, slab: torch.Tensor) -> "StatePool":
        return cls(slab.view(-1, STATE_UNIT_BYTES).view(torch.float32), slab.shape[1] // STATE_UNIT_BYTES)

    @property
    def spare_page(self) -> int:
        """No sequence holds this page, so the padding rows of a fixed-size step may write to it."""
        return len(self.units) // self.page_units - 1

    def locate(self, pages: torch.Tensor) -> torch.Tensor:
        """[..., pages of a state] -> [..., units of a state], which are rows of `units`."""
        within = torch.arange(self.page_units, device=pages.device)
        return (pages.long()[..., None] * self.page_units + within).flatten(-2)


class PagedStorage:
    """Slots that a sequence has not written hold stale bytes: readers must mask them."""

    def __init__(self, layout: CacheLayout, num_pages: int, device: torch.device) -> None:
        """Layers on a device other than number 0 go to that device of the same type."""
        self.layout, self.num_pages = layout, num_pages
        self._slabs: dict[int, torch.Tensor] = {}
        self.states: dict[int, StatePool] = {}  # by device
        for number in sorted({0, *layout.state_devices, *(layer.device for layer in layout.layers)}):
            has_state = layout.state_units > 0 and number in layout.state_devices
            place = torch.device(device.type, number) if number else device
            slab = _allocate(num_pages + 1 if has_state else num_pages, layout.page_bytes, place)
            self._slabs[number] = slab[:num_pages]
            if has_state:
                self.states[number] = StatePool.of(slab)
        self.pages = self._slabs[0]
        pools = {}
        for number, group in enumerate(layout.groups):
            for on_device in layout.by_device(group.layers):
                free = self._slabs[layout.layers[on_device[0]].device]
                for index in on_device:
                    layer = layout.layers[index]
                    key_quantizer, value_quantizer = layout.quantizers(layer)
                    keys = self._slots(free, layer.num_kv_heads, layer.key_dim, key_quantizer, are_keys=True)
                    after_keys = free[:, keys.rows[0].nbytes :]
                    values = self._slots(after_keys, layer.num_kv_heads, layer.value_dim, value_quantizer)
                    pools[index] = LayerPool(keys, values, number, free.device)
                    free = free[:, layout.layer_bytes(index) :]
        self.layers = [pools[index] for index in range(len(layout.layers))]

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies in order, without waiting for a device. No target may be a later source."""
        pages_at_once = max(MAX_COPY_BYTES // self.layout.page_bytes, 1)
        for slab in self._slabs.values():
            pairs = upload([sources, targets], slab.device)
            words = slab.view(torch.int64)  # indexing moves an element at a time
            for some_sources, some_targets in pairs.split(pages_at_once, dim=1):
                words.index_copy_(0, some_targets, words.index_select(0, some_sources))

    def _slots(
        self, free: torch.Tensor, heads: int, dim: int, quantizer: RowQuantizer | None, *, are_keys: bool = False
    ) -> Slots:
        dtype = self.layout.dtype
        raw = free[:, : heads * BLOCK_SIZE * self.layout.row_bytes(dim, quantizer)]
        if self.layout.is_int16 and not quantizer:
            return Int16Slots(raw.unflatten(1, (heads, BLOCK_SIZE, -1)), None, dtype, dim, are_keys)
        return Slots((raw if quantizer else raw.view(dtype)).unflatten(1, (heads, BLOCK_SIZE, -1)), quantizer, dtype)


def _allocate(num_pages: int, page_bytes: int, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(num_pages, page_bytes, dtype=torch.uint8, device=device)
    return huge_pages(num_pages * page_bytes).view(num_pages, page_bytes)


def huge_pages(num_bytes: int) -> torch.Tensor:
    """Memory becomes resident only when first written; huge pages make that, and every read, cheaper."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(num_bytes, dtype=torch.uint8)
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)

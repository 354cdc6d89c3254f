"""How a model's KV cache and recurrent state are laid out in pages.

All state lives in equal pages of one pool, so one number says whether a sequence fits. A page
holds a block of 16 tokens for a group of layers, or a part of a recurrent state. A plain
transformer has one group, so there a page is a block. If a model is split over several devices,
each holds its own layers' part of every page, and sizes in bytes are those on one device.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import torch

from cachelib import int16
from cachelib.quantization import RowQuantizer, quantizers

BLOCK_SIZE = 16
ALIGNMENT = 64
STATE_UNIT_FLOATS = 256  # recurrent state is laid out in units of this size, which never cross a page boundary
STATE_UNIT_BYTES = 4 * STATE_UNIT_FLOATS
COST_OF_A_GROUP = 0.01  # as a share of memory: each group is one more table to plan at every step

# Full attention, sliding-window attention, and cross-attention to the encoder's output.
AttentionType = Literal["full", "window", "cross"]


def blocks_for(num_tokens: int) -> int:
    return _divide_up(num_tokens, BLOCK_SIZE)


def units_for(num_floats: int) -> int:
    return _divide_up(num_floats, STATE_UNIT_FLOATS)


@dataclass(frozen=True)
class LayerShape:
    num_kv_heads: int
    key_dim: int
    value_dim: int
    attention_type: AttentionType = "full"
    device: int = 0


@dataclass(frozen=True)
class Group:
    attention_type: AttentionType
    layers: tuple[int, ...]


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[LayerShape, ...]
    dtype: torch.dtype
    window: int = 0  # the most tokens that any "window" layer sees
    state_units: int = 0  # of float32 recurrent state, for one sequence, on the device that has most
    bits: int | None = None  # for each value of a quantized KV cache
    is_int16: bool = False  # keys and values are int16 codes, unless `bits` asks for fewer
    state_devices: tuple[int, ...] = (0,)  # those with recurrent layers
    has_bidirectional_images: bool = False  # an image's tokens attend to each other, so one step must run them all

    def quantizers(self, layer: LayerShape) -> tuple[RowQuantizer, RowQuantizer] | tuple[None, None]:
        return quantizers(self.bits, layer.key_dim, layer.value_dim) if self.bits else (None, None)

    def row_bytes(self, dim: int, quantizer: RowQuantizer | None) -> int:
        if quantizer:
            return quantizer.row_bytes
        return int16.row_bytes(dim) if self.is_int16 else dim * self.dtype.itemsize

    def layer_bytes(self, index: int) -> int:
        layer = self.layers[index]
        size = (
            layer.num_kv_heads
            * BLOCK_SIZE
            * sum(map(self.row_bytes, (layer.key_dim, layer.value_dim), self.quantizers(layer)))
        )
        return _divide_up(size, ALIGNMENT) * ALIGNMENT

    def by_device(self, layers: Iterable[int]) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        for index in layers:
            found.setdefault(self.layers[index].device, []).append(index)
        return list(found.values())

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        """The grouping that wastes least, in the order of `AttentionType`."""
        sizes = [self.layer_bytes(index) for index in range(len(self.layers))]
        page_sizes = sorted({size * count for size in set(sizes) for count in range(1, len(sizes) + 1)} | {sum(sizes)})

        def cost(groups: tuple[Group, ...]) -> float:
            return self._largest(groups) * len(groups) * (1 + COST_OF_A_GROUP * len(groups))

        return min((self._fill(size, sizes) for size in page_sizes), key=cost)

    @cached_property
    def page_bytes(self) -> int:
        if not self.state_units:
            return self._largest(self.groups)
        return (_divide_up(self._largest(self.groups), STATE_UNIT_BYTES) or self.state_units) * STATE_UNIT_BYTES

    @cached_property
    def state_pages(self) -> int:
        return _divide_up(self.state_units * STATE_UNIT_BYTES, self.page_bytes)

    @cached_property
    def pages_per_block(self) -> dict[AttentionType, int]:
        kinds = [group.attention_type for group in self.groups]
        return {kind: kinds.count(kind) for kind in get_args(AttentionType)}

    @cached_property
    def growth_pages(self) -> int:
        """The pages that a sequence takes when it starts a block."""
        return self.pages_per_block["full"] + self.pages_per_block["window"]

    def pages_for(self, num_tokens: int, encoder_length: int = 0, longest_run: int | None = None) -> int:
        """The most pages that a sequence holds while it grows to `num_tokens`, by `longest_run` at a time."""
        blocks, count = blocks_for(num_tokens), self.pages_per_block
        in_window = min(blocks, blocks_for(self.window + (longest_run or num_tokens)) + 1)
        attention = count["full"] * blocks + count["window"] * in_window + count["cross"] * blocks_for(encoder_length)
        return attention + 2 * self.state_pages  # a shared state is read while the next is written

    def _fill(self, page_bytes: int, sizes: list[int]) -> tuple[Group, ...]:
        groups: list[Group] = []
        for kind in get_args(AttentionType):
            members: dict[int, list[int]] = {}
            of_kind = [index for index, layer in enumerate(self.layers) if layer.attention_type == kind]
            for on_device in self.by_device(of_kind):
                number, room = -1, 0
                for index in on_device:
                    if sizes[index] > room:
                        number, room = number + 1, page_bytes
                    members.setdefault(number, []).append(index)
                    room -= sizes[index]
            groups += (Group(kind, tuple(layers)) for layers in members.values())
        return tuple(groups)

    def _largest(self, groups: tuple[Group, ...]) -> int:
        parts = (layers for group in groups for layers in self.by_device(group.layers))
        return max((sum(map(self.layer_bytes, layers)) for layers in parts), default=0)


def _divide_up(size: int, unit: int) -> int:
    return -(-size // unit)

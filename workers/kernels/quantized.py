"""A matrix of a quantized checkpoint, in the one layout that every format is read into, and its dequantization."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import torch
from torch.nn import functional

from workers.kernels import fp8

# int4 is stored plus 8, int8 in two's complement. fp4 is e2m1, and fp8 is e4m3.
Element = Literal["int4", "int8", "fp4", "fp8"]
BITS: dict[Element, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
DEQUANTIZED_VALUES = 1 << 18  # at a time on a CPU, so that the float32 scratch memory stays in its cache
DEQUANTIZED_VALUES_ON_GPU = 1 << 24


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A weight is (its code's value - its group's zero) * its group's scale, computed in float32.

    With `row_scales`, as in NVFP4, a group's scale is the e4m3 code in `scales` times its row's scale.
    The experts of a layer are one such matrix, with a first axis for the expert in every tensor.
    """

    codes: torch.Tensor  # uint8 [out, bytes]; of two codes in a byte, the earlier is the low half
    scales: torch.Tensor  # [out, groups]: floats, or in uint8 those codes or else the exponent bits of a float32
    zeros: torch.Tensor | None  # int8 [out, groups]
    groups: torch.Tensor | None  # int32 [in]: each input's group, if they are not in order ("act-order")
    element: Element
    in_features: int
    group_size: int
    dtype: torch.dtype  # that it is dequantized to
    row_scales: torch.Tensor | None = None  # float32 [out]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.in_features

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def tensors(self) -> dict[str, torch.Tensor | None]:
        """In the order in which the Triton kernels take them."""
        return {name: getattr(self, name) for name in ("codes", "scales", "row_scales", "zeros", "groups")}

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind differ only in their values and their number of rows."""
        dtypes = tuple(None if tensor is None else tensor.dtype for tensor in self.tensors.values())
        return self.element, self.in_features, self.group_size, dtypes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice) -> "QuantizedMatrix":
        """A view of some rows, or of some experts."""
        part = self._map(lambda tensor: tensor[index])
        return replace(part, groups=self.groups) if self.codes.ndim == 2 else part

    def to(self, device: torch.device) -> "QuantizedMatrix":
        return self._map(lambda tensor: tensor.to(device).contiguous())

    def dequantize(self) -> torch.Tensor:
        out = self.codes.new_empty(self.shape, dtype=self.dtype)
        self._dequantize_into(out)
        return out

    def float_scales(self) -> torch.Tensor:
        if self.row_scales is not None:
            return _decode(self.scales, "fp8") * self.row_scales[..., None]
        if self.scales.dtype == torch.uint8:
            return (self.scales.int() << 23).view(torch.float32)
        return self.scales.float()

    def group_of_inputs(self) -> torch.Tensor:
        if self.groups is not None:
            return self.groups
        return torch.arange(self.in_features, dtype=torch.int32, device=self.device) // self.group_size

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedMatrix":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors.items() if tensor is not None}
        return replace(self, **changed)

    def _dequantize_into(self, out: torch.Tensor) -> None:
        if self.codes.ndim > 2:
            for expert in range(len(self)):
                self[expert]._dequantize_into(out[expert])
            return
        num_rows = max((DEQUANTIZED_VALUES if self.codes.is_cpu else DEQUANTIZED_VALUES_ON_GPU) // self.in_features, 1)
        for start in range(0, len(self), num_rows):
            rows = self[start : start + num_rows]
            values = _decode(rows.codes, self.element)[:, : self.in_features]
            if rows.zeros is not None:
                values -= self._by_input(rows.zeros.float())
            out[start : start + num_rows] = values.mul_(self._by_input(rows.float_scales()))

    def _by_input(self, by_group: torch.Tensor) -> torch.Tensor:
        if self.groups is not None:
            return by_group.gather(1, self.groups.long().expand(len(by_group), -1))
        return by_group[:, :, None].expand(-1, -1, self.group_size).flatten(1)[:, : self.in_features]


def can_concatenate(parts: Sequence[QuantizedMatrix]) -> bool:
    first = parts[0]
    if any(part.kind != first.kind for part in parts):
        return False
    return first.groups is None or all(torch.equal(part.group_of_inputs(), first.groups) for part in parts)


def concatenate(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """The rows of all, in order. Ask `can_concatenate` first."""
    return replace(_join(parts, torch.cat), groups=parts[0].groups)


def stack(experts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """They are of one kind and shape."""
    return _join(experts, torch.stack)


def _join(parts: Sequence[QuantizedMatrix], join: Callable[[list[torch.Tensor]], Any]) -> QuantizedMatrix:
    names = [name for name, tensor in parts[0].tensors.items() if tensor is not None]
    return replace(parts[0], **{name: join([getattr(part, name) for part in parts]) for name in names})


def group_order(matrix: QuantizedMatrix) -> torch.Tensor | None:
    """For act-order, the inputs sorted by group. None if they are in order, or if groups are not of one size."""
    if matrix.groups is None:
        return None
    groups, order = matrix.groups.sort(stable=True)
    return order if torch.equal(groups, replace(matrix, groups=None).group_of_inputs()) else None


def in_group_order(matrix: QuantizedMatrix, order: torch.Tensor) -> QuantizedMatrix:
    """The matrix for inputs in that `group_order`."""
    if BITS[matrix.element] == 8:
        return replace(matrix, codes=matrix.codes[:, order], groups=None)
    codes = functional.pad(split_bytes(matrix.codes)[:, order], (0, len(order) % 2))
    return replace(matrix, codes=codes[:, ::2] | codes[:, 1::2] << 4, groups=None)


def split_bytes(codes: torch.Tensor) -> torch.Tensor:
    """Each byte of the last axis becomes its low half and then its high half."""
    pairs = codes.to(torch.int16, memory_format=torch.contiguous_format)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def _decode(codes: torch.Tensor, element: Element) -> torch.Tensor:
    if element == "fp8":
        return codes.view(fp8.DTYPE).float()
    if element == "int8":
        return codes.view(torch.int8).float()
    if element == "int4":
        return split_bytes(codes).float().sub_(8)
    return _fp4_values(codes.device).index_select(0, split_bytes(codes).flatten().int()).view(len(codes), -1)


@cache
def _fp4_values(device: torch.device) -> torch.Tensor:
    """Kept, because a CUDA graph cannot record a copy from the host."""
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=device)
    return torch.cat([magnitudes, -magnitudes])

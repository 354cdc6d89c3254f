"""The format of a quantized KV cache.

Each token's vector for one head is rotated, and stored as a row of bytes: its codes, then a (step, lowest) pair in
bfloat16 for each group of features. A row depends on no other token, so it is quantized once, when
written; every later move is a copy of its bytes, scales included.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch

SCALE_BYTES = 4
LARGEST_ROTATION = 128


def quantizers(bits: int, key_dim: int, value_dim: int) -> tuple["RowQuantizer", "RowQuantizer"]:
    """Returns one for keys and one for values. With scales, int8 takes at most 8.5 bits a value and int4 5.25.

    Nearly all of int4's loss comes from the keys, so they get the small groups.
    """
    key_group = 64 if bits == 8 else 16 if key_dim <= value_dim else 32
    keys = RowQuantizer(bits, key_dim, _divisor(key_dim, key_group))
    return keys, RowQuantizer(bits, value_dim, _divisor(value_dim, 64))


@dataclass(frozen=True)
class RowQuantizer:
    bits: int
    dim: int
    group: int

    @property
    def code_bytes(self) -> int:
        return self.dim * self.bits // 8

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + SCALE_BYTES * (self.dim // self.group)

    @property
    def rotation_size(self) -> int:
        """The features that are rotated together: the largest power of two that divides `dim`, up to a limit."""
        return min(self.dim & -self.dim, LARGEST_ROTATION)

    def rotate(self, values: torch.Tensor) -> torch.Tensor:
        """A Hadamard rotation spreads outliers over all features, so that they do not set a whole group's step.

        It keeps dot products, and is its own inverse.
        """
        size = self.rotation_size
        return (values.float().reshape(-1, size) @ hadamard(size, values.device)).view(values.shape)

    def quantize(self, values: torch.Tensor) -> torch.Tensor:
        """[..., dim] to [..., row_bytes]"""
        groups, top = self.rotate(values).unflatten(-1, (-1, self.group)), 2**self.bits - 1
        lowest, highest = groups.aminmax(dim=-1, keepdim=True)
        step = ((highest - lowest) / top).clamp(min=1e-30)
        if self.bits == 4:  # with so few steps, a least-squares line through the codes beats the extremes
            codes, mean = ((groups - lowest) / step).round(), groups.mean(-1, keepdim=True)
            centred = codes - (middle := codes.mean(-1, keepdim=True))
            slope = (centred * groups).sum(-1, keepdim=True) / centred.square().sum(-1, keepdim=True).clamp(min=1)
            step, lowest = slope.clamp(min=1e-30), mean - slope * middle
        step, lowest = step.bfloat16(), lowest.bfloat16()
        codes = ((groups - lowest) / step).round().clamp(0, top).to(torch.uint8)
        if self.bits == 4:  # a group's first half in the low bits, its second in the high
            low, high = codes.chunk(2, dim=-1)
            codes = low | (high << 4)
        scales = torch.cat([step, lowest], dim=-1).flatten(-2).contiguous().view(torch.uint8)
        return torch.cat([codes.flatten(-2), scales], dim=-1)

    def dequantize(self, rows: torch.Tensor) -> torch.Tensor:
        """[..., row_bytes] to float32 [..., dim]"""
        scales = rows[..., self.code_bytes :].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
        step, lowest = scales.float().unflatten(-1, (-1, 2)).split(1, dim=-1)
        codes = rows[..., : self.code_bytes].unflatten(-1, (self.dim // self.group, -1))
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=-1)
        return self.rotate(torch.addcmul(lowest, codes.float(), step).flatten(-2))


def _divisor(dim: int, smallest: int) -> int:
    return next((size for size in range(smallest, dim, 2) if dim % size == 0), dim)


@cache
def hadamard(size: int, device: torch.device) -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(size)).to(device)

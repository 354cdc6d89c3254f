"""The packed form of keys and values.

Each token's vector for one head is a row of bytes: its codes, then a (step, lowest) pair in
bfloat16 for each group of features. A row depends on no other token, so it is quantized once, when
written; every later move is a copy of its bytes, scales included.
"""

from dataclasses import dataclass

import torch

# Four bytes of scales for this many codes: 8.5 bits a value with int8, and 5 with int4.
SMALLEST_GROUP = {8: 64, 4: 32}
SCALE_BYTES = 4


@dataclass(frozen=True)
class Packing:
    bits: int
    dim: int

    @property
    def group(self) -> int:
        sizes = range(SMALLEST_GROUP[self.bits], self.dim, 2)
        return next((size for size in sizes if self.dim % size == 0), self.dim)

    @property
    def code_bytes(self) -> int:
        return self.dim * self.bits // 8

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + SCALE_BYTES * (self.dim // self.group)

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        """[..., dim] to [..., row_bytes]"""
        groups, top = values.float().unflatten(-1, (-1, self.group)), 2**self.bits - 1
        lowest, highest = groups.aminmax(dim=-1, keepdim=True)
        # Nudged outwards by bfloat16's rounding, so that the stored range holds every value.
        lowest = (lowest - lowest.abs() / 256).bfloat16()
        step = ((highest - lowest) * (257 / 256 / top)).clamp(min=1e-30).bfloat16()
        codes = ((groups - lowest) / step).round().clamp(0, top).to(torch.uint8)
        if self.bits == 4:  # a group's first half in the low bits, its second in the high
            low, high = codes.chunk(2, dim=-1)
            codes = low | (high << 4)
        scales = torch.cat([step, lowest], dim=-1).flatten(-2).contiguous().view(torch.uint8)
        return torch.cat([codes.flatten(-2), scales], dim=-1)

    def unpack(self, rows: torch.Tensor) -> torch.Tensor:
        """[..., row_bytes] to float32 [..., dim]"""
        scales = rows[..., self.code_bytes :].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
        step, lowest = scales.float().unflatten(-1, (-1, 2)).split(1, dim=-1)
        codes = rows[..., : self.code_bytes].unflatten(-1, (self.dim // self.group, -1))
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=-1)
        values: torch.Tensor = torch.addcmul(lowest, codes.float(), step)
        return values.flatten(-2)

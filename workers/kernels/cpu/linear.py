"""Packs weights for `linear.c`, and calls it."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import nn

from workers.kernels.cpu.library import address


class _Weights(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias")),
        *((name, c_int64) for name in ("num_panels", "depth", "width", "halved", "gated")),
    )


Affine = tuple[torch.Tensor, torch.Tensor | None]  # weight [out, in] and bias [out]


class PackedLinear(nn.Module):
    """`linear(x)`, or `silu(gate(x)) * linear(x)` in one product if a gate is given."""

    def __init__(self, library: ctypes.CDLL, linear: Affine, gate: Affine | None = None) -> None:
        super().__init__()
        self._library = library
        self.out_features, self.in_features = linear[0].shape
        self.weight = torch.empty(0)  # some modeling code asks a layer's weight for its dtype
        parts = [linear] if gate is None else [gate, linear]
        lanes = library.vector_lanes()

        weights = [weight.detach() for weight, _ in parts]
        halved = all(map(_fits_bfloat16, weights))
        if halved:  # [panels, depth, lanes, 2]: little-endian words, the first column in the low half
            panels = _panels([weight.bfloat16() for weight in weights], lanes).permute(0, 3, 2, 1)
        else:  # [panels, depth, 2, lanes]
            panels = _panels(weights, lanes).permute(0, 3, 1, 2)
        self._panels = panels.contiguous()

        self._bias = None
        if any(bias is not None for _, bias in parts):
            biases = [torch.zeros(self.out_features) if bias is None else bias.detach() for _, bias in parts]
            self._bias = _panels([bias[:, None] for bias in biases], lanes).contiguous()

        self._weights = _Weights(
            self._panels.data_ptr(),
            None if self._bias is None else address(self._bias),
            len(self._panels),
            self.in_features,
            self.out_features,
            halved,
            gate is not None,
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        *leading, depth = inputs.shape
        if depth != self.in_features:
            raise ValueError(f"expected {self.in_features} features, got {depth}")
        inputs = inputs.contiguous()
        out = inputs.new_empty(*leading, self.out_features)
        rows = inputs.numel() // depth
        if rows and self._library.linear(
            ctypes.byref(self._weights), address(inputs), address(out), rows, torch.get_num_threads()
        ):
            raise MemoryError("no memory for a matrix product")
        return out


def _fits_bfloat16(weight: torch.Tensor) -> bool:
    return all(torch.equal(rows, rows.bfloat16().float()) for rows in weight.split(1024))


def _panels(matrices: list[torch.Tensor], lanes: int) -> torch.Tensor:
    """[panels, 2, lanes, depth]: two neighbouring runs of one matrix's rows, or one run of each of two."""
    run = 2 * lanes // len(matrices)
    spare = -len(matrices[0]) % run
    padded = [nn.functional.pad(matrix, (0, 0, 0, spare)) if spare else matrix for matrix in matrices]
    runs = [matrix.unflatten(0, (-1, run // lanes, lanes)) for matrix in padded]
    return runs[0] if len(runs) == 1 else torch.cat(runs, dim=1)

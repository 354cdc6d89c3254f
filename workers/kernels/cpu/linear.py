"""Packs weights for `linear.c`, and calls it."""

import copy
import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import nn

from workers.kernels.cpu.library import address
from workers.kernels.int8 import Affine, Int8Linear, affine_of

FLOAT32, BFLOAT16, INT8 = range(3)
Layer = Affine | Int8Linear


class _Weights(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias", "scales", "code_sums")),
        *((name, c_int64) for name in ("num_panels", "features", "depth", "width", "format", "gated")),
    )


class PackedLinear(nn.Module):
    """`linear(x)`, or `silu(gate(x)) * linear(x)` in one product if a gate is given."""

    def __init__(self, library: ctypes.CDLL, linear: Layer, gate: Layer | None = None) -> None:
        super().__init__()
        self._library = library
        self.weight = torch.empty(0)  # some modeling code asks a layer's weight for its dtype
        parts, lanes = [linear] if gate is None else [gate, linear], library.vector_lanes()

        def by_panel(columns: list[torch.Tensor]) -> torch.Tensor:
            return _panels([each.detach()[:, None] for each in columns], lanes).contiguous()

        scales = code_sums = None
        if quantized := [part for part in parts if isinstance(part, Int8Linear)]:
            self.out_features, self.in_features = quantized[0].out_features, quantized[0].in_features
            codes, biases = [part.codes[: self.out_features] for part in quantized], [part.bias for part in quantized]
            stored, panels = INT8, _panels([each.view(torch.int32) for each in codes], lanes).permute(0, 3, 1, 2)
            scales = by_panel([part.scales for part in quantized])
            code_sums = by_panel([each.sum(1, dtype=torch.int32) for each in codes])
        else:
            affines = [part for part in parts if isinstance(part, tuple)]
            weights, biases = [weight.detach() for weight, _ in affines], [bias for _, bias in affines]
            self.out_features, self.in_features = weights[0].shape
            stored, panels = _float_panels(weights, lanes)
        bias = None
        if any(each is not None for each in biases):
            bias = by_panel([torch.zeros(self.out_features) if each is None else each for each in biases])

        self._arrays = panels.contiguous(), bias, scales, code_sums  # held here because C keeps only their addresses
        addresses = (None if array is None else array.data_ptr() for array in self._arrays)
        sizes = len(panels), self.in_features, panels.shape[1], self.out_features
        self._weights = _Weights(*addresses, *sizes, stored, gate is not None)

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


def layer_of(module: nn.Module | None) -> Layer | None:
    return module if isinstance(module, Int8Linear) else affine_of(module)


def joined(layers: list[Layer]) -> Layer:
    """One layer whose outputs are those of all."""
    if quantized := [layer for layer in layers if isinstance(layer, Int8Linear)]:
        whole = copy.copy(quantized[0])
        whole.codes = torch.cat([layer.codes[: layer.out_features] for layer in quantized])
        whole.scales, whole.out_features = torch.cat([layer.scales for layer in quantized]), len(whole.codes)
        whole.bias = _joined_biases([(layer.scales, layer.bias) for layer in quantized])
        return whole
    affines = [layer for layer in layers if isinstance(layer, tuple)]
    return torch.cat([weight for weight, _ in affines]), _joined_biases(affines)


def _joined_biases(affines: list[Affine]) -> torch.Tensor | None:
    if all(bias is None for _, bias in affines):
        return None
    return torch.cat([torch.zeros(len(weight)) if bias is None else bias for weight, bias in affines])


def _float_panels(weights: list[torch.Tensor], lanes: int) -> tuple[int, torch.Tensor]:
    if all(map(_fits_bfloat16, weights)):  # [panels, depth, lanes, 2]: little-endian words, the first column low
        return BFLOAT16, _panels([weight.bfloat16() for weight in weights], lanes).permute(0, 3, 2, 1)
    return FLOAT32, _panels(weights, lanes).permute(0, 3, 1, 2)  # [panels, depth, 2, lanes]


def _fits_bfloat16(weight: torch.Tensor) -> bool:
    return all(torch.equal(rows, rows.bfloat16().float()) for rows in weight.split(1024))


def _panels(matrices: list[torch.Tensor], lanes: int) -> torch.Tensor:
    """[panels, 2, lanes, depth]: two neighbouring runs of one matrix's rows, or one run of each of two."""
    run = 2 * lanes // len(matrices)
    spare = -len(matrices[0]) % run
    padded = [nn.functional.pad(matrix, (0, 0, 0, spare)) if spare else matrix for matrix in matrices]
    runs = [matrix.unflatten(0, (-1, run // lanes, lanes)) for matrix in padded]
    return runs[0] if len(runs) == 1 else torch.cat(runs, dim=1)

"""Packs weights for `linear.c`, and calls it."""

import ctypes
from ctypes import byref, c_int64, c_void_p
from math import ceil
from typing import assert_never

import torch
from torch import nn

from cachelib.arrays import Ints
from workers.kernels.cpu.arena import WEIGHTS
from workers.kernels.cpu.library import address, dense_address
from workers.kernels.interface import Activation
from workers.kernels.linear import CheckpointWeights, FloatWeights, Fp8Weights, Int8Weights, LinearWeights, join
from workers.kernels.quantized import Element, QuantizedMatrix

FLOAT32, BFLOAT16, INT8, FP8, INT16 = range(5)
QUANTIZED_VALUES = 1 << 17  # at a time, so that the float32 copy stays in the CPU's cache
ACTIVATIONS: tuple[Activation | None, ...] = (None, "silu", "gelu", "gelu_tanh")  # as numbered in activations.h
ELEMENTS: tuple[Element | None, ...] = (None, "int4", "int8", "fp4", "fp8")  # as numbered in dequantize.h


class _Checkpoint(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("element", "num_groups")),
        *((name, c_void_p) for name in ("codes", "zeros", "scale_codes", "scales", "groups")),
    )


class _Weights(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias", "scales", "code_sums")),
        *((name, c_int64) for name in ("num_panels", "features", "depth", "width", "format", "activation", "is_gated")),
        ("checkpoint", _Checkpoint),
    )


class PanelLinear:
    """With one part, its matmul and then any activation. With a gate and an up part: `activation(gate(x)) * up(x)`."""

    def __init__(
        self,
        library: ctypes.CDLL,
        parts: list[LinearWeights],
        activation: Activation | None = None,
        *,
        is_int16: bool = False,
    ) -> None:
        """`is_int16` applies to weights that would be multiplied in float32, unless they need that."""
        self._library = library
        self._in_features, self._out_features = parts[0].in_features, parts[0].out_features
        lanes, weights = library.vector_lanes(), join(parts)
        is_int16 = is_int16 and not weights.needs_float32

        def by_panel(values: torch.Tensor | None) -> torch.Tensor | None:
            """From [out] or [out, groups] to [panels, groups, 2, lanes]."""
            if values is None:
                return None
            return _panels(values.view(len(values), -1), len(parts), lanes).permute(0, 3, 1, 2).contiguous()

        checkpoint, scales, code_sums = _Checkpoint(), None, None
        match weights:
            case FloatWeights(values) if is_int16:
                weight_format, (codes, scales) = INT16, _quantize_to_int16(library, values.detach())
                panels = _prepack(codes, INT16, len(parts), lanes)
            case FloatWeights(values):
                weight_format = BFLOAT16 if _fits_bfloat16(values) else FLOAT32
                panels = _prepack(values.detach(), weight_format, len(parts), lanes)
            case Int8Weights(codes):
                weight_format, scales, code_sums = INT8, weights.scales, codes.sum(1, dtype=torch.int32)
                panels = _prepack(codes, INT8, len(parts), lanes)
            case Fp8Weights(codes):
                weight_format, scales, panels = FP8, weights.scales, _prepack(codes, FP8, len(parts), lanes)
            case CheckpointWeights(matrix):
                self._checkpoint_arrays = arrays = _prepack_checkpoint(matrix, len(parts), lanes)
                checkpoint = _Checkpoint(ELEMENTS.index(matrix.element), matrix.scales.shape[1], *_addresses(arrays))
                weight_format, panels = INT16 if is_int16 else FLOAT32, arrays[0]
            case _:
                assert_never(weights)
        depth = panels.shape[1]
        if checkpoint.element:
            depth = _int16_depth(self._in_features, lanes) if is_int16 else self._in_features
        bias = None if weights.bias is None else weights.bias.detach().float()
        # Held here because C keeps only their addresses.
        self._arrays = panels, by_panel(bias), by_panel(scales), by_panel(code_sums)
        sizes = len(panels), self._in_features, depth, self._out_features
        self.struct = _Weights(
            *_addresses(self._arrays), *sizes, weight_format, ACTIVATIONS.index(activation), len(parts) > 1, checkpoint
        )

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs, rows = inputs.contiguous(), inputs.shape[0]
        start = dense_address(inputs, rows, self._in_features)
        out = inputs.new_empty(rows, self._out_features)
        if self._library.linear(byref(self.struct), start, out.data_ptr(), rows, torch.get_num_threads()):
            raise MemoryError("no memory for a matmul")
        return out


class GroupedLinear:
    """Layers of one shape, each for some of the rows, in one call."""

    def __init__(self, library: ctypes.CDLL, layers: list[PanelLinear]) -> None:
        self._library, self._layers = library, layers  # held here because C keeps only their addresses
        self._structs = (_Weights * len(layers))(*(layer.struct for layer in layers))

    def __call__(self, inputs: torch.Tensor, counts: Ints, sources: Ints | None = None) -> torch.Tensor:
        """Each layer gives the next `counts` rows: for the same rows of `inputs`, or for those in `sources`."""
        first, rows = self._structs[0], int(counts.sum())
        start = dense_address(inputs, rows if sources is None else len(inputs), first.features)
        out = inputs.new_empty(rows, first.width)
        tables = counts.ctypes.data, len(self._layers), None if sources is None else sources.ctypes.data
        if self._library.grouped_linear(self._structs, *tables, start, out.data_ptr(), rows, torch.get_num_threads()):
            raise MemoryError("no memory for a matmul")
        return out


def _addresses(arrays: tuple[torch.Tensor | None, ...]) -> list[int | None]:
    return [None if array is None else array.data_ptr() for array in arrays]


def _int16_depth(features: int, lanes: int) -> int:
    """In words, and whole vectors of them."""
    return ceil(features / (2 * lanes)) * lanes


def _quantize_to_int16(library: ctypes.CDLL, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and the scales: [out, groups]."""
    num_rows, features = values.shape
    codes = torch.empty(num_rows, 2 * _int16_depth(features, library.vector_lanes()), dtype=torch.int16)
    scales = torch.empty(num_rows, ceil(features / library.int16_group_features()), dtype=torch.float32)
    for parts in zip(
        *(array.split(ceil(QUANTIZED_VALUES / features)) for array in (values, codes, scales)), strict=True
    ):
        rows = parts[0].float().contiguous()
        library.quantize_int16_weights(address(rows), *rows.shape, parts[1].data_ptr(), address(parts[2]))
    return codes, scales


def _prepack_checkpoint(
    matrix: QuantizedMatrix, num_parts: int, lanes: int
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The arrays of `_Checkpoint`."""

    def in_words(values: torch.Tensor) -> torch.Tensor:
        return _prepack(nn.functional.pad(values, (0, -values.shape[1] % 4)), INT8, num_parts, lanes)

    zeros = None if matrix.zeros is None else in_words(matrix.zeros)
    if matrix.row_scales is None:
        scale_codes, scales = None, matrix.float_scales()
    else:
        scale_codes, scales = in_words(matrix.scales), matrix.row_scales[:, None]
    scales = _prepack(scales, FLOAT32, num_parts, lanes)
    return in_words(matrix.codes), zeros, scale_codes, scales, matrix.group_of_inputs().clone()


def _fits_bfloat16(values: torch.Tensor) -> bool:
    return all(torch.equal(rows, rows.bfloat16().to(rows.dtype)) for rows in values.split(1024))


def _prepack(values: torch.Tensor, weight_format: int, num_parts: int, lanes: int) -> torch.Tensor:
    if weight_format in (BFLOAT16, FP8):  # [panels, depth, lanes, 2]: little-endian words, the first column low
        return WEIGHTS.copy(_panels(values.bfloat16(), num_parts, lanes).permute(0, 3, 2, 1))
    words = values.contiguous().view(torch.int32) if weight_format in (INT8, INT16) else values.float()
    return WEIGHTS.copy(_panels(words, num_parts, lanes).permute(0, 3, 1, 2))  # [panels, depth, 2, lanes]


def _panels(matrix: torch.Tensor, num_parts: int, lanes: int) -> torch.Tensor:
    """[panels, 2, lanes, depth]: two neighbouring runs of the matrix's rows, or one run of each of its halves."""
    parts = matrix.unflatten(0, (num_parts, -1))
    if spare := -parts.shape[1] % (2 * lanes // num_parts):
        parts = nn.functional.pad(parts, (0, 0, 0, spare))
    runs: torch.Tensor = parts.unflatten(1, (-1, 2 // num_parts, lanes))
    return runs.transpose(0, 1).flatten(1, 2)

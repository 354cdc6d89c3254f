"""Packs weights for `linear.c`, and calls it."""

import ctypes
from ctypes import byref, c_int64, c_void_p
from typing import assert_never

import torch
from torch import nn

from cachelib.arrays import Ints
from workers.kernels.cpu.library import dense_address
from workers.kernels.interface import Activation
from workers.kernels.linear import CheckpointWeights, FloatWeights, Fp8Weights, Int8Weights, LinearWeights, join
from workers.kernels.quantized import Element, QuantizedMatrix

FLOAT32, BFLOAT16, INT8, FP8 = range(4)
ACTIVATIONS: tuple[Activation | None, ...] = (None, "silu", "gelu", "gelu_tanh")  # as numbered in activations.h
ELEMENTS: tuple[Element | None, ...] = (None, "int4", "int8", "fp4", "fp8")  # as numbered in dequantize.h


class _Checkpoint(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("element", "num_groups")),
        *((name, c_void_p) for name in ("codes", "zeros", "scales", "groups")),
    )


class _Weights(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias", "scales", "code_sums")),
        *((name, c_int64) for name in ("num_panels", "features", "depth", "width", "format", "activation")),
        ("checkpoint", _Checkpoint),
    )


class PanelLinear:
    """With one part, its matmul. With a gate, an up part and an activation: `activation(gate(x)) * up(x)`."""

    def __init__(self, library: ctypes.CDLL, parts: list[LinearWeights], activation: Activation | None = None) -> None:
        self._library = library
        self._in_features, self._out_features = parts[0].in_features, parts[0].out_features
        lanes, weights = library.vector_lanes(), join(parts)

        def by_panel(vector: torch.Tensor | None) -> torch.Tensor | None:
            return None if vector is None else _panels(vector[:, None], len(parts), lanes).contiguous()

        checkpoint, scales, code_sums = _Checkpoint(), None, None
        match weights:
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
                weight_format, panels = FLOAT32, arrays[0]
            case _:
                assert_never(weights)
        depth = self._in_features if checkpoint.element else panels.shape[1]
        bias = None if weights.bias is None else weights.bias.detach().float()
        # Held here because C keeps only their addresses.
        self._arrays = panels, by_panel(bias), by_panel(scales), by_panel(code_sums)
        sizes = len(panels), self._in_features, depth, self._out_features
        self.struct = _Weights(
            *_addresses(self._arrays), *sizes, weight_format, ACTIVATIONS.index(activation), checkpoint
        )

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs, rows = inputs.contiguous(), inputs.shape[0]
        address = dense_address(inputs, rows, self._in_features)
        out = inputs.new_empty(rows, self._out_features)
        if self._library.linear(byref(self.struct), address, out.data_ptr(), rows, torch.get_num_threads()):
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
        address = dense_address(inputs, rows if sources is None else len(inputs), first.features)
        out = inputs.new_empty(rows, first.width)
        tables = counts.ctypes.data, len(self._layers), None if sources is None else sources.ctypes.data
        if self._library.grouped_linear(self._structs, *tables, address, out.data_ptr(), rows, torch.get_num_threads()):
            raise MemoryError("no memory for a matmul")
        return out


def _addresses(arrays: tuple[torch.Tensor | None, ...]) -> list[int | None]:
    return [None if array is None else array.data_ptr() for array in arrays]


def _prepack_checkpoint(
    matrix: QuantizedMatrix, num_parts: int, lanes: int
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The arrays of `_Checkpoint`."""

    def in_words(values: torch.Tensor) -> torch.Tensor:
        return _prepack(nn.functional.pad(values, (0, -values.shape[1] % 4)), INT8, num_parts, lanes)

    zeros = None if matrix.zeros is None else in_words(matrix.zeros)
    scales = _prepack(matrix.float_scales(), FLOAT32, num_parts, lanes)
    return in_words(matrix.codes), zeros, scales, matrix.group_of_inputs().clone()


def _fits_bfloat16(values: torch.Tensor) -> bool:
    return all(torch.equal(rows, rows.bfloat16().to(rows.dtype)) for rows in values.split(1024))


def _prepack(values: torch.Tensor, weight_format: int, num_parts: int, lanes: int) -> torch.Tensor:
    if weight_format in (BFLOAT16, FP8):  # [panels, depth, lanes, 2]: little-endian words, the first column low
        return _panels(values.bfloat16(), num_parts, lanes).permute(0, 3, 2, 1).contiguous()
    words = values.contiguous().view(torch.int32) if weight_format == INT8 else values.float()
    return _panels(words, num_parts, lanes).permute(0, 3, 1, 2).contiguous()  # [panels, depth, 2, lanes]


def _panels(matrix: torch.Tensor, num_parts: int, lanes: int) -> torch.Tensor:
    """[panels, 2, lanes, depth]: two neighbouring runs of the matrix's rows, or one run of each of its halves."""
    parts = matrix.unflatten(0, (num_parts, -1))
    if spare := -parts.shape[1] % (2 * lanes // num_parts):
        parts = nn.functional.pad(parts, (0, 0, 0, spare))
    runs: torch.Tensor = parts.unflatten(1, (-1, 2 // num_parts, lanes))
    return runs.transpose(0, 1).flatten(1, 2)

"""Calls `norm.c`."""

import ctypes
from ctypes import byref, c_float, c_void_p

import torch

from workers.kernels.cpu.library import dense_address
from workers.kernels.interface import LayerNorm, ResidualNorm, RmsNorm


class NormStruct(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


def describe_norm(norm: RmsNorm | None, width: int) -> NormStruct:
    return NormStruct(dense_address(norm.weight, width), norm.epsilon) if norm else NormStruct()


class CpuResidualNorm:
    def __init__(self, library: ctypes.CDLL, norm: ResidualNorm) -> None:
        self._library = library
        self._norm = norm  # held here because C keeps only the weights' addresses
        self._width = len(norm.norm.weight)
        self._structs = [byref(describe_norm(part, self._width)) for part in (norm.norm, norm.update_norm)]

    def __call__(self, update: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
        shape = residual.shape[0], self._width
        update = None if update is None else update.contiguous()
        out = residual.new_empty(shape)
        self._library.residual_norm(
            *self._structs,
            None if update is None else dense_address(update, *shape),
            dense_address(residual, *shape),
            out.data_ptr(),
            *shape,
            torch.get_num_threads(),
        )
        return out


def residual_layer_norm(
    library: ctypes.CDLL, norm: LayerNorm, update: torch.Tensor, residual: torch.Tensor
) -> torch.Tensor:
    """It overwrites `update`, and returns it."""
    shape = len(update), len(norm.weight)
    weights = dense_address(norm.weight, shape[1]), dense_address(norm.bias, shape[1])
    rows = dense_address(update, *shape), dense_address(residual, *shape)
    library.residual_layer_norm(*weights, norm.epsilon, *rows, *shape, torch.get_num_threads())
    return update

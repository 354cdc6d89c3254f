"""torch's matmuls as they are on CUDA: what they refuse, and a row's result independent of the other rows."""

import torch
from torch.nn import functional


def linear(gpu, input, weight, bias=None):
    _require(input.dtype == weight.dtype, "expected mat1 and mat2 to have the same dtype")
    return functional.linear(input.double(), weight.double(), None if bias is None else bias.double()).to(input.dtype)


def int_mm(gpu, left, right):
    _require(len(left) > 16, "_int_mm needs more than 16 rows")
    _require(left.shape[1] % 8 == right.shape[1] % 8 == 0, "_int_mm needs sizes that are multiples of 8")
    return (left.double() @ right.double()).int()


def scaled_mm(gpu, left, right, scale_a, scale_b, bias=None, out_dtype=None, use_fast_accum=False):
    _require(gpu.capability >= (8, 9), "_scaled_mm needs compute capability 8.9")
    _require(left.shape[1] % 16 == right.shape[1] % 16 == 0, "_scaled_mm needs sizes that are multiples of 16")
    _require(left.stride(1) == right.stride(0) == 1, "_scaled_mm takes row-major times column-major")
    _require((scale_a.shape, scale_b.shape) == ((len(left), 1), (1, right.shape[1])), "_scaled_mm needs scales by row")
    _require(scale_a.is_contiguous() and scale_b.is_contiguous(), "_scaled_mm needs contiguous scales")
    _require(scale_a.dtype == scale_b.dtype == torch.float32, "_scaled_mm needs scales in float32")
    return (left.double() @ right.double() * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


MATMULS = {"linear": linear, "_int_mm": int_mm, "_scaled_mm": scaled_mm}  # by torch's name

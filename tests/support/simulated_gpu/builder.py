"""The instructions of Triton's interpreter, with a GPU's number formats and with checks of memory."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle, _get_np_dtype

NARROW = "bf16", "fp8e4nv"  # NumPy lacks these, so the interpreter holds their bits
FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
FP8_MAX = 448
TF32_BITS = np.uint32(0xFFFFE000)


_numpy_types = {}


def numpy_type(dtype):
    """Triton's own function builds its table at each call."""
    name = dtype.scalar.name
    if name not in _numpy_types:
        _numpy_types[name] = _get_np_dtype(dtype)
    return _numpy_types[name]


def values_of(handle):
    name = handle.dtype.scalar.name
    if name == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return FP8_VALUES[handle.data] if name == "fp8e4nv" else handle.data


def handle_of(values, dtype):
    """Rounds to nearest even. As on a GPU, fp8 saturates."""
    if dtype.name == "bf16":
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
        return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), dtype)
    if dtype.name == "fp8e4nv":
        clipped = torch.from_numpy(values.astype(np.float32).clip(-FP8_MAX, FP8_MAX))
        return TensorHandle(clipped.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), dtype)
    return TensorHandle(values.astype(numpy_type(dtype), copy=False), dtype)


class StrictBuilder(InterpreterBuilder):
    sanitizer = None  # of the launch in progress

    def __init__(self):
        super().__init__()
        self.options = InterpreterOptions(sanitize_overflow=False)  # only debug mode reads these slow checks
        self.codegen_fns["min_dot_size"] = lambda left, right: (1, 1, 32 if left.scalar.primitive_bitwidth == 8 else 16)

    def create_masked_load(self, pointers, mask, *rest, **options):
        self.sanitizer.load(pointers, mask)
        return super().create_masked_load(pointers, mask, *rest, **options)

    def create_masked_store(self, pointers, value, mask, *rest):
        self.sanitizer.store(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_rmw(self, operation, pointers, value, mask, *rest):
        self.sanitizer.atomic(pointers, mask)
        return super().create_atomic_rmw(operation, pointers, value, mask, *rest)

    def create_barrier(self):
        self.sanitizer.barrier()

    def create_broadcast(self, operand, shape):
        """This and the next two are Triton's own, in less time."""
        data = np.empty(shape, operand.data.dtype)
        data[...] = operand.data
        return TensorHandle(data, operand.dtype.scalar)

    def create_splat(self, block_type, scalar):
        return self.create_broadcast(scalar, block_type.shape)

    def create_addptr(self, pointers, offsets):
        size = max(pointers.dtype.element_ty.primitive_bitwidth // 8, 1)
        return TensorHandle(pointers.data + size * offsets.data.astype(np.uint64), pointers.dtype)

    def get_bf16(self, value):
        return handle_of(np.array([value]), tl.bfloat16)

    def cast_impl(self, source, target):
        return handle_of(values_of(source), target.scalar)

    def create_fp_to_fp(self, source, target, rounding):
        assert rounding is None or rounding.name == "RTNE", "rounding towards zero is not simulated"
        return self.cast_impl(source, target)

    def binary_op(self, left, right, operation):
        dtype = left.dtype.scalar
        is_narrow = dtype.name in NARROW
        result = operation(values_of(left), values_of(right)) if is_narrow else operation(left.data, right.data)
        if result.dtype.kind == "b":
            return TensorHandle(result, tl.int1)
        return TensorHandle(result, dtype) if result.dtype is left.data.dtype else handle_of(result, dtype)

    def unary_op(self, operand, operation):
        return handle_of(operation(values_of(operand)), operand.dtype.scalar)

    def create_clampf(self, operand, low, high, propagate_nan):
        larger, smaller = (np.fmax, np.fmin) if propagate_nan.name == "NONE" else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(operand, low, larger), high, smaller)

    def create_fma(self, left, right, addend):
        return handle_of(values_of(left).astype(np.float64) * values_of(right) + values_of(addend), addend.dtype.scalar)

    def create_erf(self, operand):
        return self.unary_op(operand, lambda values: torch.tensor(values).erf().numpy())

    def create_dot(self, left, right, sums, precision, *_):
        """In float64, so that a row's result does not depend on its place in the tile, as it would with BLAS."""
        factors = values_of(left), values_of(right)
        if left.dtype.scalar.name == "fp32" and precision.name == "TF32":
            factors = [(factor.view(np.uint32) & TF32_BITS).view(np.float32) for factor in factors]
        total = factors[0].astype(np.float64) @ factors[1].astype(np.float64) + sums.data
        return handle_of(total, sums.dtype.scalar)

"""Runs Triton's kernels on CPU tensors. It is Triton's own interpreter, made stricter and faster.

It adds bfloat16, fp8 and TF32 (builder.py), CUDA's limits on a grid, and checks of bounds and races (sanitizer.py).
"""

import functools
import inspect
import itertools
import threading

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.support.simulated_gpu.builder import NARROW, StrictBuilder, numpy_type
from tests.support.simulated_gpu.memoize import memoized
from tests.support.simulated_gpu.memory import tensors_in
from tests.support.simulated_gpu.sanitizer import Sanitizer
from tests.support.simulated_gpu.violation import Violation

GRID_LIMITS = 2**31 - 1, 65535, 65535
COMPILER_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"}

_builder, _one_at_a_time = StrictBuilder(), threading.Lock()
_signature = functools.cache(inspect.signature)


def install():
    """For the rest of the process. It changes only kernels that were defined under TRITON_INTERPRET=1."""
    interpreter.InterpretedFunction.run = _run
    interpreter.InterpretedFunction.__call__ = _call


def _run(kernel, *arguments, grid, warmup, **options):
    if not warmup:
        execute(kernel, grid, bind(kernel, arguments, options))


def _call(kernel, *arguments, **options):
    return kernel.rewrite()(*arguments, **options)


def bind(kernel, arguments, options):
    """The arguments by name."""
    options = {name: value for name, value in options.items() if name not in COMPILER_OPTIONS}
    bound = _signature(kernel.fn).bind(*arguments, **options)
    bound.apply_defaults()
    return dict(bound.arguments)


def is_constant(kernel, name):
    return kernel.fn.__annotations__.get(name) is tl.constexpr


def full_grid(kernel, grid, arguments):
    grid = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]
    if not all(0 <= size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
        raise Violation(f"{kernel.__name__}: CUDA refuses a grid of {grid}")
    return grid


def execute(kernel, grid, arguments, *, checks_races=True):
    """Runs one launch on the tensors' own memory."""
    grid = full_grid(kernel, grid, arguments)
    with _one_at_a_time, np.errstate(all="ignore"), torch._C.DisableTorchFunction():
        _patch_language()
        _builder.sanitizer = sanitizer = Sanitizer(kernel.__name__, tensors_in(arguments), checks_races=checks_races)
        _builder.set_grid_dim(*grid)
        arguments = {name: value if is_constant(kernel, name) else _convert(value) for name, value in arguments.items()}
        function = kernel.rewrite()
        # A GPU promises no order, so the one that a kernel is most likely to count on is avoided.
        for index in itertools.product(*(reversed(range(size)) for size in grid)):
            sanitizer.start_program()
            _builder.set_grid_idx(*index)
            function(**arguments)
        sanitizer.finish()
        _builder.sanitizer = None


def _convert(value):
    if isinstance(value, float):
        return tl.tensor(_builder.get_fp32(value), tl.float32)
    return interpreter._implicit_cvt(value)


@functools.cache
def _patch_language():
    """Once. Triton's interpreter does it for each call of a jitted function, which takes most of its time."""
    builtins = [
        (owner, name, member)
        for owner in (tl, tl.core, tl.math, tl.tensor)
        for name, member in inspect.getmembers(owner, tl.core.is_builtin)
    ]
    for owner, name, member in builtins:
        setattr(owner, name, memoized(member, _builder))
    interpreter._get_np_dtype, interpreter.TensorHandle.__init__ = numpy_type, _init_handle
    scope = interpreter._LangPatchScope()
    interpreter._patch_lang_tensor(tl.tensor, scope)
    for language in (tl, tl.core):
        interpreter._patch_lang_core(language, scope)
        for name in ("reduce", "associative_scan"):
            setattr(language, name, _in_float32(getattr(language, name)))
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())  # Triton 3.6's fails with NumPy 2.5


def _init_handle(handle, data, dtype):
    """Without Triton's check of the two against each other, which takes a sixth of the time."""
    handle.data, handle.dtype, handle.attr = data, dtype, {}


def _in_float32(reduce):
    def widened(values, *arguments, **options):
        if isinstance(values, tl.tensor) and values.dtype.name in NARROW:
            return reduce(values.to(tl.float32), *arguments, **options).to(values.dtype)
        return reduce(values, *arguments, **options)

    return widened

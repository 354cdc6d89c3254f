"""Compiles the C sources on first use, and keeps the result for this CPU and compiler."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from workers.kernels.interface import KernelsUnavailableError

SOURCES = Path(__file__).parent
NATIVE = ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ("-mcpu=native",)
# simd.h says why contraction is off. On Arm, scheduling before registers are allocated spills the accumulators.
FLAGS = ("-O3", "-ffp-contract=off", "-fno-schedule-insns", "-fno-math-errno", "-fopenmp-simd", "-pthread")
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {  # of the result and the arguments
    "vector_lanes": (c_int64, []),
    "key_tile": (c_int64, [c_int]),
    "int16_group_features": (c_int64, []),
    "quantize_int16_weights": (None, [c_void_p, c_int64, c_int64, c_void_p, c_void_p]),
    "linear": (c_int, [*[c_void_p] * 3, c_int64, c_int]),
    "grouped_linear": (c_int, [c_void_p, c_void_p, c_int64, *[c_void_p] * 3, c_int64, c_int]),
    "residual_norm": (None, [*[c_void_p] * 5, c_int64, c_int64, c_int]),
    "residual_layer_norm": (None, [c_void_p, c_void_p, c_float, c_void_p, c_void_p, c_int64, c_int64, c_int]),
    "rotate_heads": (None, [*[c_void_p] * 3, c_int64, c_int64, c_int]),
    "paged_attention": (c_int, [*[c_void_p] * 6, c_int]),
    "sample": (c_int, [c_void_p, c_int64, c_int64, c_void_p, c_int64, c_int64, c_void_p, c_int]),
    "delta_rule": (None, [c_void_p, c_int]),
    "log_totals": (None, [c_void_p, *[c_int64] * 3, c_void_p, c_void_p, c_int]),
}


def compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


@functools.cache
def load_library(target_flags: tuple[str, ...] = NATIVE) -> ctypes.CDLL:
    command = [*compiler_command(), *FLAGS, "-shared", "-fPIC", *target_flags]
    # The predefined macros name the compiler and every CPU feature that `native` turned on.
    digest = hashlib.sha256(_compile([*command, "-dM", "-E", "-x", "c", os.devnull]))
    digest.update(" ".join(FLAGS).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "shardgen"
    name = f"kernels-{digest.hexdigest()[:20]}.so"
    try:
        return _open(command, cache / name)
    except OSError:  # a read-only home folder, as in many containers
        try:
            with tempfile.TemporaryDirectory() as scratch:
                return _open(command, Path(scratch) / name)
        except OSError as error:
            raise KernelsUnavailableError(f"the compiled kernels do not load: {error}") from error


def address(tensor: torch.Tensor) -> int:
    """Where C can read the tensor. C checks nothing, so this does."""
    if tensor.dtype != torch.float32 or not tensor.is_cpu:
        raise TypeError(f"CPU kernels take float32 on the CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr()


def dense_address(tensor: torch.Tensor, *shape: int) -> int:
    """For C code that takes the shape and the strides for granted."""
    if tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(f"expected a dense tensor of shape {shape}, got {tuple(tensor.shape)} by {tensor.stride()}")
    return address(tensor)


def _open(command: list[str], path: Path) -> ctypes.CDLL:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Actors on one node may build at the same time: each renames a whole file into place.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch) / path.name
            _compile([*command, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(built), "-lm"])
            built.replace(path)
    library = ctypes.CDLL(str(path))
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _compile(command: list[str]) -> bytes:
    advice = "install gcc, or set CC to a C compiler"
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except OSError as error:
        raise KernelsUnavailableError(f"no C compiler '{command[0]}'; {advice}") from error
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise KernelsUnavailableError(f"'{command[0]}' failed ({reason}); {advice}") from error

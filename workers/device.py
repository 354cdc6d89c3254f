"""What a device can do, whether torch can use it, and which of its errors allow a fallback."""

import ctypes
import os
import shutil
import sysconfig
import warnings
from functools import cache
from pathlib import Path

import torch

Version = tuple[int, int]
DRIVER_LIBRARY = "libcuda.so.1"
INSTALL_PAGE = "https://pytorch.org/get-started/locally/"

AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)
# CUDA's own words for the errors that it calls sticky. torch and Triton both quote them.
FATAL_CUDA_ERRORS = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "device-side assert",
    "unspecified launch failure",
    "launch timed out",
    "hardware stack error",
    "invalid program counter",
    "not supported on global/shared address space",
    "uncorrectable ecc error",
    "uncorrectable nvlink error",
    "cublas_status_execution_failed",  # how cuBLAS and cuDNN report an earlier kernel's fault
    "cudnn_status_execution_failed",
)


def is_gpu_build() -> bool:
    return bool(torch.version.cuda or torch.version.hip)


def driver_cuda_version() -> Version | None:
    """The newest CUDA that NVIDIA's driver supports; None without a driver."""
    number = ctypes.c_int()
    try:
        status = ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return None if status else (number.value // 1000, number.value % 1000 // 10)


def cuda_problem() -> str | None:
    """None if torch can run a kernel on the first GPU. Otherwise the cause, and the fix where it is known."""
    if not is_gpu_build():
        return f"torch {torch.__version__} is built for CPUs only; install a CUDA build from {INSTALL_PAGE}"
    # torch gives some causes only as warnings: a GPU that its build has no kernels for, say.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            _run_a_kernel()
        except Exception as error:  # torch raises several types, AssertionError among them
            causes = [*(str(warning.message) for warning in caught), str(error).strip().partition("\n")[0]]
            return _old_driver() or " ".join(" ".join(causes).split()) or type(error).__name__
    return None


def _run_a_kernel() -> None:
    torch.ones(1, device="cuda").item()


def _old_driver() -> str | None:
    driver = driver_cuda_version()
    # A driver runs every CUDA of its own major version.
    if not (driver and torch.version.cuda) or driver[0] >= int(torch.version.cuda.partition(".")[0]):
        return None
    return (
        f"the NVIDIA driver supports CUDA up to {driver[0]}.{driver[1]}, but torch {torch.__version__} is built for "
        f"CUDA {torch.version.cuda}; update the driver, or install a torch built for CUDA {driver[0]} "
        f"from {INSTALL_PAGE}"
    )


def triton_problem(device: torch.device) -> str | None:
    """None if the Triton kernels suit this GPU and can be built here. Otherwise the cause, and any fix."""
    if not has_tensor_cores(device):
        major, minor = capability(device)
        return f"the Triton kernels need a GPU of sm_80 (Ampere) or later, and this one is sm_{major}{minor}"
    missing = _missing_build_tools()
    # Triton may still have what it needs in its cache, or find it in places that are not searched here.
    if missing and not _triton_starts():
        return (
            f"Triton compiles C when it starts, and this node lacks {' and '.join(missing)}; "
            "on Debian or Ubuntu, run `apt-get install gcc libc6-dev python3-dev`"
        )
    return None


def _missing_build_tools() -> list[str]:
    """They are looked for as Triton does."""
    missing, named = [], os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        missing.append(f"the C compiler that CC names ({named})" if named else "a C compiler (gcc or clang)")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not (header := Path(sysconfig.get_path("include", scheme), "Python.h")).exists():
        missing.append(f"Python's headers ({header})")
    return missing


def _triton_starts() -> bool:
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception:  # the compiler's failure, or Triton's own
        return False
    return True


@cache
def capability(device: torch.device) -> Version:
    """Triton's interpreter, on a CPU, has every feature."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else HOPPER


def has_tensor_cores(device: torch.device) -> bool:
    """Those that Triton uses, which came with Ampere."""
    return capability(device) >= AMPERE


def has_fp8_matmul(device: torch.device) -> bool:
    return capability(device) >= ADA


def has_unsplit_blas(device: torch.device) -> bool:
    """Whether cuBLASLt can be kept from split-K, whose reduction order depends on the batch size."""
    return device.type == "cuda" and capability(device) >= HOPPER


def has_tensor_memory(device: torch.device) -> bool:
    """Where the tensor cores of data-centre Blackwell GPUs keep their sums."""
    return capability(device)[0] == 10


def has_wide_tensor_cores(device: torch.device) -> bool:
    """Those of data-centre GPUs since Hopper take 64 rows at a time, and read them from shared memory."""
    return capability(device)[0] in (9, 10)


def device_number(tensor: torch.Tensor) -> int:
    return tensor.device.index or 0


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, and CUDA libraries that allocate for themselves, raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def is_fatal(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, broke the CUDA context. Every later call in this process then fails."""
    while error:
        if any(sign in str(error).lower() for sign in FATAL_CUDA_ERRORS):
            return True
        error = error.__cause__ or error.__context__
    return False


def allows_fallback(error: BaseException) -> bool:
    """Whether a slower way may be tried after it. That would not fit either, or would meet a broken CUDA context."""
    return not (is_out_of_memory(error) or is_fatal(error))

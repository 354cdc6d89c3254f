"""Why torch cannot use a GPU that the machine has."""

import ctypes
import warnings

import torch

Version = tuple[int, int]
DRIVER_LIBRARY = "libcuda.so.1"
INSTALL_PAGE = "https://pytorch.org/get-started/locally/"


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
    # torch gives some causes only as warnings: a card that its build has no kernels for, say.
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

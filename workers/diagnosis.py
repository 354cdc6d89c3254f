"""The self-checks that `shardgen doctor` runs: every kernel beside its reference, on each kind of device here."""

from collections.abc import Callable
from functools import partial

import torch

from workers.cuda import cuda_problem, driver_cuda_version
from workers.kernels.choice import SAMPLER_KERNELS, check_sampler
from workers.kernels.cpu import CpuKernels
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import Kernels, KernelsUnavailableError
from workers.kernels.self_check import kernel_checks
from workers.kernels.state_checks import state_kernel_checks

Check = Callable[[], None]  # raises if it fails


def self_checks() -> dict[str, Check]:
    """By name. Having no GPU is no failure, but having one that torch cannot use is."""
    checks = _device_checks(CpuKernels, torch.device("cpu"), torch.float32)
    if problem := cuda_problem():
        if driver_cuda_version():
            checks["torch on the GPU"] = partial(_fail, problem)
        return checks
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return checks | _device_checks(TritonKernels, torch.device("cuda", 0), dtype)


def _device_checks(make_kernels: Callable[[], Kernels], device: torch.device, dtype: torch.dtype) -> dict[str, Check]:
    try:
        kernels = make_kernels()
    except Exception as error:  # Triton can fail in any way as it is imported
        return {f"kernels on {device}": partial(_fail, str(error))}
    checks = kernel_checks(kernels, device, dtype) | state_kernel_checks(kernels.name, device, dtype)
    checks["sampler"] = lambda: check_sampler(SAMPLER_KERNELS[device.type](), device)
    return {f"{name} on {device}": check for name, check in checks.items()}


def _fail(reason: str) -> None:
    raise KernelsUnavailableError(reason)

"""Every kernel's self-check, for `shardgen doctor`. A job runs the same checks, on its own model's shapes."""

from collections.abc import Callable
from functools import partial

import torch

from workers.cuda import cuda_problem, driver_cuda_version
from workers.kernels.choice import SAMPLER_KERNELS, check_sampler
from workers.messages import SetupError

Check = Callable[[], None]  # raises if it fails


def self_checks() -> dict[str, Check]:
    """By name. A machine without a GPU has checks for its CPU alone."""
    checks = _device_checks(torch.device("cpu"))
    if cuda_problem() is None:
        return checks | _device_checks(torch.device("cuda", 0))
    if driver_cuda_version():
        checks["torch on the GPU"] = _check_cuda
    return checks


def _device_checks(device: torch.device) -> dict[str, Check]:
    checks = {"sampler": _check_sampler}
    return {f"{name} on {device}": partial(check, device) for name, check in checks.items()}


def _check_cuda() -> None:
    if problem := cuda_problem():
        raise SetupError(problem)


def _check_sampler(device: torch.device) -> None:
    check_sampler(SAMPLER_KERNELS[device.type](), device)

"""The self-checks that `shardgen doctor` runs: every kernel beside its reference, on each kind of device here."""

from collections.abc import Callable
from functools import partial

import torch

from workers.cuda import cuda_problem, driver_cuda_version
from workers.kernels.choice import SAMPLER_KERNELS, check_sampler
from workers.kernels.cpu import CpuKernels
from workers.kernels.delta_net import DeltaNet
from workers.kernels.experts import Experts, torch_experts
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import Kernels, KernelsUnavailableError
from workers.kernels.self_check import kernel_checks
from workers.kernels.state_checks import agrees, check_delta_rule, sample_routing
from workers.models.delta_net import RULES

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
    checks = kernel_checks(kernels, device, dtype)
    checks["sampler"] = lambda: check_sampler(SAMPLER_KERNELS[device.type](), device)
    checks["gated delta net"] = partial(_check_delta_net, kernels.name, device, dtype)
    if isinstance(kernels, TritonKernels):
        checks["experts"] = partial(_check_experts, device, dtype)
    return {f"{name} on {device}": check for name, check in checks.items()}


def _fail(reason: str) -> None:
    raise KernelsUnavailableError(reason)


def _check_delta_net(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    key_heads, value_heads, dim, num_taps = 2, 4, 128, 4
    # The check makes its own weights, of these shapes.
    taps = torch.empty(num_taps, (2 * key_heads + value_heads) * dim, device=device)
    decays = torch.empty(value_heads, device=device)
    check_delta_rule(RULES[backend](), DeltaNet(key_heads, value_heads, dim, dim, taps, decays, decays), dtype)


def _check_experts(device: torch.device, dtype: torch.dtype) -> None:
    from workers.kernels.gpu.experts import triton_experts  # which imports Triton

    num_experts, width, inner_width = 8, 128, 96
    generator = torch.Generator().manual_seed(0)
    up = torch.randn(num_experts, 2 * inner_width, width, generator=generator) / width**0.5
    down = torch.randn(num_experts, width, inner_width, generator=generator) / inner_width**0.5
    experts = Experts(up.to(device, dtype), down.to(device, dtype))
    routing = sample_routing(experts, top_k=2)
    if not agrees(triton_experts(experts, *routing), torch_experts(experts, *routing)):
        _fail("the experts' outputs differ from the reference's")

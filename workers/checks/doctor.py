"""What `shardgen doctor` runs: the checks of a load, on small layers of every kind and each kind of device here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import torch

from cachelib.layout import LayerShape
from workers.checks.attention import AttentionCase, check_attention, check_batch_invariance, check_long_context
from workers.checks.kernels import (
    SAMPLER_KERNELS,
    Op,
    check_delta_rule,
    check_experts,
    check_linear,
    check_norm,
    check_norm_mlp,
    check_sampler,
)
from workers.device import cuda_problem, driver_cuda_version, has_tensor_cores, triton_problem
from workers.kernels.compare import MismatchError, Noise, sample_quantized
from workers.kernels.cpu import CpuKernels
from workers.kernels.delta_net import DeltaNet
from workers.kernels.experts import Experts
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import (
    Activation,
    AttentionLayer,
    GatedMlp,
    Kernels,
    KernelsUnavailableError,
    ResidualNorm,
    RmsNorm,
)
from workers.kernels.linear import CheckpointWeights, FloatWeights, LinearWeights, Quantization, quantize
from workers.kernels.quantized import Element

Check = Callable[[], None]  # raises MismatchError, or the kernel's own error

WIDTH, INNER_WIDTH = 96, 176
HEADS, KV_HEADS, HEAD_DIM = 6, 2, 64


def self_checks() -> dict[str, Check]:
    """By name. Having no GPU is no failure, but having one that torch cannot use is."""
    checks = _device_checks(CpuKernels, torch.device("cpu"), torch.float32)
    if problem := cuda_problem():
        if driver_cuda_version():
            checks["torch on the GPU"] = partial(_fail, problem)
        return checks
    if not has_tensor_cores(gpu := torch.device("cuda", 0)):  # a job runs none of our kernels there
        return checks
    if problem := triton_problem(gpu):
        return checks | {f"kernels on {gpu}": partial(_fail, problem)}
    return checks | _device_checks(TritonKernels, gpu, torch.bfloat16)


def _device_checks(make_kernels: Callable[[], Kernels], device: torch.device, dtype: torch.dtype) -> dict[str, Check]:
    try:
        kernels = make_kernels()
    except Exception as error:  # Triton can fail in any way as it is imported
        return {f"kernels on {device}": partial(_fail, str(error))}
    checks = kernel_checks(kernels, device, dtype)
    checks["sampler"] = lambda: check_sampler(SAMPLER_KERNELS[device.type](), device)
    if device.type == "cpu":
        checks |= _int16_checks(device)
    return {f"{name} on {device}": check for name, check in checks.items()}


def _int16_checks(device: torch.device) -> dict[str, Check]:
    samples = _Samples(CpuKernels(has_int16_matmul=True, has_int16_cache=True), device, torch.float32)
    return {
        "attention in int16": samples.attention_with_options,
        "batch invariance in int16": samples.long_context,
        "matmuls in int16": samples.experts,
    }


def _fail(reason: str) -> None:
    raise KernelsUnavailableError(reason)


def kernel_checks(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> dict[str, Check]:
    """By name. A job runs the same checks on its own model's layers."""
    samples = _Samples(kernels, device, dtype)
    checks: dict[str, Check] = {
        "attention": samples.attention,
        "attention with a window, a soft cap, sinks and a bias": samples.attention_with_options,
        "attention over an int8 KV cache": partial(samples.attention, bits=8),
        "attention over an int4 KV cache": partial(samples.attention, bits=4),
        "attention over a long context": samples.long_context,
        "attention's batch invariance": samples.batch_invariance,
        "norm": samples.norm,
        "gated delta net": samples.delta_net,
        "mixture of experts": samples.experts,
        "mixture of quantized experts": partial(samples.experts, is_quantized=True),
    }
    for activation in get_args(Activation):
        checks[f"gated MLP with {activation}"] = partial(samples.mlp, activation, None)
    for quantization in get_args(Quantization):
        checks[f"gated MLP in {quantization}"] = partial(samples.mlp, "silu", quantization)
        checks[f"W8A8 matmul of a checkpoint's {quantization} weights"] = partial(samples.w8a8_matmul, quantization)
    for element in get_args(Element):
        checks[f"matmul of a checkpoint's {element} weights"] = partial(samples.dequantizing_matmul, element)
    return checks


class _Samples:
    """Each method makes a small layer, and checks the kernels on it."""

    def __init__(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        self._kernels, self._device, self._dtype = kernels, device, dtype

    def attention(self, bits: int | None = None) -> None:
        check_attention(self._kernels, self._attention_case(), bits)

    def attention_with_options(self) -> None:
        case, noise = self._attention_case(), Noise(self._device)
        layer = replace(case.layer, window=70, softcap=2.0, sinks=noise(HEADS) + 3, bias=noise(HEADS, 50))
        check_attention(self._kernels, replace(case, layer=layer))

    def long_context(self) -> None:
        if not check_long_context(self._kernels, self._attention_case()):
            raise MismatchError("a token's output depends on the other tokens of its step")

    def batch_invariance(self) -> None:
        check_batch_invariance(self._kernels, self._attention_case())

    def _attention_case(self) -> AttentionCase:
        layer = AttentionLayer(LayerShape(KV_HEADS, HEAD_DIM, HEAD_DIM), HEADS, HEAD_DIM**-0.5)
        self._kernels.check_attention(layer)
        head_norm, is_int16 = _rms_norm(Noise(self._device), HEAD_DIM), self._kernels.has_int16_cache
        return AttentionCase(layer, self._dtype, self._device, head_norm=head_norm, is_int16=is_int16)

    def norm(self) -> None:
        noise = Noise(self._device)
        norm = ResidualNorm(_rms_norm(noise, WIDTH), _rms_norm(noise, WIDTH))
        check_norm(self._kernels.norm(norm), norm, self._dtype)

    def mlp(self, activation: Activation, quantization: Quantization | None) -> None:
        noise = Noise(self._device)

        def weights(out_features: int, in_features: int) -> LinearWeights:
            values = noise(out_features, in_features, dtype=self._dtype) / in_features**0.5
            plain = FloatWeights(values, bias=noise(out_features, dtype=self._dtype))
            return quantize(plain, quantization) if quantization else plain

        gate, up, down = weights(INNER_WIDTH, WIDTH), weights(INNER_WIDTH, WIDTH), weights(WIDTH, INNER_WIDTH)
        mlp, norm = GatedMlp(gate, up, down, activation), ResidualNorm(_rms_norm(noise, WIDTH))
        self._matmul(down)
        check_norm_mlp(self._kernels.norm_mlp(norm, mlp), norm, mlp, self._dtype)

    def dequantizing_matmul(self, element: Element) -> None:
        options = {"has_zeros": element.startswith("int"), "is_shuffled": element == "int4"}
        matrix = sample_quantized(Noise(self._device), (WIDTH, INNER_WIDTH), self._dtype, element, 32, **options)
        self._matmul(CheckpointWeights(matrix))

    def w8a8_matmul(self, element: Quantization) -> None:
        group_size = 128 if element == "fp8" else INNER_WIDTH
        matrix = sample_quantized(Noise(self._device), (WIDTH, INNER_WIDTH), self._dtype, element, group_size)
        self._matmul(CheckpointWeights(matrix, element))

    def _matmul(self, weights: LinearWeights) -> None:
        check_linear(self._kernels.linear(weights), weights, self._dtype)

    def delta_net(self) -> None:
        noise = Noise(self._device)
        layer = DeltaNet(1, 2, 128, 128, noise(4, 512), noise(2), noise(2))
        check_delta_rule(_present(self._kernels.delta_rule(layer, self._dtype)), layer, self._dtype)

    def experts(self, *, is_quantized: bool = False) -> None:
        noise, dtype = Noise(self._device), self._dtype
        up, down = (
            sample_quantized(noise, shape, dtype, "fp4", 32) if is_quantized else noise(*shape, dtype=dtype) / 10
            for shape in ((5, 160, 96), (5, 96, 80))
        )
        experts = Experts(up, down)
        check_experts(_present(self._kernels.experts(experts)), experts, is_int16=self._kernels.has_int16_matmul)


def _present(op: Op | None) -> Op:
    if op is None:
        raise KernelsUnavailableError("these kernels leave it to transformers' code")
    return op


def _rms_norm(noise: Noise, width: int) -> RmsNorm:
    return RmsNorm(1 + noise(width) / 4, 1e-2)

"""The checks that `shardgen doctor` runs: every kernel beside its reference, on each kind of device here."""

from collections.abc import Callable
from functools import partial
from typing import get_args

import torch

from cachelib.layout import CacheLayout, LayerShape
from cachelib.manager import CacheManager
from cachelib.storage import PagedStorage
from cachelib.tokens import TokenTable
from workers.checks.kernels import (
    DELTA_RULES,
    EXPERT_KERNELS,
    SAMPLER_KERNELS,
    check_delta_rule,
    check_sampler,
    compare_linear,
    compare_residual_op,
)
from workers.device import cuda_problem, driver_cuda_version
from workers.kernels.compare import Noise, compare, sample_quantized, sample_routing, tolerance
from workers.kernels.cpu import CpuKernels
from workers.kernels.delta_net import DeltaNet
from workers.kernels.experts import Experts, torch_experts
from workers.kernels.gpu import TritonKernels
from workers.kernels.interface import (
    Activation,
    AttentionLayer,
    GatedMlp,
    Kernels,
    KernelsUnavailableError,
    ResidualNorm,
    RmsNorm,
    Rotary,
)
from workers.kernels.linear import CheckpointWeights, FloatWeights, LinearWeights, Quantization, quantize
from workers.kernels.plan import plan_attention
from workers.kernels.quantized import Element
from workers.kernels.reference import ReferenceKernels

Check = Callable[[], None]  # raises if it fails


WIDTH, INNER_WIDTH = 96, 176
HEADS, KV_HEADS, HEAD_DIM = 6, 2, 64
PREFIX_TOKENS, BRANCH_TOKENS = 140, (1, 5, 2)  # so that the branches have a shared pass
QUANTIZED_CACHE_TOLERANCE = 0.05  # a value near the middle of two codes may get either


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


def kernel_checks(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], None]]:
    """By name. A check that fails raises an error that says how: KernelsUnavailableError, or the kernel's own."""
    checks = _Checks(kernels, device, dtype)
    found: dict[str, Callable[[], None]] = {
        "attention": checks.attention,
        "attention with a window, a soft cap, sinks and a bias": partial(checks.attention, has_options=True),
        "attention over an int8 cache": partial(checks.attention, bits=8),
        "attention over an int4 cache": partial(checks.attention, bits=4),
        "attention's same bits in any batch": checks.attention_bits,
        "norm": checks.norm,
    }
    for activation in get_args(Activation):
        found[f"gated MLP with {activation}"] = partial(checks.mlp, activation, None)
    for quantization in get_args(Quantization):
        found[f"gated MLP in {quantization}"] = partial(checks.mlp, "silu", quantization)
        found[f"product of a checkpoint's {quantization} weights and {quantization} inputs"] = partial(
            checks.eight_bit_product, quantization
        )
    for element in get_args(Element):
        found[f"product of a checkpoint's {element} weights"] = partial(checks.packed_product, element)
    return found


class _Checks:
    def __init__(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        self._kernels, self._device, self._dtype = kernels, device, dtype

    def norm(self) -> None:
        noise = Noise(self._device)
        norm = ResidualNorm(_rms_norm(noise, WIDTH), _rms_norm(noise, WIDTH))
        pair = self._kernels.norm(norm), ReferenceKernels().norm(norm)
        compare_residual_op(*pair, norm, self._dtype, tolerance(self._dtype))

    def mlp(self, activation: Activation, quantization: Quantization | None) -> None:
        noise = Noise(self._device)

        def weights(out_features: int, in_features: int) -> LinearWeights:
            values = noise(out_features, in_features, dtype=self._dtype) / in_features**0.5
            plain = FloatWeights(values, bias=noise(out_features, dtype=self._dtype))
            return quantize(plain, quantization) if quantization else plain

        gate, up, down = weights(INNER_WIDTH, WIDTH), weights(INNER_WIDTH, WIDTH), weights(WIDTH, INNER_WIDTH)
        mlp, norm = GatedMlp(gate, up, down, activation), ResidualNorm(_rms_norm(noise, WIDTH))
        allowed, reference = tolerance(self._dtype, down), ReferenceKernels()
        compare_linear(self._kernels.linear(down), reference.linear(down), down, self._dtype, allowed)
        pair = self._kernels.norm_mlp(norm, mlp), reference.norm_mlp(norm, mlp)
        compare_residual_op(*pair, norm, self._dtype, allowed)

    def packed_product(self, element: Element) -> None:
        options = {"has_zeros": element.startswith("int"), "is_shuffled": element == "int4"}
        packed = sample_quantized(Noise(self._device), (WIDTH, INNER_WIDTH), self._dtype, element, 32, **options)
        self._product(CheckpointWeights(packed))

    def eight_bit_product(self, element: Quantization) -> None:
        group_size = 128 if element == "fp8" else INNER_WIDTH
        packed = sample_quantized(Noise(self._device), (WIDTH, INNER_WIDTH), self._dtype, element, group_size)
        self._product(CheckpointWeights(packed, element))

    def _product(self, weights: LinearWeights) -> None:
        pair = self._kernels.linear(weights), ReferenceKernels().linear(weights)
        compare_linear(*pair, weights, self._dtype, tolerance(self._dtype, weights))

    def attention(self, bits: int | None = None, *, has_options: bool = False) -> None:
        found, expected = (
            self._attend(kernels, bits, has_options=has_options) for kernels in (self._kernels, ReferenceKernels())
        )
        compare(found, expected, QUANTIZED_CACHE_TOLERANCE if bits else tolerance(self._dtype))

    def attention_bits(self) -> None:
        if not torch.equal(self._attend(self._kernels), self._attend(self._kernels, is_alone=True)):
            raise KernelsUnavailableError("a token's output depends on the other tokens of its step")

    def _attend(
        self, kernels: Kernels, bits: int | None = None, *, has_options: bool = False, is_alone: bool = False
    ) -> torch.Tensor:
        """A prefix, and then its branches in one step; or the prefix in two chunks, and each branch alone."""
        noise, shape = Noise(self._device), LayerShape(KV_HEADS, HEAD_DIM, HEAD_DIM)
        layer = AttentionLayer(shape, HEADS, HEAD_DIM**-0.5)
        if has_options:
            layer = AttentionLayer(shape, HEADS, layer.scale, 70, 2.0, sinks=noise(HEADS) + 3, bias=noise(HEADS, 50))
        kernels.check_attention(layer)
        num_tokens = PREFIX_TOKENS + sum(BRANCH_TOKENS)
        angles = noise(num_tokens, HEAD_DIM // 4)
        rotary = Rotary(angles.cos(), angles.sin(), _rms_norm(noise, HEAD_DIM), _rms_norm(noise, HEAD_DIM))
        qkv = noise(num_tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM, dtype=self._dtype)

        layout = CacheLayout((shape,), self._dtype, bits=bits)
        cache = CacheManager(PagedStorage(layout, 2 * layout.pages_for(num_tokens), self._device), TokenTable())
        outputs: list[torch.Tensor] = []

        def run(sequences: list[int], counts: list[int]) -> None:
            plan = plan_attention(cache.reserve(sequences, counts), 0, kernels.tiling)
            rows = qkv[sum(map(len, outputs)) :][: sum(counts)].clone()
            outputs.append(
                kernels.prepare(plan, self._device).attend_fused(layer, cache.storage.layers[0], rows, rotary)
            )
            cache.commit(sequences, counts)

        cache.open(stem := cache.tokens.add([0] * num_tokens))
        for count in (37, PREFIX_TOKENS - 37) if is_alone else (PREFIX_TOKENS,):
            run([stem], [count])
        branches = [cache.tokens.copy(stem) for _ in BRANCH_TOKENS]
        for branch, count in zip(branches, BRANCH_TOKENS, strict=True):
            cache.fork(stem, branch)
            if is_alone:
                run([branch], [count])
        if not is_alone:
            run(branches, list(BRANCH_TOKENS))
        return torch.cat(outputs)


def _rms_norm(noise: Noise, width: int) -> RmsNorm:
    return RmsNorm(1 + noise(width) / 4, 1e-2)


def state_kernel_checks(backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], None]]:
    """Like `kernel_checks`, on small layers. A job checks its own model's."""
    noise = Noise(device)

    def delta_net() -> None:
        check_delta_rule(DELTA_RULES[backend](), DeltaNet(1, 2, 128, 128, noise(4, 512), noise(2), noise(2)), dtype)

    def experts(*, is_quantized: bool = False) -> None:
        shapes = (5, 160, 96), (5, 96, 80)
        up, down = (
            sample_quantized(noise, shape, dtype, "fp4", 32) if is_quantized else noise(*shape, dtype=dtype) / 10
            for shape in shapes
        )
        layer = Experts(up, down)
        inputs = sample_routing(layer, top_k=2)
        compare(EXPERT_KERNELS[backend](layer)(*inputs), torch_experts(layer, *inputs), tolerance(dtype))

    checks: dict[str, Callable[[], None]] = {}
    if backend in DELTA_RULES:
        checks["gated delta net"] = delta_net
    if backend in EXPERT_KERNELS:
        checks["mixture of experts"] = experts
        checks["mixture of packed experts"] = partial(experts, is_quantized=True)
    return checks

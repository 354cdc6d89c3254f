"""Compares each piece that kernels make for a model with the torch reference, and falls back on that if they differ."""

from collections.abc import Callable, Hashable
from functools import partial
from math import ceil
from typing import TypeVar

import torch

from workers.kernels import fp8
from workers.kernels.interface import (
    AttentionLayer,
    GatedMlp,
    Kernels,
    KernelsUnavailableError,
    ResidualNorm,
    ResidualOp,
    StepAttention,
)
from workers.kernels.linear import Linear, LinearWeights
from workers.kernels.packed import BITS, Element, PackedMatrix
from workers.kernels.plan import AttentionPlan, Tiling
from workers.kernels.portable import PortableKernels

# Of a token's outputs, relative to their size.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
QUANTIZED_TOLERANCE = 8e-2  # an input near the middle of two codes may get either
NUM_TOKENS = 19

Piece = TypeVar("Piece")
Check = Callable[[Piece, Piece], None]  # (ours, the reference); raises if they differ


class CheckedKernels:
    """One piece of each kind and shape is checked, with its real weights. Attention is left to the load probe."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, warn: Callable[[str], None]) -> None:
        self.name = kernels.name
        self._kernels, self._dtype, self._warn = kernels, dtype, warn
        self._works: dict[Hashable, bool] = {}

    @property
    def tiling(self) -> Tiling:
        return self._kernels.tiling

    def check_attention(self, layer: AttentionLayer) -> None:
        self._kernels.check_attention(layer)

    def prepare(self, plan: AttentionPlan, device: torch.device) -> StepAttention:
        return self._kernels.prepare(plan, device)

    def linear(self, weights: LinearWeights) -> Linear:
        check: Check[Linear] = partial(
            compare_linear, weights=weights, dtype=self._dtype, allowed=tolerance(self._dtype, weights)
        )
        return self._make("product", weights.kind, lambda kernels: kernels.linear(weights), check)

    def norm(self, norm: ResidualNorm) -> ResidualOp:
        return self._make_residual_op("norm", norm, [], (), lambda kernels: kernels.norm(norm))

    def norm_linear(self, norm: ResidualNorm, weights: LinearWeights) -> ResidualOp:
        return self._make_residual_op(
            "norm and product", norm, [weights], weights.kind, lambda kernels: kernels.norm_linear(norm, weights)
        )

    def gated_mlp(self, mlp: GatedMlp) -> Linear:
        check: Check[Linear] = partial(
            compare_linear, weights=mlp.gate, dtype=self._dtype, allowed=tolerance(self._dtype, mlp.gate, mlp.down)
        )
        return self._make("gated MLP", _mlp_kind(mlp), lambda kernels: kernels.gated_mlp(mlp), check)

    def norm_mlp(self, norm: ResidualNorm, mlp: GatedMlp) -> ResidualOp:
        return self._make_residual_op(
            "norm and gated MLP",
            norm,
            [mlp.gate, mlp.down],
            _mlp_kind(mlp),
            lambda kernels: kernels.norm_mlp(norm, mlp),
        )

    def _make_residual_op(
        self,
        name: str,
        norm: ResidualNorm,
        layers: list[LinearWeights],
        kind: Hashable,
        make: Callable[[Kernels], ResidualOp],
    ) -> ResidualOp:
        check: Check[ResidualOp] = partial(
            compare_residual_op, norm=norm, dtype=self._dtype, allowed=tolerance(self._dtype, *layers)
        )
        norm_kind = norm.norm.weight.shape, norm.norm.weight.device, norm.update_norm is None
        return self._make(name, (norm_kind, kind), make, check)

    def _make(self, name: str, kind: Hashable, make: Callable[[Kernels], Piece], check: Check[Piece]) -> Piece:
        if (name, kind) not in self._works:
            self._works[name, kind] = True
            try:
                check(make(self._kernels), make(PortableKernels()))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a compiler or a driver can fail in any way
                self._works[name, kind] = False
                self._warn(f"a layer's {name} runs in plain torch, because the {self.name} kernel failed: {error}")
        return make(self._kernels if self._works[name, kind] else PortableKernels())


class Noise:
    """The same normal numbers on any device, and none taken from torch's global generator."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, dtype)


def sample_packed(
    noise: Noise,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    element: Element,
    group_size: int,
    *,
    has_zeros: bool = False,
    is_shuffled: bool = False,
) -> PackedMatrix:
    """Random weights that about keep the size of their inputs."""
    *rows, depth = shape
    num_groups, row_bytes = ceil(depth / group_size), ceil(depth * BITS[element] / 8)
    if element == "fp8":
        codes = (60 * noise(*rows, row_bytes)).to(fp8.DTYPE).view(torch.uint8)
    else:
        codes = (1000 * noise(*rows, row_bytes)).int().to(torch.uint8)
    scales = (1 + noise(*rows, num_groups).abs()) / depth**0.5 / (8 if BITS[element] == 4 else 128)
    if element == "fp4":
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    zeros = (2 * noise(*rows, num_groups)).to(torch.int8) if has_zeros else None
    groups = noise(*rows[:-1], depth).argsort().int() // group_size if is_shuffled else None
    return PackedMatrix(codes, scales, zeros, groups, element, depth, group_size, dtype)


def tolerance(dtype: torch.dtype, *layers: LinearWeights) -> float:
    has_8_bit_inputs = any(weights.scales is not None or weights.rounds_inputs for weights in layers)
    return QUANTIZED_TOLERANCE if has_8_bit_inputs else TOLERANCES[dtype]


def compare(found: torch.Tensor, expected: torch.Tensor, allowed: float) -> None:
    """Both are [tokens, outputs]."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise KernelsUnavailableError(
            f"it gave {found.dtype} {[*found.shape]} for {expected.dtype} {[*expected.shape]}"
        )
    errors, sizes = (found.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
    sizes = sizes.clamp(min=sizes.mean())  # a row may be small because its terms cancel
    if not (errors <= allowed * sizes).all():
        raise KernelsUnavailableError(f"its outputs differ from torch's by {(errors / sizes).max():.2%}")


def compare_linear(found: Linear, expected: Linear, weights: LinearWeights, dtype: torch.dtype, allowed: float) -> None:
    inputs = Noise(weights.values.device)(NUM_TOKENS, weights.in_features, dtype=dtype)
    compare(found(inputs), expected(inputs), allowed)


def compare_residual_op(
    found: ResidualOp, expected: ResidualOp, norm: ResidualNorm, dtype: torch.dtype, allowed: float
) -> None:
    noise, width = Noise(norm.norm.weight.device), len(norm.norm.weight)
    for update in (noise(NUM_TOKENS, width, dtype=dtype), None):
        residual = 3 * noise(NUM_TOKENS, width, dtype=dtype)
        expected_residual = residual.clone()
        compare(found(update, residual), expected(update, expected_residual), allowed)
        compare(residual, expected_residual, TOLERANCES[dtype])


def _mlp_kind(mlp: GatedMlp) -> Hashable:
    return mlp.gate.kind, mlp.down.kind, mlp.activation

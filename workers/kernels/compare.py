"""Test inputs, tolerances and the error measures with which a fast path is compared with its reference."""

from math import ceil

import torch

from workers.kernels import fp8
from workers.kernels.experts import Experts
from workers.kernels.interface import (
    KernelsUnavailableError,
)
from workers.kernels.linear import LinearWeights, is_w8a8
from workers.kernels.quantized import BITS, Element, QuantizedMatrix

# Relative error allowed in the logits. Rounding stays far below it; a wrong position, or state
# leaking between rows, goes far above.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


# Of a token's outputs, relative to their size.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
QUANTIZED_TOLERANCE = 8e-2  # an input near the middle of two codes may get either

ROUTED_TOKENS = 70  # more than a tile


class MismatchError(Exception):
    """A faster way does not give what the plain way gives."""


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12))


class Noise:
    """The same normal numbers on any device, and none taken from torch's global generator."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, dtype)


def sample_quantized(
    noise: Noise,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    element: Element,
    group_size: int,
    *,
    has_zeros: bool = False,
    is_shuffled: bool = False,
) -> QuantizedMatrix:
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
    return QuantizedMatrix(codes, scales, zeros, groups, element, depth, group_size, dtype)


def tolerance(dtype: torch.dtype, *layers: LinearWeights) -> float:
    has_8_bit_inputs = any(map(is_w8a8, layers))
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


def agrees(found: torch.Tensor, expected: torch.Tensor, allowed: float) -> bool:
    """Row by row. One may be small because its terms cancel, so it is allowed the error of a usual row."""
    errors, sizes = (rows.flatten(1).norm(dim=1) for rows in (found.float() - expected.float(), expected.float()))
    return bool((errors <= allowed * sizes.clamp(min=sizes.mean())).all())


def sample_routing(experts: Experts, top_k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Inputs, chosen experts and their weights. Every token takes the last expert, and none the first if it can."""
    num_experts, _, width = experts.up.shape
    noise, dtype = Noise(experts.up.device), experts.up.dtype
    scores = noise(ROUTED_TOKENS, num_experts).sigmoid()
    scores[:, 0], scores[:, -1] = 0, 1
    weights, chosen = scores.topk(min(top_k, num_experts))
    return noise(ROUTED_TOKENS, width, dtype=dtype), chosen, weights.to(dtype)

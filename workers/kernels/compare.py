"""How a fast path is compared with its reference: test inputs, the error measure, tolerances and the fallback."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple, TypeVar

import torch

from workers.device import allows_fallback
from workers.kernels import fp8
from workers.kernels.experts import Experts
from workers.kernels.linear import LinearWeights, is_w8a8
from workers.kernels.quantized import BITS, Element, QuantizedMatrix

Warn = Callable[[str], None]
Result = TypeVar("Result")


class Tolerance(NamedTuple):
    """Relative errors. Rounding stays well below them; a wrong position, or state that leaks, goes far above."""

    formula: float  # of a few roundings, by which a module is recognised
    op: float  # of one token's outputs
    logits: float  # of a whole forward pass, at least


# Measured on SmolLM2 and on tiny models of every family, logits are 1 to 3% from float32's in bfloat16, and 7% if a
# token takes another expert. In float16 they are up to 2% off, and with 8-bit activations up to 17%. A right path is
# seldom more than twice as far off as transformers' own forward; unrelated logits are 140% apart.
TOLERANCES = {
    torch.float32: Tolerance(1e-4, 1e-4, 2e-3),
    torch.int16: Tolerance(0, 3e-3, 0.03),
    torch.float16: Tolerance(4e-3, 1e-2, 0.05),
    torch.bfloat16: Tolerance(2e-2, 4e-2, 0.15),
    # Of activations or a KV cache in 8 bits or fewer, where a value near the middle of two codes may get either.
    torch.int8: Tolerance(0, 8e-2, 0.2),
}
QUANTIZED = TOLERANCES[torch.int8]
NOISE_MARGIN, MAX_LOGIT_ERROR = 2, 0.5
# Of the median token's logits. A text's first token is often ten times as far off, where huge activations cancel.
MAX_INT16_ERROR = 5e-3

ROUTED_TOKENS = 70  # more than a tile


class MismatchError(Exception):
    """A fast path does not give what its reference gives."""


def op_tolerance(dtype: torch.dtype, *layers: LinearWeights) -> float:
    return (QUANTIZED if any(map(is_w8a8, layers)) else TOLERANCES[dtype]).op


def logit_tolerance(dtype: torch.dtype, noise: float = 0.0, *, is_quantized: bool = False) -> float:
    """`noise` is how far transformers' own forward in this dtype is from float32, which varies with the model."""
    least = (QUANTIZED if is_quantized else TOLERANCES[dtype]).logits
    return min(max(least, NOISE_MARGIN * noise), MAX_LOGIT_ERROR)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Of the worst row. One may be small because its terms cancel, so it is measured against at least a usual row."""
    errors, sizes = (rows.flatten(1).norm(dim=1) for rows in (found.float() - expected.float(), expected.float()))
    return float((errors / sizes.clamp(min=sizes.mean() + 1e-12)).max())


def compare(found: torch.Tensor, expected: torch.Tensor, allowed: float, subject: str = "its outputs") -> None:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        raise MismatchError(f"{subject} are {found.dtype} {[*found.shape]}, not {expected.dtype} {[*expected.shape]}")
    if not (error := relative_error(found, expected)) <= allowed:
        raise MismatchError(f"{subject} differ from the reference by {error:.2%}")


def fall_back(outcome: str, attempt: Callable[[], Result], otherwise: Callable[[], Result], warn: Warn) -> Result:
    """`outcome` says what happens `otherwise`, for the warning."""
    try:
        return attempt()
    except Exception as error:  # a compiler or a driver can fail in any way
        if not allows_fallback(error):
            raise
        warn(f"{outcome}, because a faster way failed: {str(error) or type(error).__name__}")
    return otherwise()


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
    has_row_scales: bool = False,
) -> QuantizedMatrix:
    """Random weights that about keep the size of their inputs."""
    *rows, depth = shape
    num_groups, row_bytes = ceil(depth / group_size), ceil(depth * BITS[element] / 8)
    if element == "fp8":
        codes = (60 * noise(*rows, row_bytes)).to(fp8.DTYPE).view(torch.uint8)
    else:
        codes = (1000 * noise(*rows, row_bytes)).int().to(torch.uint8)
    scales = (1 + noise(*rows, num_groups).abs()) / depth**0.5 / (8 if BITS[element] == 4 else 128)
    row_scales = scales.amax(-1) / fp8.MAX_CODE if has_row_scales else None
    if row_scales is not None:
        scales = (scales / row_scales[..., None]).to(fp8.DTYPE).view(torch.uint8)
    elif element == "fp4":
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    zeros = (2 * noise(*rows, num_groups)).to(torch.int8) if has_zeros else None
    groups = noise(*rows[:-1], depth).argsort().int() // group_size if is_shuffled else None
    return QuantizedMatrix(codes, scales, zeros, groups, element, depth, group_size, dtype, row_scales)


def sample_routing(experts: Experts, top_k: int | None = None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Inputs, chosen experts and their weights. Every token takes the last expert, and none the first if it can."""
    num_experts, _, width = experts.up.shape
    noise, dtype = Noise(experts.up.device), experts.up.dtype
    scores = noise(ROUTED_TOKENS, num_experts).sigmoid()
    scores[:, 0], scores[:, -1] = 0, 1
    weights, chosen = scores.topk(min(top_k or experts.top_k, num_experts))
    return noise(ROUTED_TOKENS, width, dtype=dtype), chosen, weights.to(dtype)

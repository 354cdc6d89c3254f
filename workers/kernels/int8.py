"""W8A8 matmuls in int8, in plain torch: for any device, and the C kernel's reference.

A few features of a transformer's activations are far larger than the rest. Inputs and weights are
both rotated, which spreads those features and keeps their dot products, so one scale serves a whole row.
"""

import torch
from torch.nn import functional

from cachelib.quantization import hadamard

ROTATED = 64  # features at a time; the depth is padded to a multiple
MAX_CODE = 127
MIN_MAGNITUDE = 1e-30
MIN_ROWS, WIDTH_STEP = 24, 8  # what cuBLAS asks of an integer matmul


def quantize_weights(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two neighbouring codes together stay within 128, so that x86's 16-bit sum of their products cannot overflow."""
    rows = rotate(weight)
    sizes = rows.abs()
    scales = (sizes[:, ::2] + sizes[:, 1::2]).amax(1).clamp(min=MIN_MAGNITUDE) / MAX_CODE
    return (rows / scales[:, None]).round().to(torch.int8), scales


def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs' codes, and a float32 scale for each row. It does not rotate."""
    scales = rows.float().abs().amax(1).clamp(min=MIN_MAGNITUDE) / MAX_CODE
    return (rows / scales[:, None]).round().to(torch.int8), scales


def multiply(inputs: torch.Tensor, weight_codes: torch.Tensor) -> torch.Tensor:
    """Float32 [tokens, out], still without the weights' scales."""
    (codes, scales), width = quantize_rows(rotate(inputs)), len(weight_codes)
    codes = functional.pad(codes, (0, 0, 0, max(MIN_ROWS - len(inputs), 0)))
    if inputs.is_cuda and width % WIDTH_STEP:
        weight_codes = functional.pad(weight_codes, (0, 0, 0, -width % WIDTH_STEP))
    return torch._int_mm(codes, weight_codes.T)[: len(inputs), :width] * scales[:, None]


def rotate(rows: torch.Tensor) -> torch.Tensor:
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % ROTATED))
    return (padded.reshape(-1, ROTATED) @ hadamard(ROTATED, rows.device)).view(padded.shape)

"""W8A8 matmuls in fp8 (e4m3), in plain torch. It rounds as a GPU's fp8 matmul does, but is no faster."""

import torch

DTYPE = torch.float8_e4m3fn
MAX_CODE = 448.0
MIN_MAGNITUDE = 1e-12


def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a float32 scale for each row. It serves weights and inputs alike."""
    rows = rows.float()
    scales = rows.abs().amax(1).clamp(min=MIN_MAGNITUDE) / MAX_CODE
    return (rows / scales[:, None]).to(DTYPE).contiguous(), scales


def multiply(inputs: torch.Tensor, weight_codes: torch.Tensor) -> torch.Tensor:
    """Float32 [tokens, out], still without the weights' scales."""
    codes, scales = quantize_rows(inputs)
    # Both dtypes hold every code exactly. The sums would overflow float16.
    dtype = torch.bfloat16 if inputs.dtype == torch.bfloat16 else torch.float32
    return (codes.to(dtype) @ weight_codes.to(dtype).T) * scales[:, None]

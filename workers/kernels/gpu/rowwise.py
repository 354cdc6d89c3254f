"""The work between a layer's matmuls. One program takes one token, so its bits depend on no other."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.quantize import Inputs, chunk_for, quantize_row, warps_for
from workers.kernels.interface import Activation, ResidualNorm


@triton.jit
def _rms_norm(values: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, values.shape[0])
    normed = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    return normed * tl.load(weight + columns, mask=columns < WIDTH, other=0.0)


@triton.jit
def add_and_norm_rows(
    update: tl.tensor,  # or None
    update_weight: tl.tensor,  # or None
    update_epsilon: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,  # these two may be None
    scales: tl.tensor,
    IS_ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Grid: tokens."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    is_real = columns < WIDTH
    hidden = tl.load(residual + token * residual_stride + columns, mask=is_real, other=0.0)
    if update is not None:
        added = tl.load(update + token * WIDTH + columns, mask=is_real, other=0.0).to(tl.float32)
        if update_weight is not None:
            added = _rms_norm(added, update_weight, update_epsilon, WIDTH)
        hidden = (hidden.to(tl.float32) + added).to(hidden.dtype)
        tl.store(residual + token * residual_stride + columns, hidden, mask=is_real)
    tl.store(out + token * WIDTH + columns, _rms_norm(hidden.to(tl.float32), weight, epsilon, WIDTH), mask=is_real)
    if codes is not None:
        tl.debug_barrier()  # other threads wrote the row
        quantize_row(out, codes, scales, token, WIDTH, CHUNK, IS_ROTATED)


@triton.jit
def gate_rows(
    gate_and_up: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,  # these two may be None
    scales: tl.tensor,
    IS_ROTATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    row = gate_and_up + token * 2 * WIDTH
    for start in range(0, WIDTH, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        gate = tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        up = tl.load(row + WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        if ACTIVATION == "silu":
            share = tl.sigmoid(gate)
        elif ACTIVATION == "gelu":
            share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        else:  # (1 + tanh(x)) / 2 is sigmoid(2x)
            tl.static_assert(ACTIVATION == "gelu_tanh")
            share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
        tl.store(out + token * WIDTH + columns, gate * share * up, mask=columns < WIDTH)
    if codes is not None:
        tl.debug_barrier()  # other threads wrote the row
        quantize_row(out, codes, scales, token, WIDTH, CHUNK, IS_ROTATED)


def add_and_norm(norm: ResidualNorm, update: torch.Tensor | None, residual: torch.Tensor, out: Inputs) -> None:
    num_tokens, width = residual.shape
    if num_tokens and residual.stride(1) != 1:
        raise ValueError("the residual is updated in place, and must have dense rows")
    tile = triton.next_power_of_2(width)
    add_and_norm_rows[(num_tokens,)](
        None if update is None else update.contiguous(),
        norm.update_norm.weight if norm.update_norm else None,
        norm.update_norm.epsilon if norm.update_norm else 0.0,
        residual,
        residual.stride(0),
        norm.norm.weight,
        norm.norm.epsilon,
        *out,
        WIDTH=width,
        TILE=tile,
        CHUNK=chunk_for(width),
        num_warps=warps_for(tile),
    )


def gate(activation: Activation, gate_and_up: torch.Tensor, out: Inputs) -> None:
    """activation(gate) * up"""
    num_tokens, width = out.values.shape
    chunk = chunk_for(width)
    gate_rows[(num_tokens,)](
        gate_and_up.contiguous(), *out, ACTIVATION=activation, WIDTH=width, CHUNK=chunk, num_warps=warps_for(chunk)
    )

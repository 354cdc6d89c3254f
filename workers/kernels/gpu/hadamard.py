"""The rotation that int8 inputs and a quantized cache go through, as additions in one fixed order."""

import torch
import triton
import triton.language as tl

MAX_LEVELS = tl.constexpr(7)
ROTATED_TILE = 1024


@triton.jit
def hadamard(values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Multiplies each run of SIZE float32 values by `cachelib.quantization.hadamard(SIZE)`."""
    rotated = values
    is_first = tl.arange(0, 2)[None, :, None] == 0
    tl.static_assert(2**MAX_LEVELS.value >= SIZE)
    for level in tl.static_range(MAX_LEVELS):
        if 1 << level < SIZE:
            pairs = tl.reshape(rotated, [values.numel >> (level + 1), 2, 1 << level])
            sums = tl.sum(pairs, 1, keep_dims=True)
            differences = tl.sum(tl.where(is_first, pairs, -pairs), 1, keep_dims=True)
            rotated = tl.reshape(tl.where(is_first, sums, differences), values.shape)
    return rotated * (SIZE**-0.5)


@triton.jit(do_not_specialize=["num_runs"])
def rotate_runs(values: tl.tensor, out: tl.tensor, num_runs: tl.tensor, SIZE: tl.constexpr, RUNS: tl.constexpr) -> None:
    """Grid: groups of RUNS runs."""
    runs = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    places = runs * SIZE + tl.arange(0, SIZE)[None, :]
    rotated = hadamard(tl.load(values + places, mask=runs < num_runs, other=0.0).to(tl.float32), SIZE)
    tl.store(out + places, rotated, mask=runs < num_runs)


def rotate(values: torch.Tensor, size: int) -> torch.Tensor:
    values = values.contiguous()
    out, num_runs, runs = torch.empty_like(values), values.numel() // size, ROTATED_TILE // size
    rotate_runs[(triton.cdiv(num_runs, runs),)](values, out, num_runs, SIZE=size, RUNS=runs)
    return out

"""Chooses, for each shape of weights, the fastest product that gives a row the same bits whatever the other rows."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from workers.kernels import fp8
from workers.kernels.gpu import cards
from workers.kernels.gpu.matmul import matmul
from workers.kernels.gpu.quantize import Inputs, inputs_for
from workers.kernels.linear import LinearWeights

Product = Callable[[LinearWeights, Inputs], torch.Tensor]
MIN_LIBRARY_ROWS = 16  # below this cuBLAS changes to kernels that sum in another order
# cuBLAS chooses its kernel by the number of rows. These have every size of tile, full and not.
CHECKED_ROWS = (1, 7, 16, 17, 32, 50, 64, 77, 128, 192, 256, 300, 384, 512, 777, 1024, 1536, 2048, 3000, 4096, 8192)
MAX_CHECKED_ENTRIES = 1 << 27  # of the inputs or the outputs


def library_product(weights: LinearWeights, inputs: Inputs) -> torch.Tensor:
    rows = inputs.values
    if len(rows) < MIN_LIBRARY_ROWS:
        rows = functional.pad(rows, (0, 0, 0, MIN_LIBRARY_ROWS - len(rows)))
    return functional.linear(rows, weights.values, weights.bias)[: len(inputs.values)]


def library_fp8_product(weights: LinearWeights, inputs: Inputs) -> torch.Tensor:
    if inputs.values.dtype != torch.bfloat16:  # with a scale for each row, older torch has no other output
        return matmul(weights, inputs, is_tile_fixed=True)
    assert inputs.codes is not None
    assert inputs.scales is not None
    assert weights.scales is not None
    scales = inputs.scales[:, None], weights.scales[None, :]
    return torch._scaled_mm(
        inputs.codes, weights.values.T, *scales, bias=weights.bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def has_product(weights: LinearWeights) -> bool:
    """Triton does not use the tensor cores of cards before Ampere, and fp8 came with Ada."""
    needed = cards.ADA if weights.values.dtype == fp8.DTYPE else cards.AMPERE
    return cards.capability(weights.values.device) >= needed


def choose_product(weights: LinearWeights) -> Product:
    values = weights.values
    if not values.is_cuda:  # Triton's interpreter
        return matmul
    candidates: list[Product] = [matmul]
    if values.dtype == fp8.DTYPE and not weights.block_size:
        candidates.insert(0, library_fp8_product)
    elif weights.scales is None and cards.capability(values.device) >= cards.HOPPER:
        _forbid_split_sums()
        candidates.insert(0, library_product)
    with torch.cuda.device_of(values):
        return first_invariant(candidates, weights) or partial(matmul, is_tile_fixed=True)


def first_invariant(candidates: Sequence[Product], weights: LinearWeights) -> Product | None:
    max_rows = max(MAX_CHECKED_ENTRIES // max(weights.values.shape), 1)
    counts = [count for count in CHECKED_ROWS if count <= max_rows]
    device, dtype = weights.values.device, weights.values.dtype if weights.scales is None else torch.bfloat16
    generator = torch.Generator(device).manual_seed(0)
    rows = torch.randn(counts[-1], weights.in_features, generator=generator, dtype=dtype, device=device)

    def is_invariant(product: Product) -> bool:
        try:
            whole = product(weights, inputs_for(weights, rows))
            # The last rows, so that each also moves to another place in its tile.
            parts = (product(weights, inputs_for(weights, rows[-count:].clone())) for count in counts[:-1])
            return all(torch.equal(part, whole[-len(part) :]) for part in parts)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a library refuses some shapes, and compilers some cards
            return False

    return next(filter(is_invariant, candidates), None)


def _forbid_split_sums() -> None:
    """For the whole process. With split-K, how a sum is cut up depends on the number of rows."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)

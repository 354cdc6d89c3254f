"""The chunked form of the gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks"), for prefill.

In a chunk that starts from the matrix S, let d[i] be the decay up to token i, D[i, j] the decay from token j to token
i, and beta = sigmoid(b). Token i adds outer(k[i], C[i]) to S, and these corrections C solve a triangular system:

    T = inverse(I + tril(beta * D * (K K^T), -1));  W = T (beta * d * K);  U = T (beta * V);  P = tril(D * (Q K^T))
    C = U - W S;  out = d * (Q S) + P C;  S = d[-1] * S + K^T (D[-1] * C)

The first line does not need S, so all chunks compute it in parallel. The second takes one step for each chunk.
Queries and keys enter the matmuls as they are stored, which is exact; their lengths are divided out in float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

import workers.device
from cachelib.storage import StatePool
from workers.kernels.delta_net import DeltaNet, StateTables
from workers.kernels.gpu.delta_net_runs import (
    CHUNK,
    CHUNK_TOKENS,
    EPSILON,
    NO_STATE,
    UNIT,
    find_chunk,
    jit_for_any_pool,
    locate_units,
    log_decay,
    read_run,
)

MIN_TILE = 16  # of a matmul
LEVELS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)
# For each token and head: d, and what scales its row of Q S, of C in the new S, of V in U, and of K in W.
DECAY, QUERY_FACTOR, KEY_FACTOR, U_FACTOR, W_FACTOR, NUM_FACTORS = map(tl.constexpr, range(6))


class ChunkTiles(NamedTuple):
    """They may depend on the dtype and the GPU, never on a step. None has been timed."""

    solve_features: int  # of keys or values, in one matmul
    solve_warps: int
    scan_columns: int  # of a matrix, in one program
    scan_warps: int
    scan_stages: int


TILES = {  # on Hopper
    torch.bfloat16: ChunkTiles(32, 4, 32, 4, 1),
    torch.float16: ChunkTiles(32, 8, 16, 8, 1),
    torch.float32: ChunkTiles(32, 8, 16, 8, 1),
}


def _tiles_for(dtype: torch.dtype, device: torch.device) -> ChunkTiles:
    """The inversion takes nearly every register, so with Hopper's tiles other GPUs would spill."""
    match workers.device.capability(device)[0]:
        case 9:
            return TILES[dtype]
        case 10:
            return TILES[dtype]._replace(solve_warps=8)
        case _:
            return TILES[dtype]._replace(solve_features=MIN_TILE)


def chunked_delta_rule(
    layer: DeltaNet,
    pool: StatePool,
    first_unit: int,
    tables: StateTables,
    mixed: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Writes the outputs and the new matrices of the chunked runs. The matrices begin at `first_unit` of a state."""
    tiles, num_anchors = _tiles_for(mixed.dtype, mixed.device), triton.cdiv(len(mixed), CHUNK_TOKENS)
    dtype = torch.bfloat16 if mixed.dtype == torch.bfloat16 else torch.float32  # float16 has too little range
    widths = layer.key_dim, layer.value_dim, CHUNK_TOKENS
    w, u, p = (mixed.new_empty(len(mixed), layer.value_heads, width, dtype=dtype) for width in widths)
    factors = mixed.new_empty(len(mixed), layer.value_heads, NUM_FACTORS.value, dtype=torch.float32)
    sizes = {
        "KEY_HEADS": layer.key_heads,
        "VALUE_HEADS": layer.value_heads,
        "KEY_DIM": layer.key_dim,
        "VALUE_DIM": layer.value_dim,
    }
    solve_chunks[num_anchors, layer.value_heads, 2](
        tables.num_runs,
        tables.runs,
        layer.decay_rate,
        layer.decay_bias,
        mixed,
        a,
        b,
        w,
        u,
        p,
        factors,
        layer.key_dim**-0.5,
        **sizes,
        FEATURES=tiles.solve_features,
        num_warps=tiles.solve_warps,
        num_stages=1,
        maxnreg=255,  # left to itself, the assembler may spill to stay within 128
    )
    scan_chunks[triton.cdiv(layer.value_dim, tiles.scan_columns), layer.value_heads, num_anchors](
        *tables,
        tables.before.shape[1],
        pool.units,
        pool.page_units,
        first_unit,
        mixed,
        w,
        u,
        p,
        factors,
        out,
        **sizes,
        KEY_TILE=max(triton.next_power_of_2(layer.key_dim), MIN_TILE),
        VALUE_TILE=tiles.scan_columns,
        ROW_FLOATS=layer.row_floats,
        STEP_TOKENS=CHUNK_TOKENS,
        num_warps=tiles.scan_warps,
        num_stages=tiles.scan_stages,
    )


@triton.jit
def _part(numbers: tl.tensor, index: tl.tensor) -> tl.tensor:
    """One of three bfloat16 tensors that add up to the numbers. The first is the largest."""
    rest = numbers.to(tl.float32)
    for earlier in tl.static_range(2):
        rest = tl.where(earlier < index, rest - rest.to(tl.bfloat16).to(tl.float32), rest)
    return rest.to(tl.bfloat16)


@triton.jit
def _matmul(left: tl.tensor, right: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """On bfloat16 tensor cores. Wider operands are split, and keep 16 bits, or all 24 in a float32 model."""
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    if DTYPE.is_bf16():
        if right.dtype != tl.bfloat16:
            total = tl.dot(left.to(tl.bfloat16), _part(right, 1), total)
        if left.dtype != tl.bfloat16:
            total = tl.dot(_part(left, 1), right.to(tl.bfloat16), total)
        total = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16), total)
    else:
        # Pairs of parts, smallest first. Unrolled, these loops would hold every part at once, and spill.
        for order in range(2 if DTYPE.is_fp32() else 1, -1, -1):
            for index in range(order + 1):
                total = tl.dot(_part(left, index), _part(right, order - index), total)
    return total


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """inverse(I + tril(lower, -1)), by joining the inverses of diagonal blocks of 2, 4 and more rows in pairs.

    Every entry on the way is one of the result, and so at most 1. A power series would take as many matmuls, but its
    terms reach 1e18 if keys repeat.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    # In place, to save registers: the diagonal blocks are inverses, and what lies below them is still -lower.
    matrix = tl.where(rows == columns, 1.0, tl.where(rows > columns, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        blocks = (rows >> level) ^ (columns >> level)  # 0 within a block, and 1 between the two of a pair
        inverses = tl.where(blocks == 0, matrix, 0.0)
        joined = _matmul(_matmul(inverses, tl.where(blocks == 1, matrix, 0.0), DTYPE), inverses, DTYPE)
        matrix = tl.where(blocks == 1, joined, matrix)
    return matrix


@triton.jit
def _transform(
    matrix: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    is_token: tl.tensor,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """outputs = matrix @ inputs, where both are [CHUNK, 1] pointers to rows of `WIDTH` features."""
    for first in range(0, WIDTH, FEATURES):
        features = first + tl.arange(0, FEATURES)[None, :]
        mask = is_token[:, None] & (features < WIDTH)
        block = tl.load(inputs + features, mask=mask, other=0.0)
        tl.store(outputs + features, _matmul(matrix, block, DTYPE), mask=mask)


@triton.jit
def _log_decays(a: tl.tensor, rate: tl.tensor, bias: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask, log_decay(rate, tl.load(a, mask=mask, other=0.0).to(tl.float32) + bias), 0.0)


@jit_for_any_pool
def solve_chunks(
    num_runs: tl.tensor,
    runs: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    mixed: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    w: tl.tensor,
    u: tl.tensor,
    p: tl.tensor,
    factors: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Grid: anchors, heads, 2 (see `find_chunk`). Writes W, U, P and the factors."""
    sequence, start, exists = find_chunk(num_runs, runs, tl.program_id(0), tl.program_id(2))
    if exists == 0:
        return
    first_token, count, _, _ = read_run(runs, sequence)
    head, indices = tl.program_id(1), tl.arange(0, CHUNK)
    is_token, rows, columns = start + indices < count, indices[:, None], indices[None, :]
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    key_width: tl.constexpr = KEY_HEADS * KEY_DIM
    channels: tl.constexpr = 2 * key_width + VALUE_HEADS * VALUE_DIM
    mixed += (first_token + start) * channels
    queries = mixed + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + rows * channels
    gate, gates = (first_token + start) * VALUE_HEADS + head, indices * VALUE_HEADS
    a, b, factors = a + gate, b + gate, factors + gate * NUM_FACTORS
    w, u, p = w + gate * KEY_DIM, u + gate * VALUE_DIM, p + gate * CHUNK

    key_key, query_key = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    key_squares, query_squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for first in range(0, KEY_DIM, FEATURES):
        features = first + tl.arange(0, FEATURES)[None, :]
        mask = is_token[:, None] & (features < KEY_DIM)
        query = tl.load(queries + features, mask=mask, other=0.0)
        key = tl.load(queries + key_width + features, mask=mask, other=0.0)
        key_key += _matmul(key, tl.trans(key), DTYPE)
        query_key += _matmul(query, tl.trans(key), DTYPE)
        key_squares += tl.sum(key.to(tl.float32) * key.to(tl.float32), 1)
        query_squares += tl.sum(query.to(tl.float32) * query.to(tl.float32), 1)
    key_scale, query_scale = tl.rsqrt(key_squares + EPSILON), scale * tl.rsqrt(query_squares + EPSILON)

    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)
    logs = _log_decays(a + gates, rate, bias, is_token)
    next_logs = _log_decays(a + gates + VALUE_HEADS, rate, bias, indices + 1 < tl.minimum(count - start, CHUNK))
    beta = tl.sigmoid(tl.load(b + gates, mask=is_token, other=0.0).to(tl.float32))
    # Each D is summed by itself. A difference of two running sums would lose its digits after a strong decay.
    decays = tl.exp(tl.cumsum(tl.where(rows > columns, logs[:, None], 0.0), 0))
    decays = tl.where(rows >= columns, decays * key_scale[None, :], 0.0)
    decay, key_factor = tl.exp(tl.cumsum(logs, 0)), key_scale * tl.exp(tl.cumsum(next_logs, 0, reverse=True))
    tl.store(factors + gates * NUM_FACTORS + QUERY_FACTOR, query_scale * decay, mask=is_token)
    tl.store(factors + gates * NUM_FACTORS + KEY_FACTOR, key_factor, mask=is_token)
    tl.store(factors + gates * NUM_FACTORS + DECAY, decay, mask=is_token)
    # These two wait in memory, which spares the inversion's registers.
    tl.store(factors + gates * NUM_FACTORS + U_FACTOR, beta, mask=is_token)
    tl.store(factors + gates * NUM_FACTORS + W_FACTOR, beta * decay * key_scale, mask=is_token)
    tl.store(p + gates[:, None] * CHUNK + columns, query_key * decays * query_scale[:, None], mask=is_token[:, None])

    # If keys repeat, the terms of W and U cancel. So T is never rounded to the model's dtype.
    inverse = _invert(key_key * decays * (beta * key_scale)[:, None], DTYPE)
    tl.debug_barrier()  # the factors are written
    values = mixed + 2 * key_width + head * VALUE_DIM + rows * channels
    weights = inverse * tl.load(factors + gates * NUM_FACTORS + U_FACTOR, mask=is_token, other=0.0)[None, :]
    _transform(weights, values, u + gates[:, None] * VALUE_DIM, is_token, VALUE_DIM, FEATURES, DTYPE)
    weights = inverse * tl.load(factors + gates * NUM_FACTORS + W_FACTOR, mask=is_token, other=0.0)[None, :]
    _transform(weights, queries + key_width, w + gates[:, None] * KEY_DIM, is_token, KEY_DIM, FEATURES, DTYPE)


@jit_for_any_pool
def scan_chunks(
    num_runs: tl.tensor,
    runs: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    state_pages: tl.tensor,
    pool: tl.tensor,
    page_units: tl.tensor,
    first_unit: tl.tensor,
    mixed: tl.tensor,
    w: tl.tensor,
    u: tl.tensor,
    p: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    ROW_FLOATS: tl.constexpr,
    STEP_TOKENS: tl.constexpr,
) -> None:
    """Grid: tiles of columns, heads, anchors. A run's first anchor walks it, with its part of a matrix in registers."""
    tl.static_assert(STEP_TOKENS == CHUNK)
    sequence, first_start, exists = find_chunk(num_runs, runs, tl.program_id(2), 0)
    if (exists == 0) | (first_start > 0):
        return
    first_token, count, first_after, _ = read_run(runs, sequence)
    head, indices = tl.program_id(1), tl.arange(0, STEP_TOKENS)
    rows, columns = tl.arange(0, KEY_TILE), tl.program_id(0) * VALUE_TILE + tl.arange(0, VALUE_TILE)[None, :]
    is_row, is_column = rows < KEY_DIM, columns < VALUE_DIM
    row_starts = (head * KEY_DIM + rows) * ROW_FLOATS
    units, within = first_unit + row_starts // UNIT, row_starts % UNIT
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    key_width: tl.constexpr = KEY_HEADS * KEY_DIM
    channels: tl.constexpr = 2 * key_width + VALUE_HEADS * VALUE_DIM
    features = indices[:, None] * channels + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + rows[None, :]
    gates = indices * VALUE_HEADS
    dtype: tl.constexpr = w.dtype.element_ty

    pages = before + sequence * state_pages
    is_stored = rows < tl.where(tl.load(pages) == NO_STATE, 0, KEY_DIM)
    stored = locate_units(pool, page_units, pages, units, is_stored) + within
    matrix = tl.load(stored[:, None] + columns, mask=is_stored[:, None] & is_column, other=0.0)
    tl.debug_barrier()  # every thread has read the old state
    for start in range(0, count, STEP_TOKENS):
        is_token = start + indices < count
        key_mask, value_mask = is_token[:, None] & is_row[None, :], is_token[:, None] & is_column
        queries, gate = mixed + (first_token + start) * channels, (first_token + start) * VALUE_HEADS + head
        chunk_factors, values = factors + gate * NUM_FACTORS, gates[:, None] * VALUE_DIM + columns
        # All loads come first, so that they are in flight together.
        chunk_w = tl.load(w + gate * KEY_DIM + (gates[:, None] * KEY_DIM + rows[None, :]), mask=key_mask, other=0.0)
        chunk_u = tl.load(u + gate * VALUE_DIM + values, mask=value_mask, other=0.0)
        chunk_p = tl.load(p + gate * CHUNK + (gates[:, None] * CHUNK + indices), mask=is_token[:, None], other=0.0)
        query = tl.load(queries + features, mask=key_mask, other=0.0)
        key = tl.load(queries + key_width + features, mask=key_mask, other=0.0)
        query_factor = tl.load(chunk_factors + QUERY_FACTOR + gates * NUM_FACTORS, mask=is_token, other=0.0)
        key_factor = tl.load(chunk_factors + KEY_FACTOR + gates * NUM_FACTORS, mask=is_token, other=0.0)
        last = tl.minimum(count - start, STEP_TOKENS) - 1
        decay = tl.load(chunk_factors + DECAY + last * VALUE_HEADS * NUM_FACTORS)

        rounded = matrix.to(dtype)
        corrections = chunk_u.to(tl.float32) - _matmul(chunk_w, rounded, DTYPE)
        recalled = _matmul(query, rounded, DTYPE) * query_factor[:, None]
        recalled += _matmul(chunk_p, corrections.to(dtype), DTYPE)
        tl.store(out + gate * VALUE_DIM + values, recalled, mask=value_mask)
        matrix = matrix * decay + _matmul(tl.trans(key), (corrections * key_factor[:, None]).to(dtype), DTYPE)

    targets = locate_units(pool, page_units, after + first_after * state_pages, units, is_row) + within
    tl.store(targets[:, None] + columns, matrix, mask=is_row[:, None] & is_column)

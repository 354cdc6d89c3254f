"""Between a fused layer's first matmul and its attention: head norms, rotary and the cache write, in one launch."""

import torch
import triton
import triton.language as tl

from cachelib.storage import LayerPool
from workers.kernels.gpu.hadamard import hadamard
from workers.kernels.gpu.pool import STORED_FEATURES, heads_of, row_format, write_rows
from workers.kernels.interface import AttentionLayer, Rotary


@triton.jit
def _read_heads(
    heads: tl.tensor,  # [heads] pointers
    is_head: tl.tensor,
    norm_weight: tl.tensor,  # or None
    epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,  # [heads]
    HALF: tl.constexpr,  # of the rotated features
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """[heads, tile], normed and rotated."""
    features = tl.arange(0, FORMAT.tile)[None, :]
    is_feature = features < FORMAT.dim
    stored = tl.load(heads[:, None] + features, mask=is_head[:, None] & is_feature, other=0.0)
    values = stored.to(tl.float32)
    if norm_weight is not None:
        factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / FORMAT.dim + epsilon)
        values = values * factor * tl.load(norm_weight + features, mask=is_feature, other=0.0)
    if HALF:
        is_low, is_rotated = features < HALF, features < 2 * HALF
        partners = features + tl.where(is_low, HALF, -HALF)
        others = tl.load(heads[:, None] + partners, mask=is_head[:, None] & is_rotated, other=0.0).to(tl.float32)
        if norm_weight is not None:
            others = others * factor * tl.load(norm_weight + partners, mask=is_rotated, other=0.0)
        angles = positions.to(tl.int64)[:, None] * HALF + (features - tl.where(is_low, 0, HALF))
        cosines = tl.load(cos + angles, mask=is_rotated, other=1.0)
        sines = tl.load(sin + angles, mask=is_rotated, other=0.0)
        values = values * cosines + tl.where(is_low, -others, others) * sines
    return values.to(stored.dtype)


@triton.jit
def _table_rows(positions: tl.tensor, tokens: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    rows = tl.where(is_row, tokens, 0)
    if positions is not None:
        rows = tl.load(positions + rows).to(rows.dtype)
    return rows


@triton.jit(do_not_specialize=["num_tokens"])
def rotate_and_store_heads(
    qkv: tl.tensor,
    positions: tl.tensor,  # None if `cos` and `sin` have a row for each token
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    query_epsilon: tl.tensor,
    key_weight: tl.tensor,
    key_epsilon: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_stride: tl.tensor,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: groups of ROWS query heads, and then groups of ROWS key heads."""
    WIDTH: tl.constexpr = (HEADS + KV_HEADS) * KEY.dim + KV_HEADS * VALUE.dim
    num_query_programs = tl.cdiv(num_tokens * HEADS, ROWS)
    if tl.program_id(0) < num_query_programs:
        tokens, heads, is_row = heads_of(tl.program_id(0), num_tokens, HEADS, ROWS)
        rows, row_positions = qkv + tokens * WIDTH + heads * KEY.dim, _table_rows(positions, tokens, is_row)
        query = _read_heads(rows, is_row, query_weight, query_epsilon, cos, sin, row_positions, HALF, KEY)
        if KEY.bits:
            query = hadamard(query.to(tl.float32), KEY.rotation)
        features = tl.arange(0, KEY.tile)[None, :]
        places = (queries + (tokens * HEADS + heads) * KEY.dim)[:, None] + features
        tl.store(places, query, mask=is_row[:, None] & (features < KEY.dim))
    else:
        tokens, heads, is_row = heads_of(tl.program_id(0) - num_query_programs, num_tokens, KV_HEADS, ROWS)
        rows, row_positions = qkv + tokens * WIDTH + HEADS * KEY.dim, _table_rows(positions, tokens, is_row)
        row_slots = tl.load(slots + tokens, mask=is_row, other=-1)
        key = _read_heads(rows + heads * KEY.dim, is_row, key_weight, key_epsilon, cos, sin, row_positions, HALF, KEY)
        write_rows(keys, page_stride, row_slots, heads, key, KEY)
        value_rows = rows + KV_HEADS * KEY.dim + heads * VALUE.dim
        value = _read_heads(value_rows, is_row, None, 0.0, cos, sin, row_positions, 0, VALUE)
        write_rows(values, page_stride, row_slots, heads, value, VALUE)


def rotate_and_store(
    layer: AttentionLayer,
    pool: LayerPool,
    qkv: torch.Tensor,
    rotary: Rotary,
    positions: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor:
    """Returns the queries, [tokens, heads, dim]. For a quantized KV cache they have the keys' Hadamard rotation too."""
    key, value = row_format(pool.keys), row_format(pool.values)
    query_norm, key_norm = rotary.query_norm, rotary.key_norm
    num_tokens, rows = len(qkv), STORED_FEATURES // max(key.tile, value.tile)
    queries = qkv.new_empty(num_tokens, layer.heads, key.dim)
    num_programs = sum(triton.cdiv(num_tokens * heads, rows) for heads in (layer.heads, layer.shape.num_kv_heads))
    rotate_and_store_heads[(num_programs,)](
        qkv.contiguous(),
        None if rotary.is_by_token else positions,
        slots,
        rotary.cos.contiguous(),
        rotary.sin.contiguous(),
        query_norm.weight if query_norm else None,
        query_norm.epsilon if query_norm else 0.0,
        key_norm.weight if key_norm else None,
        key_norm.epsilon if key_norm else 0.0,
        queries,
        pool.keys.rows,
        pool.values.rows,
        pool.keys.rows.stride(0),
        num_tokens,
        HEADS=layer.heads,
        KV_HEADS=layer.shape.num_kv_heads,
        HALF=rotary.cos.shape[1],
        KEY=key,
        VALUE=value,
        ROWS=rows,
    )
    return queries

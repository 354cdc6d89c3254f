"""Triton source: writing to the paged pool, and attention that reads it in place.

Names in capitals are fixed when a kernel is compiled. A name that ends in `_TILE` is a size rounded
up to a power of two. A "row" is one query under one of the query heads that share a key head.
"""

import triton
import triton.language as tl

from cachelib.layout import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)
# Finite, so that a row which has seen only masked keys gets a weight of zero, not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["num_slots"])
def store_rows(
    pool: tl.tensor,
    page_stride: tl.tensor,
    slots: tl.tensor,
    new: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    num_slots: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Grid: groups of TOKENS tokens, key heads."""
    tokens, head = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, WIDTH_TILE)[None, :]
    slot = tl.load(slots + tokens, mask=tokens < num_slots, other=-1).to(tl.int64)
    is_real = (slot >= 0)[:, None] & (columns < WIDTH)
    values = tl.load(new + head * head_stride + tokens[:, None] * token_stride + columns, mask=is_real)
    rows = pool + slot // BLOCK * page_stride + (head * BLOCK + slot % BLOCK) * WIDTH
    tl.store(rows[:, None] + columns, values, mask=is_real)


@triton.jit
def _read_rows(
    pool: tl.tensor,
    page_starts: tl.tensor,
    places: tl.tensor,
    is_stored: tl.tensor,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """[keys, DIM_TILE], and zero where nothing is stored. cachelib/quantization.py defines the packed form."""
    features = tl.arange(0, DIM_TILE)[None, :]
    is_real = is_stored[:, None] & (features < DIM)
    if BITS == 0:
        values = tl.load((pool + page_starts + places * DIM)[:, None] + features, mask=is_real, other=0.0)
    else:
        rows = (pool + page_starts + places * (DIM * BITS // 8 + 4 * (DIM // GROUP)))[:, None]
        if BITS == 8:
            codes = tl.load(rows + features, mask=is_real, other=0).to(tl.int32)
        else:
            pairs = tl.load(rows + features // GROUP * (GROUP // 2) + features % (GROUP // 2), mask=is_real, other=0)
            codes = (pairs.to(tl.int32) >> (features % GROUP // (GROUP // 2) * 4)) & 15
        # A bfloat16 is the high half of a float32.
        scales = (rows + DIM * BITS // 8 + features // GROUP * 4).to(tl.pointer_type(tl.uint16))
        step = (tl.load(scales, mask=is_real, other=0).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        lowest = (tl.load(scales + 1, mask=is_real, other=0).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        values = codes.to(tl.float32) * step + lowest
    return values


@triton.jit
def attend(
    tasks: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    query: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_stride: tl.tensor,
    bias: tl.tensor,
    partial_out: tl.tensor,  # [partials, HEADS, VALUE_DIM]
    partial_log_total: tl.tensor,  # [partials, HEADS]
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,  # query heads for each key head
    WINDOW: tl.constexpr,  # these three are 0 for none
    SOFTCAP: tl.constexpr,
    BIAS_LENGTH: tl.constexpr,
    BITS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    KEY_GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    VALUE_GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid: tasks, key heads, groups of ROWS rows."""
    task, key_head = tasks + 6 * tl.program_id(0), tl.program_id(1)
    first_query = tl.load(task)
    num_rows = (tl.load(task + 1) - first_query) * SHARING
    if tl.program_id(2) * ROWS >= num_rows:
        return
    rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_rows
    rows = tl.minimum(rows, num_rows - 1)  # spare rows repeat the last
    tokens, heads = (first_query + rows // SHARING).to(tl.int64), key_head * SHARING + rows % SHARING
    own_positions, features = tl.load(positions + tokens), tl.arange(0, KEY_TILE)[None, :]
    starts = query + heads.to(tl.int64) * head_stride + tokens * token_stride
    queries = tl.load(starts[:, None] + features, mask=features < KEY_DIM, other=0.0)

    table, key_start = tables + tl.load(task + 2), tl.load(task + 3)
    key_end = tl.minimum(tl.load(task + 4), tl.max(own_positions) + 1)
    if WINDOW:
        key_start = tl.maximum(key_start, tl.min(own_positions) - WINDOW + 1)
    peak, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, VALUE_TILE], tl.float32)
    for start in range(key_start, key_end, KEYS):
        key_positions = start + tl.arange(0, KEYS)
        is_stored = key_positions < key_end
        pages = tl.load(table + key_positions // BLOCK, mask=is_stored, other=0).to(tl.int64) * page_stride
        places = key_head * BLOCK + key_positions % BLOCK
        key = _read_rows(keys, pages, places, is_stored, KEY_DIM, KEY_TILE, BITS, KEY_GROUP).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        distance = own_positions[:, None] - key_positions[None, :]
        if BIAS_LENGTH:
            scores += tl.load(
                bias + heads[:, None] * BIAS_LENGTH + tl.minimum(tl.maximum(distance, 0), BIAS_LENGTH - 1)
            )
        is_visible = is_stored[None, :] & (distance >= 0)
        if WINDOW:
            is_visible &= distance < WINDOW
        scores = tl.where(is_visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        value = _read_rows(values, pages, places, is_stored, VALUE_DIM, VALUE_TILE, BITS, VALUE_GROUP).to(queries.dtype)
        out = out * fade[:, None] + tl.dot(weights.to(queries.dtype), value, input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)  # it is at least 1 already, unless the row saw no key
    partials, columns = (
        (tl.load(task + 5) + rows // SHARING).to(tl.int64) * HEADS + heads,
        tl.arange(0, VALUE_TILE)[None, :],
    )
    tl.store(partial_log_total + partials, peak + tl.log(total), mask=is_row)
    is_real = is_row[:, None] & (columns < VALUE_DIM)
    tl.store(partial_out + partials[:, None] * VALUE_DIM + columns, out / total[:, None], mask=is_real)


@triton.jit
def merge(
    partials: tl.tensor,
    partial_starts: tl.tensor,
    partial_out: tl.tensor,
    partial_log_total: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,  # [queries, HEADS, VALUE_DIM]
    HAS_SINKS: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """Grid: queries."""
    token, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_TILE), tl.arange(0, VALUE_TILE)[None, :]
    is_head = heads < HEADS
    is_real = is_head[:, None] & (columns < VALUE_DIM)
    peak, total = tl.full([HEADS_TILE], NO_SCORE, tl.float32), tl.zeros([HEADS_TILE], tl.float32)
    if HAS_SINKS:  # one more score, with no value
        peak, total = tl.load(sinks + heads, mask=is_head, other=0.0), total + 1
    sums = tl.zeros([HEADS_TILE, VALUE_TILE], tl.float32)
    for index in range(tl.load(partial_starts + token), tl.load(partial_starts + token + 1)):
        rows = tl.load(partials + index).to(tl.int64) * HEADS + heads
        log_total = tl.load(partial_log_total + rows, mask=is_head, other=0.0)
        higher = tl.maximum(peak, log_total)
        weight, fade = tl.exp(log_total - higher), tl.exp(peak - higher)
        part = tl.load(partial_out + rows[:, None] * VALUE_DIM + columns, mask=is_real, other=0.0)
        sums = sums * fade[:, None] + part * weight[:, None]
        peak, total = higher, total * fade + weight
    total = tl.maximum(total, 1.0)  # it is 0 for a spare query
    tl.store(out + (token * HEADS + heads)[:, None] * VALUE_DIM + columns, sums / total[:, None], mask=is_real)

"""Attention that reads the paged pool in place, and gives a query the same bits whatever else is in the step.

A query folds its keys into a running (peak, total, sums), in tiles that start at multiples of KEYS, always in
order. A tile that it cannot see leaves that state exactly as it was. A shared pass stores the state, and the next
pass goes on from there, so nothing is ever merged. One compiled kernel serves all passes, decoding and prefill.

A "row" is one query under one of the query heads that share a key head. Scores are in powers of two.
"""

import triton
import triton.language as tl

from workers.kernels import plan
from workers.kernels.gpu.pool import BLOCK, features_of, read_rows

QUERY_START, QUERY_END = tl.constexpr(plan.QUERY_START), tl.constexpr(plan.QUERY_END)
KEY_START, KEY_END = tl.constexpr(plan.KEY_START), tl.constexpr(plan.KEY_END)
TABLE_START, SPAN_COLUMNS = tl.constexpr(plan.TABLE_START), tl.constexpr(plan.KEY_END + 1)
LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row which has seen only masked keys gets a weight of zero, not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["pass_index", "is_last_pass"])
def attend(
    spans: tl.tensor,
    span_counts: tl.tensor,  # of each pass
    pass_index: tl.tensor,
    is_last_pass: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    last_keys: tl.tensor,
    query: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_stride: tl.tensor,
    bias: tl.tensor,  # [HEADS, BIAS_LENGTH], or None
    sinks: tl.tensor,  # [HEADS], or None
    carried_sums: tl.tensor,  # float32 [tokens, HEADS, VALUE.tile]
    carried_totals: tl.tensor,  # float32 [tokens, HEADS, 2]: the peak and the total
    out: tl.tensor,  # [tokens, HEADS, VALUE.dim]
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,  # query heads for each key head
    WINDOW: tl.constexpr,  # these three are 0 for none
    SOFTCAP: tl.constexpr,
    BIAS_LENGTH: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Grid: any number of programs, which share out the spans; key heads."""
    kv_head = tl.program_id(1)
    for index in range(tl.program_id(0), tl.load(span_counts + pass_index), tl.num_programs(0)):
        span = spans + SPAN_COLUMNS * index
        first_query = tl.load(span + QUERY_START)
        num_rows = (tl.load(span + QUERY_END) - first_query) * SHARING
        for first_row in range(0, num_rows, ROWS):
            rows = first_row + tl.arange(0, ROWS)
            is_row = rows < num_rows
            rows = tl.minimum(rows, num_rows - 1)  # spare rows repeat the last
            tokens, heads = (first_query + rows // SHARING).to(tl.int64), kv_head * SHARING + rows % SHARING
            features, is_feature = features_of(KEY)
            query_rows = query + tokens * token_stride + heads.to(tl.int64) * head_stride
            queries = tl.load(query_rows[:, None] + features, mask=is_feature, other=0.0)
            query_positions, query_last_keys = tl.load(positions + tokens), tl.load(last_keys + tokens)

            table, key_start = tables + tl.load(span + TABLE_START), tl.load(span + KEY_START)
            places, columns = tokens * HEADS + heads, tl.arange(0, VALUE.tile)[None, :]
            num_resumed = tl.where(key_start > 0, num_rows, 0)  # a span that starts later continues an earlier one
            resumes = first_row + tl.arange(0, ROWS) < num_resumed
            sums = tl.load(carried_sums + places[:, None] * VALUE.tile + columns, mask=resumes[:, None], other=0.0)
            peak = tl.load(carried_totals + 2 * places, mask=resumes, other=NO_SCORE)
            total = tl.load(carried_totals + 2 * places + 1, mask=resumes, other=0.0)
            if sinks is not None:  # one more score, with no value
                peak = tl.where(resumes, peak, tl.load(sinks + heads) * LOG2_E)
                total = tl.where(resumes, total, 1.0)

            key_end = tl.minimum(tl.load(span + KEY_END), tl.max(query_last_keys) + 1)
            if WINDOW:  # the pages of earlier keys may be gone
                key_start = tl.maximum(key_start, tl.min(query_positions) - WINDOW + 1)
            for tile_start in range(key_start // KEYS * KEYS, key_end, KEYS):
                key_positions = tile_start + tl.arange(0, KEYS)
                is_stored = (key_positions >= key_start) & (key_positions < key_end)
                pages = tl.load(table + key_positions // BLOCK, mask=is_stored, other=0).to(tl.int64) * page_stride
                in_page = kv_head * BLOCK + tl.arange(0, KEYS) % BLOCK
                key = read_rows(keys + pages + in_page * KEY.width, is_stored, KEY).to(queries.dtype)
                scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
                if SOFTCAP > 0:
                    scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
                else:
                    scores *= scale * LOG2_E
                distance = query_positions[:, None] - key_positions[None, :]
                if bias is not None:
                    clamped = tl.minimum(tl.maximum(distance, 0), BIAS_LENGTH - 1)
                    scores += tl.load(bias + (heads[:, None] * BIAS_LENGTH + clamped)) * LOG2_E
                is_visible = is_stored[None, :] & (key_positions[None, :] <= query_last_keys[:, None])
                if WINDOW:
                    is_visible &= distance < WINDOW
                scores = tl.where(is_visible, scores, float("-inf"))

                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                value = read_rows(values + pages + in_page * VALUE.width, is_stored, VALUE).to(queries.dtype)
                sums = tl.dot(weights.to(queries.dtype), value, sums * fade[:, None], input_precision="ieee")
                peak, total = higher, tl.fma(total, fade, tl.sum(weights, 1))

            if is_last_pass:
                out_features, is_out_feature = features_of(VALUE)
                attended = sums / tl.maximum(total, 1.0)[:, None]  # it is at least 1, unless the row saw no key
                is_out = is_row[:, None] & is_out_feature
                tl.store(out + places[:, None] * VALUE.dim + out_features, attended, mask=is_out)
            else:
                tl.store(carried_sums + places[:, None] * VALUE.tile + columns, sums, mask=is_row[:, None])
                tl.store(carried_totals + 2 * places, peak, mask=is_row)
                tl.store(carried_totals + 2 * places + 1, total, mask=is_row)

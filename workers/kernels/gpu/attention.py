"""Batch-invariant attention that reads the paged KV cache in place.

A context is cut into segments at multiples of SPLIT keys. Within a segment, a query folds its keys into a running
softmax state, in tiles that start at multiples of KEYS. The segments' states are then merged, always in order. A tile
or a segment that a query cannot see leaves its state exactly as it was.

So the arithmetic is the same whether one program walks a whole context, a cascade pass stops inside a segment and the
next goes on, or the split-KV pass computes whole segments side by side. One compiled kernel serves all of these.

A "row" is one query under one of the query heads that share a KV head. Scores are in powers of two.
A state is (peak, total, sums): each row's highest score, the sum of 2 ** (score - peak), and that sum over the values.
"""

import triton
import triton.language as tl

from workers.kernels import plan
from workers.kernels.gpu.pool import BLOCK, features_of, read_rows

QUERY_START, QUERY_END = tl.constexpr(plan.QUERY_START), tl.constexpr(plan.QUERY_END)
KEY_START, KEY_END = tl.constexpr(plan.KEY_START), tl.constexpr(plan.KEY_END)
TABLE_START, FIRST_PARTIAL = tl.constexpr(plan.TABLE_START), tl.constexpr(plan.FIRST_PARTIAL)
SPAN_COLUMNS, NO_PARTIAL = tl.constexpr(plan.SPAN_COLUMNS), tl.constexpr(plan.NO_PARTIAL)
BLOCK_BITS = tl.constexpr(BLOCK.value.bit_length() - 1)
SPLIT_PASS = tl.constexpr(0)
LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row which has seen only masked keys gets a weight of zero, not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def _load_state(states: tl.tuple, first: tl.tensor, places: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Of the rows at the scalar `first` plus `places`."""
    all_sums, all_totals = states[0] + first.to(tl.int64) * WIDTH, states[1] + first * 2
    sums = tl.load(all_sums + (places[:, None] * WIDTH + tl.arange(0, WIDTH)))
    return tl.load(all_totals + 2 * places), tl.load(all_totals + 2 * places + 1), sums


@triton.jit
def _store_state(states: tl.tuple, first: tl.tensor, places: tl.tensor, is_row: tl.tensor, state: tl.tuple) -> None:
    peak, total, sums = state
    WIDTH: tl.constexpr = sums.shape[1]
    all_sums, all_totals = states[0] + first.to(tl.int64) * WIDTH, states[1] + first * 2
    tl.debug_barrier()  # every thread has read what was there
    tl.store(all_totals + 2 * places, peak, mask=is_row)
    tl.store(all_totals + 2 * places + 1, total, mask=is_row)
    tl.store(all_sums + (places[:, None] * WIDTH + tl.arange(0, WIDTH)), sums, mask=is_row[:, None])
    tl.debug_barrier()  # other threads may read it next


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple) -> tuple[tl.tensor, ...]:
    peak = tl.maximum(earlier[0], later[0])
    earlier_fade, later_fade = tl.exp2(earlier[0] - peak), tl.exp2(later[0] - peak)
    total = tl.fma(earlier[1], earlier_fade, later[1] * later_fade)
    return peak, total, tl.fma(earlier[2], earlier_fade[:, None], later[2] * later_fade[:, None])


@triton.jit(do_not_specialize=["pass_index", "is_last_pass", "num_tokens"])
def attend(
    spans: tl.tensor,
    span_counts: tl.tensor,  # of each pass
    pass_index: tl.tensor,
    is_last_pass: tl.tensor,
    num_tokens: tl.tensor,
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
    # States: each token's of an unfinished segment, each token's of all finished ones, and the plan's partial states.
    all_sums: tl.tensor,  # float32 [states, HEADS, VALUE.tile]
    all_totals: tl.tensor,  # float32 [states, HEADS, 2]: the peak and the total
    out: tl.tensor,  # [tokens, HEADS, VALUE.dim]
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,  # query heads of one program: all of a KV head's, or an equal part of them
    IS_LATENT: tl.constexpr,  # a query's features after the first KEY.dim meet the values
    WINDOW: tl.constexpr,  # these three are 0 for none
    SOFTCAP: tl.constexpr,
    BIAS_LENGTH: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,  # under a window, so large that there is one segment
) -> None:
    """Grid: any number of programs, which share out the spans; runs of SHARING query heads."""
    first_head, states = tl.program_id(1) * SHARING, (all_sums, all_totals)
    kv_head = tl.program_id(1) // (HEADS // KV_HEADS // SHARING)
    for index in tl.range(tl.program_id(0), tl.load(span_counts + pass_index), tl.num_programs(0), disable_licm=True):
        span = spans + SPAN_COLUMNS * index
        first_query, table = tl.load(span + QUERY_START), tables + tl.load(span + TABLE_START)
        num_queries, first_partial = tl.load(span + QUERY_END) - first_query, tl.load(span + FIRST_PARTIAL)
        span_start, span_end = tl.load(span + KEY_START), tl.load(span + KEY_END)
        first_segment, last_segment = span_start // SPLIT, tl.maximum(span_end - 1, 0) // SPLIT
        # The split-KV pass may have computed the whole segments before the last.
        is_split = (first_partial != NO_PARTIAL) & (pass_index != SPLIT_PASS)
        num_partials = tl.where(is_split, tl.maximum(last_segment - tl.cdiv(span_start, SPLIT), 0), 0)
        num_walked, num_rows = last_segment - first_segment + 1 - num_partials, num_queries * SHARING
        for turn in tl.range(tl.cdiv(num_rows, ROWS) * num_walked, disable_licm=True):
            rows, walked = turn // num_walked * ROWS + tl.arange(0, ROWS), turn % num_walked
            segment = tl.where(walked == num_walked - 1, last_segment, first_segment + walked)
            is_row = rows < num_rows
            rows = tl.minimum(rows, num_rows - 1)  # spare rows repeat the last
            tokens, heads = first_query + rows // SHARING, first_head + rows % SHARING
            places = rows // SHARING * HEADS + heads

            features, is_feature = features_of(KEY)
            query_rows = query + tokens.to(tl.int64) * token_stride + heads.to(tl.int64) * head_stride
            queries = tl.load(query_rows[:, None] + features, mask=is_feature, other=0.0)
            if IS_LATENT:
                latent_features, is_latent_feature = features_of(VALUE)
                latent_places = query_rows[:, None] + (KEY.dim + latent_features)
                latent_queries = tl.load(latent_places, mask=is_latent_feature, other=0.0)
            query_positions, query_last_keys = tl.load(positions + tokens), tl.load(last_keys + tokens)
            key_start, segment_end = tl.maximum(span_start, segment * SPLIT), (segment + 1) * SPLIT
            peak, total, sums = _empty_state(ROWS, VALUE.tile)
            if sinks is not None:  # one more score, with no value
                peak = tl.where(key_start > 0, peak, tl.load(sinks + heads) * LOG2_E)
                total = tl.where(key_start > 0, total, 1.0)
            if key_start % SPLIT > 0:  # an earlier pass stopped inside this segment
                peak, total, sums = _load_state(states, first_query * HEADS, places, VALUE.tile)
            # This changes no value. If the sums came straight from the branch, ptxas would serialize the matmuls.
            sums = tl.where(total[:, None] != 0, sums, 0.0)

            key_end = tl.minimum(tl.minimum(span_end, segment_end), tl.max(query_last_keys) + 1)
            query_last_keys = tl.minimum(query_last_keys, key_end - 1)
            if WINDOW:  # the pages of earlier keys may be gone
                key_start = tl.maximum(key_start, tl.min(query_positions) - WINDOW + 1)
            # Without a key in sight, no page is sure to be there.
            for tile_start in range(tl.where(key_start < key_end, key_start // KEYS * KEYS, key_end), key_end, KEYS):
                key_positions = tile_start + tl.arange(0, KEYS)
                # Other slots may hold NaN, so the tile's spare keys repeat a stored one.
                stored = tl.minimum(tl.maximum(key_positions, key_start) if WINDOW else key_positions, key_end - 1)
                pages = tl.load(table + (stored >> BLOCK_BITS)).to(tl.int64) * page_stride
                in_page = kv_head * BLOCK + (stored & (BLOCK - 1))
                key = read_rows(keys + (pages + in_page * KEY.width), KEY).to(queries.dtype)
                scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
                if IS_LATENT:
                    value = read_rows(values + (pages + in_page * VALUE.width), VALUE).to(queries.dtype)
                    scores = tl.dot(latent_queries, tl.trans(value), scores, input_precision="ieee")
                if SOFTCAP > 0:
                    scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
                else:
                    scores *= scale * LOG2_E
                if bias is not None:
                    distance = query_positions[:, None] - key_positions[None, :]
                    clamped = tl.minimum(tl.maximum(distance, 0), BIAS_LENGTH - 1)
                    scores += tl.load(bias + (heads[:, None] * BIAS_LENGTH + clamped)) * LOG2_E
                is_visible = key_positions[None, :] <= query_last_keys[:, None]
                if WINDOW:
                    is_visible &= key_positions[None, :] > (query_positions - WINDOW)[:, None]
                scores = tl.where(is_visible, scores, float("-inf"))

                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                if not IS_LATENT:
                    value = read_rows(values + (pages + in_page * VALUE.width), VALUE).to(queries.dtype)
                sums = tl.dot(weights.to(queries.dtype), value, sums * fade[:, None], input_precision="ieee")
                peak, total = higher, tl.fma(total, fade, tl.sum(weights, 1))

            # Where the span's rows begin, in each kind of state. They come late, to leave the loop its registers.
            running, merged = first_query * HEADS, (num_tokens + first_query) * HEADS
            partials = (2 * num_tokens + first_partial) * HEADS
            is_final = (is_last_pass != 0) & (segment == last_segment)
            if (segment > 0) | ~is_final:
                target = tl.where(pass_index == SPLIT_PASS, partials, running)
                _store_state(states, target, places, is_row, (peak, total, sums))
                # The partial states before this segment are merged, and then the segment itself, if it is finished.
                num_before = tl.where(segment == last_segment, num_partials, 0)
                is_finished = (is_final | (span_end >= segment_end)) & (pass_index != SPLIT_PASS)
                if is_finished | (num_before > 0):
                    peak, total, sums = _empty_state(ROWS, VALUE.tile)
                    # Number -1 is the merged state of yet earlier segments, if there are any.
                    for number in range(tl.where(segment > num_before, -1, 0), num_before + is_finished.to(tl.int32)):
                        first = tl.where(number < num_before, partials + number * num_queries * HEADS, running)
                        later = _load_state(states, tl.where(number < 0, merged, first), places, VALUE.tile)
                        peak, total, sums = _merge((peak, total, sums), later)
                    if ~is_final:
                        _store_state(states, merged, places, is_row, (peak, total, sums))
            if is_final:
                out_features, is_out_feature = features_of(VALUE)
                attended = sums / tl.maximum(total, 1.0)[:, None]  # it is at least 1, unless the row saw no key
                out_places = out + running.to(tl.int64) * VALUE.dim + (places[:, None] * VALUE.dim + out_features)
                tl.store(out_places, attended, mask=is_row[:, None] & is_out_feature)

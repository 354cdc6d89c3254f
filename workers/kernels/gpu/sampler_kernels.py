"""The two-stage Gumbel pick of `kernels/sampler.py` in Triton, with a program for each draw.

Each filter is a floor on the score, which a bisection finds without a sort. A program reads its row in tiles of one
size, so its sums have one order whatever else is in the batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from workers.kernels import sampler

GROUP = tl.constexpr(sampler.GROUP_SIZE)
TILE_GROUPS = tl.constexpr(16)
TILE = tl.constexpr(TILE_GROUPS.value * sampler.GROUP_SIZE)
NO_TOKEN, NO_MASK = tl.constexpr(sampler.NO_TOKEN), tl.constexpr(sampler.NO_MASK)
INFINITY = tl.constexpr(float("inf"))
LOWEST_SCORE = tl.constexpr(-3.4028234663852886e38)  # of float32
LOWEST_RANK = tl.constexpr(-(2**31) + 2**23)  # its rank

DRAW_WORDS = tl.constexpr(sampler.DRAW_WORDS)
NOISE_KEY_LOW, NOISE_KEY_HIGH = tl.constexpr(sampler.NOISE_KEY_LOW), tl.constexpr(sampler.NOISE_KEY_HIGH)
ROW, POSITION, MASK_ROW = tl.constexpr(sampler.ROW), tl.constexpr(sampler.POSITION), tl.constexpr(sampler.MASK_ROW)
TEMPERATURE, TOP_K = tl.constexpr(sampler.TEMPERATURE), tl.constexpr(sampler.TOP_K)
TOP_P, MIN_P = tl.constexpr(sampler.TOP_P), tl.constexpr(sampler.MIN_P)


class Scores(NamedTuple):
    """Where a draw's scores are read."""

    row: tl.tensor
    vocabulary: tl.tensor
    mask: tl.tensor  # read only if `has_mask`
    has_mask: tl.tensor


@triton.jit
def _split_mix(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = state + (index.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _gumbel(stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The numbers of `kernels/sampler.py`."""
    uniform = ((_split_mix(stream, index) >> 12).to(tl.float64) + 0.5) * 2.220446049250313e-16  # 2 ** -52
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _noise_stream(draw: tl.tensor) -> tl.tensor:
    low = tl.load(draw + NOISE_KEY_LOW).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(draw + NOISE_KEY_HIGH).to(tl.uint32, bitcast=True).to(tl.uint64)
    return _split_mix((high << 32) | low, tl.load(draw + POSITION))


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _load_scores(row: tl.tensor, vocabulary: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    exists = tokens < vocabulary
    return tl.where(exists, tl.load(row + tokens, mask=exists, other=0).to(tl.float32), -INFINITY)


@triton.jit
def _allowed_scores(scored: Scores, tokens: tl.tensor) -> tl.tensor:
    """Float32, and minus infinity for tokens that are forbidden or do not exist."""
    scores = _load_scores(scored.row, scored.vocabulary, tokens)
    if scored.has_mask:
        words = tl.load(scored.mask + (tokens >> 5), mask=tokens < scored.vocabulary, other=0)
        scores = tl.where(((words >> (tokens & 31)) & 1) != 0, scores, -INFINITY)
    return scores


@triton.jit
def _find_highest(scored: Scores) -> tuple[tl.tensor, tl.tensor]:
    """The highest allowed score, with NaN counted as infinity, and the first token that has it."""
    lanes = tl.arange(0, TILE)
    lane_highest, lane_tokens = tl.full([TILE], -INFINITY, tl.float32), lanes
    for start in range(0, scored.vocabulary, TILE):
        scores = _allowed_scores(scored, start + lanes)
        scores = tl.where(scores == scores, scores, INFINITY)
        lane_tokens = tl.where(scores > lane_highest, start + lanes, lane_tokens)
        lane_highest = tl.maximum(scores, lane_highest)
    highest = tl.max(lane_highest, 0)
    return highest, tl.min(tl.where(lane_highest == highest, lane_tokens, scored.vocabulary), 0)


@triton.jit
def _weights(scores: tl.tensor, highest: tl.tensor, coldness: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """`coldness` is 1 / temperature. With 0 every score from `floor` up weighs 1, so that sums are counts."""
    return tl.where(scores >= floor, tl.exp(tl.maximum(scores - highest, LOWEST_SCORE) * coldness), 0.0)


@triton.jit
def _total_weight(scored: Scores, highest: tl.tensor, coldness: tl.tensor, floor: tl.tensor) -> tl.tensor:
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, scored.vocabulary, TILE):
        scores = _allowed_scores(scored, start + tl.arange(0, TILE))
        sums += _weights(scores, highest, coldness, floor)
    return tl.sum(sums, 0)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    """Ranks are the 32-bit integers, and number the float32 values in rising order."""
    rank = tl.maximum(rank, LOWEST_RANK).to(tl.int32)
    return tl.where(rank < 0, rank ^ 0x7FFFFFFF, rank).to(tl.float32, bitcast=True)


@triton.jit
def _raise_floor(
    scored: Scores,
    highest: tl.tensor,
    coldness: tl.tensor,
    floor: tl.tensor,
    needed: tl.tensor,
    SCORE_BITS: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps a total weight of `needed`, or else `floor`. It is found a bit at a time."""
    rank, step = tl.full([], -(2**31), tl.int64), tl.full([], 2**31, tl.int64)
    for _ in range(SCORE_BITS):
        candidate = _score_of(rank + step)
        is_enough = candidate <= floor
        if (candidate > floor) & (candidate <= highest):
            is_enough = _total_weight(scored, highest, coldness, candidate) >= needed
        rank = tl.where(is_enough, rank + step, rank)
        step = step >> 1
    return tl.maximum(floor, _score_of(rank))


@triton.jit
def _find_floor(
    draw: tl.tensor, scored: Scores, highest: tl.tensor, temperature: tl.tensor, SCORE_BITS: tl.constexpr
) -> tl.tensor:
    top_k, top_p, min_p = tl.load(draw + TOP_K), _load_float(draw + TOP_P), _load_float(draw + MIN_P)
    floor, coldness = tl.full([], LOWEST_SCORE, tl.float32), 1 / temperature
    if (top_k > 0) & (top_k < scored.vocabulary):
        floor = _raise_floor(scored, highest, 0.0, floor, top_k.to(tl.float32), SCORE_BITS)
    if top_p < 1:
        needed = top_p * _total_weight(scored, highest, coldness, floor)
        floor = _raise_floor(scored, highest, coldness, floor, needed, SCORE_BITS)
    if min_p > 0:
        floor = tl.maximum(floor, highest + temperature * tl.log(min_p))
    return floor


@triton.jit
def _pick_group(
    scored: Scores, highest: tl.tensor, coldness: tl.tensor, floor: tl.tensor, stream: tl.tensor, masses: tl.tensor
) -> tl.tensor:
    """Group masses pass through memory, so that each group's noise is made by one thread, and not by a whole warp."""
    num_groups = tl.cdiv(scored.vocabulary, GROUP)
    for first in range(0, num_groups, TILE_GROUPS):
        tile_groups = first + tl.arange(0, TILE_GROUPS)
        tokens = tile_groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        weights = _weights(_allowed_scores(scored, tokens), highest, coldness, floor)
        tl.store(masses + tile_groups, tl.sum(weights, 1), mask=tile_groups < num_groups)
    tl.debug_barrier()
    best, best_group = tl.full([], -INFINITY, tl.float32), tl.full([], 0, tl.int32)
    for first in range(0, num_groups, GROUP):
        groups = first + tl.arange(0, GROUP)
        noisy = tl.log(tl.load(masses + groups, mask=groups < num_groups, other=0)) + _gumbel(stream, groups + GROUP)
        best_group = tl.where(tl.max(noisy, 0) > best, first + tl.argmax(noisy, 0), best_group)
        best = tl.maximum(best, tl.max(noisy, 0))
    return best_group


@triton.jit(do_not_specialize=["mask_words"])
def sample(
    scores: tl.tensor,
    row_stride: tl.tensor,
    vocabulary: tl.tensor,
    staged: tl.tensor,
    mask_words: tl.tensor,
    group_masses: tl.tensor,
    out: tl.tensor,
    SCORE_BITS: tl.constexpr,
) -> None:
    """`staged` is from `stage_draws`; `group_masses` is scratch, [draws, groups].

    Scores that differ do so in the first SCORE_BITS bits of their float32 form.
    """
    index = tl.program_id(0).to(tl.int64)
    draw = staged + index * DRAW_WORDS
    row = scores + tl.load(draw + ROW).to(tl.int64) * row_stride
    mask_row, temperature = tl.load(draw + MASK_ROW), _load_float(draw + TEMPERATURE)
    mask = staged + tl.num_programs(0) * DRAW_WORDS + mask_row.to(tl.int64) * mask_words
    scored = Scores(row, vocabulary, mask, mask_row != NO_MASK)

    highest, token = _find_highest(scored)
    is_valid = tl.abs(highest) < INFINITY
    if is_valid & (temperature > 0):
        floor = _find_floor(draw, scored, highest, temperature, SCORE_BITS)
        stream, masses = _noise_stream(draw), group_masses + index * tl.cdiv(vocabulary, GROUP)
        group = _pick_group(scored, highest, 1 / temperature, floor, stream, masses)
        members = tl.arange(0, GROUP)
        finalists = _allowed_scores(scored, group * GROUP + members)
        scaled = tl.where(finalists >= floor, (finalists - highest) / temperature, -INFINITY)
        token = group * GROUP + tl.argmax(scaled + _gumbel(stream, members), 0)
    tl.store(out + index, tl.where(is_valid, token, NO_TOKEN).to(tl.int64))


@triton.jit
def log_totals(
    logits: tl.tensor, row_stride: tl.tensor, vocabulary: tl.tensor, out_highest: tl.tensor, out_log_totals: tl.tensor
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, lanes = logits + index * row_stride, tl.arange(0, TILE)
    lane_highest = tl.full([TILE], -INFINITY, tl.float32)
    for start in range(0, vocabulary, TILE):
        lane_highest = tl.maximum(lane_highest, _load_scores(row, vocabulary, start + lanes))
    highest, sums = tl.max(lane_highest, 0), tl.zeros([TILE], tl.float32)
    for start in range(0, vocabulary, TILE):
        sums += tl.exp(_load_scores(row, vocabulary, start + lanes) - highest)
    total = tl.sum(sums, 0)
    tl.store(out_highest + index, tl.where(total == total, highest, total))  # a GPU's maximum passes over NaN
    tl.store(out_log_totals + index, tl.log(total))

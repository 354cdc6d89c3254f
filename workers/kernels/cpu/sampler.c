/* The two-stage Gumbel pick of workers/kernels/sampler.py, a draw at a time.
 *
 * A token's "gap" is (highest score - its score) / temperature. Each filter is a widest gap to keep, which a
 * bisection finds without a sort. Sums have a fixed order, so the pick is batch invariant.
 */
#include <float.h>
#include <stdlib.h>

#include "threads.h"

#define GROUP 256
#define NO_TOKEN -1
#define NO_MASK -1

/* As staged by workers/kernels/sampler.py. */
typedef struct {
    uint64_t noise_key;
    int32_t row, position, top_k, mask_row;
    float temperature, top_p, min_p, unused;
} Draw;

/* One thread's scratch. Gaps and weights cover whole groups. */
typedef struct {
    int64_t vocabulary, groups;
    float *gaps, *weights; /* a weight is exp(-gap) */
    float *group_highest, *group_gaps;
} Scratch;

INLINE uint64_t split_mix(uint64_t state, uint64_t index) {
    uint64_t bits = state + (index + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBu;
    return bits ^ (bits >> 31);
}

/* These random numbers equal those of workers/kernels/sampler.py. */
INLINE float gumbel(uint64_t stream, uint64_t index) {
    return -log(-log(((split_mix(stream, index) >> 12) + 0.5) * 0x1p-52));
}

/* The result is NaN if any score is. */
INLINE float highest_of(const float *scores, int64_t count) {
    floats highest = splat(-INFINITY);
    ints is_nan = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const floats x = load_first(scores + i, count - i, -INFINITY);
        highest = maximum(x, highest);
        is_nan |= x != x;
    }
    return max_lanes(where(is_nan, splat(1), splat(0))) ? NAN : max_lanes(highest);
}

/* Writes whole vectors. */
static void apply_mask(const float *scores, const uint32_t *mask, int64_t vocabulary, float *out) {
    const words lane_bits = 1 << (words)LANE_NUMBERS;
    for (int64_t i = 0; i < vocabulary; i += LANES) {
        const ints is_allowed = (mask[i / 32] >> i % 32 & lane_bits) != 0;
        store(out + i, where(is_allowed, load_first(scores + i, vocabulary - i, 0), splat(-INFINITY)));
    }
}

static int64_t first_with(float score, const float *scores, const Scratch *scratch) {
    int64_t group = 0;
    while (scratch->group_highest[group] != score) group++;
    int64_t token = group * GROUP;
    while (scores[token] != score) token++;
    return token;
}

static void find_gaps(const float *scores, float highest, float temperature, const Scratch *scratch) {
    for (int64_t i = 0; i < scratch->groups * GROUP; i += LANES) {
        const floats gaps = (highest - load_first(scores + i, scratch->vocabulary - i, -INFINITY)) / temperature;
        store(scratch->gaps + i, gaps);
        store(scratch->weights + i, exp_negative(-gaps));
    }
    for (int64_t group = 0; group < scratch->groups; group++)
        scratch->group_gaps[group] = (highest - scratch->group_highest[group]) / temperature;
}

typedef enum { COUNT, MASS } Measure;

/* The measure of the group's tokens whose gaps are at most `widest`. */
INLINE float measure_group(const Measure measure, const Scratch *scratch, int64_t group, float widest) {
    if (scratch->group_gaps[group] > widest) return 0; /* most groups, under most filters */
    floats sums[4] = {0};
    for (int64_t start = group * GROUP; start < (group + 1) * GROUP; start += 4 * LANES) {
        UNROLLED for (int v = 0; v < 4; v++) {
            const floats amounts = measure == MASS ? load(scratch->weights + start + v * LANES) : splat(1);
            sums[v] += where(load(scratch->gaps + start + v * LANES) <= widest, amounts, splat(0));
        }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE double measure_all(const Measure measure, const Scratch *scratch, float widest) {
    double sum = 0;
    for (int64_t group = 0; group < scratch->groups; group++) sum += measure_group(measure, scratch, group, widest);
    return sum;
}

/* The narrowest gap within which the measure reaches `needed`, or else `widest`. */
INLINE float narrowest_gap(const Measure measure, const Scratch *scratch, double needed, float widest) {
    union { float gap; uint32_t bits; } low = {0}, high = {widest}, middle; /* positive floats sort as their bits do */
    while (low.bits < high.bits) {
        middle.bits = (low.bits + high.bits) / 2;
        if (measure_all(measure, scratch, middle.gap) >= needed) {
            high = middle;
        } else {
            low.bits = middle.bits + 1;
        }
    }
    return high.gap;
}

static float widest_kept_gap(const Draw *draw, const Scratch *scratch) {
    float widest = FLT_MAX;
    if (draw->top_k > 0 && draw->top_k < scratch->vocabulary)
        widest = narrowest_gap(COUNT, scratch, draw->top_k, widest);
    if (draw->top_p < 1)
        widest = narrowest_gap(MASS, scratch, draw->top_p * measure_all(MASS, scratch, widest), widest);
    if (draw->min_p > 0) widest = MIN(widest, -logf(draw->min_p));
    return widest;
}

static int64_t pick_with_noise(const Draw *draw, const Scratch *scratch, float widest) {
    const uint64_t stream = split_mix(draw->noise_key, draw->position);
    int64_t best_group = 0, best_member = 0;
    float best = -INFINITY;
    for (int64_t group = 0; group < scratch->groups; group++) {
        const float mass = measure_group(MASS, scratch, group, widest);
        const float noisy = mass > 0 ? logf(mass) + gumbel(stream, GROUP + group) : -INFINITY;
        if (noisy > best) best = noisy, best_group = group;
    }
    best = -INFINITY;
    for (int64_t member = 0; member < GROUP; member++) {
        const float gap = scratch->gaps[best_group * GROUP + member];
        const float noisy = gap <= widest ? gumbel(stream, member) - gap : -INFINITY;
        if (noisy > best) best = noisy, best_member = member;
    }
    return best_group * GROUP + best_member;
}

static int64_t pick(const Draw *draw, const float *scores, const uint32_t *mask, const Scratch *scratch) {
    if (mask) {
        apply_mask(scores, mask, scratch->vocabulary, scratch->gaps);
        scores = scratch->gaps;
    }
    for (int64_t group = 0; group < scratch->groups; group++) {
        const int64_t start = group * GROUP;
        scratch->group_highest[group] = highest_of(scores + start, MIN(GROUP, scratch->vocabulary - start));
    }
    const float highest = highest_of(scratch->group_highest, scratch->groups);
    if (!isfinite(highest)) return NO_TOKEN;
    if (draw->temperature == 0) return first_with(highest, scores, scratch);
    find_gaps(scores, highest, draw->temperature, scratch);
    return pick_with_noise(draw, scratch, widest_kept_gap(draw, scratch));
}

typedef struct {
    const float *scores;
    int64_t row_stride, vocabulary;
    const Draw *draws;
    const uint32_t *masks;
    int64_t mask_words, *tokens;
    float *memory; /* a `Scratch` for each thread */
} Picks;

INLINE int64_t scratch_floats(int64_t vocabulary) { return 2 * DIVIDE_UP(vocabulary, GROUP) * (GROUP + 1); }

static void pick_tokens(const void *context, int64_t first, int64_t end, int thread) {
    const Picks *picks = context;
    const int64_t groups = DIVIDE_UP(picks->vocabulary, GROUP), padded = groups * GROUP;
    float *memory = picks->memory + thread * scratch_floats(picks->vocabulary);
    const Scratch scratch = {picks->vocabulary, groups, memory, memory + padded, memory + 2 * padded,
                             memory + 2 * padded + groups};
    for (int64_t i = first; i < end; i++) {
        const Draw *draw = &picks->draws[i];
        const uint32_t *mask = draw->mask_row == NO_MASK ? NULL : picks->masks + draw->mask_row * picks->mask_words;
        picks->tokens[i] = pick(draw, picks->scores + draw->row * picks->row_stride, mask, &scratch);
    }
}

/* The masks, of `mask_words` each, follow the draws. Returns 1 if out of memory. */
int sample(const float *scores, int64_t row_stride, int64_t vocabulary, const Draw *draws, int64_t num_draws,
           int64_t mask_words, int64_t *tokens, int threads) {
    float *memory = malloc(threads * scratch_floats(vocabulary) * sizeof(float));
    if (!memory) return 1;
    const uint32_t *masks = (const uint32_t *)(draws + num_draws);
    const Picks picks = {scores, row_stride, vocabulary, draws, masks, mask_words, tokens, memory};
    run_tasks(pick_tokens, &picks, num_draws, threads);
    free(memory);
    return 0;
}

typedef struct {
    const float *logits;
    int64_t row_stride, vocabulary;
    float *highest, *out;
} Totals;

static void total_rows(const void *context, int64_t first, int64_t end, int thread) {
    const Totals *totals = context;
    const int64_t vocabulary = totals->vocabulary;
    for (int64_t row = first; row < end; row++) {
        const float *scores = totals->logits + row * totals->row_stride, shift = highest_of(scores, vocabulary);
        double total = 0;
        for (int64_t start = 0; start < vocabulary; start += GROUP) {
            floats sums = splat(0);
            for (int64_t i = start; i < MIN(start + GROUP, vocabulary); i += LANES)
                sums += exp_negative(load_first(scores + i, vocabulary - i, -INFINITY) - shift);
            total += sum_lanes(sums);
        }
        totals->highest[row] = shift, totals->out[row] = log(total);
    }
}

void log_totals(const float *logits, int64_t row_stride, int64_t vocabulary, int64_t rows, float *highest, float *out,
                int threads) {
    run_tasks(total_rows, &(Totals){logits, row_stride, vocabulary, highest, out}, rows, threads);
}

/* A gated delta net over a flat batch. ../delta_net.py has the formula and the layout of a state.
 *
 * A task copies its part of a state out of the pool, walks one sequence's tokens, and writes that same part of the
 * new states. So a new state may take the pages of the old one.
 */
#include "activations.h"
#include "threads.h"

#define UNIT_FLOATS 256
#define NO_PAGE (-1)
#define SLICE_VECTORS 4 /* vectors of a matrix's columns for each task, few enough to stay in L1 */
#define SLICE (SLICE_VECTORS * LANES)

typedef struct {
    int32_t first_token, count, first_after, num_after;
} Run;

typedef struct { /* mirrored in delta_net.py */
    int64_t key_heads, value_heads, key_dim, value_dim, row_floats, num_taps, channels;
    int64_t padded_channels; /* rounded up to whole state units */
    int64_t num_runs, state_pages, page_floats;
    int64_t history_start, matrices_start; /* offsets into a state, in floats */
    const float *taps, *decay_rate, *decay_bias;
    const Run *runs;
    const int32_t *before, *after;
    float *pool;
    const float *qkv, *a, *b;
    float *mixed; /* scratch, [tokens, padded_channels] */
    float *out;
    float length_epsilon;
} DeltaStep;

/* Copies `count` floats of each of some rows, `stride` apart in a state, to or from rows of `width` at `local`. */
INLINE void copy_rows(const DeltaStep *step, const int32_t *pages, int64_t start, int64_t stride, int64_t rows,
                      float *local, int64_t width, int64_t count, int is_to_pool) {
    int64_t page = start / step->page_floats, offset = start % step->page_floats;
    for (int64_t row = 0; row < rows; row++, offset += stride) {
        for (; offset >= step->page_floats; offset -= step->page_floats) page++;
        float *pooled = step->pool + pages[page] * step->page_floats + offset;
        float *to = is_to_pool ? pooled : local + row * width, *from = is_to_pool ? local + row * width : pooled;
        if (count == width) {
            for (int64_t i = 0; i < width; i += LANES) store(to + i, load(from + i));
        } else {
            memcpy(to, from, count * sizeof(float));
        }
    }
}

/* The pages of the state after a run's token, or NULL if that state is not kept. */
INLINE const int32_t *pages_after(const DeltaStep *step, Run run, int64_t index) {
    const int64_t kept = index - (run.count - run.num_after);
    return kept < 0 ? NULL : step->after + (run.first_after + kept) * step->state_pages;
}

static void convolve(const DeltaStep *step, int64_t sequence, int64_t first_channel) {
    const Run run = step->runs[sequence];
    const int32_t *before = step->before + sequence * step->state_pages;
    const int64_t past = step->num_taps - 1, count = MIN(UNIT_FLOATS, step->channels - first_channel);
    const int64_t start = step->history_start + first_channel, stride = step->padded_channels;
    float window[past + 1][UNIT_FLOATS], taps[past + 1][UNIT_FLOATS];
    memset(window, 0, sizeof window);
    memset(taps, 0, sizeof taps);
    for (int64_t tap = 0; tap <= past; tap++)
        memcpy(taps[tap], step->taps + tap * step->channels + first_channel, count * sizeof(float));
    if (before[0] != NO_PAGE) copy_rows(step, before, start, stride, past, window[0], UNIT_FLOATS, count, 0);

    for (int64_t index = 0; index < run.count; index++) {
        const int64_t token = run.first_token + index;
        memcpy(window[past], step->qkv + token * step->channels + first_channel, count * sizeof(float));
        for (int64_t i = 0; i < count; i += LANES) {
            floats total = splat(0);
            for (int64_t tap = 0; tap <= past; tap++)
                total = multiply_add(load(taps[tap] + i), load(window[tap] + i), total);
            store(step->mixed + token * stride + first_channel + i, silu(total));
        }
        memmove(window[0], window[1], past * sizeof window[0]);
        const int32_t *after = pages_after(step, run, index);
        if (after) copy_rows(step, after, start, stride, past, window[0], UNIT_FLOATS, count, 1);
    }
}

static float inverse_length(const float *x, int64_t dim, float epsilon) {
    floats squares = splat(0);
    for (int64_t i = 0; i < dim; i += LANES) {
        const floats some = load_first(x + i, dim - i, 0);
        squares = multiply_add(some, some, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) + epsilon);
}

static void recur(const DeltaStep *step, int64_t sequence, int64_t head, int64_t first_column) {
    const Run run = step->runs[sequence];
    const int32_t *before = step->before + sequence * step->state_pages;
    const int64_t dim = step->key_dim, key_width = step->key_heads * dim, stride = step->row_floats;
    const int64_t count = MIN(SLICE, step->value_dim - first_column);
    const int64_t start = step->matrices_start + head * dim * stride + first_column;
    const int64_t key_head = head / (step->value_heads / step->key_heads);
    floats matrix[dim][SLICE_VECTORS];
    if (before[0] == NO_PAGE || count < SLICE) memset(matrix, 0, sizeof matrix);
    if (before[0] != NO_PAGE) copy_rows(step, before, start, stride, dim, (float *)matrix, SLICE, count, 0);

    for (int64_t index = 0; index < run.count; index++) {
        const int64_t token = run.first_token + index, gate = token * step->value_heads + head;
        const float *mixed = step->mixed + token * step->padded_channels;
        const float *query = mixed + key_head * dim, *key = query + key_width;
        const float *values = mixed + 2 * key_width + head * step->value_dim + first_column;
        const float time = step->a[gate] + step->decay_bias[head];
        const float decay = expf(-step->decay_rate[head] * (MAX(time, 0) + log1pf(expf(-fabsf(time)))));
        const float strength = 1 / (1 + expf(-step->b[gate]));
        const float key_scale = inverse_length(key, dim, step->length_epsilon);
        const float query_scale = inverse_length(query, dim, step->length_epsilon) / sqrtf(dim);

        floats recalled[SLICE_VECTORS] = {0}, correction[SLICE_VECTORS], out[SLICE_VECTORS] = {0};
        for (int64_t row = 0; row < dim; row++) {
            UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
                recalled[v] = multiply_add(splat(key[row]), matrix[row][v], recalled[v]);
        }
        UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) {
            const floats value = load_first(values + v * LANES, count - v * LANES, 0);
            correction[v] = (value - recalled[v] * (decay * key_scale)) * (strength * key_scale);
        }
        for (int64_t row = 0; row < dim; row++) {
            UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) {
                matrix[row][v] = multiply_add(splat(key[row]), correction[v], matrix[row][v] * decay);
                out[v] = multiply_add(splat(query[row]), matrix[row][v], out[v]);
            }
        }
        float *target = step->out + gate * step->value_dim + first_column;
        UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
            store_first(target + v * LANES, out[v] * query_scale, count - v * LANES);
        const int32_t *after = pages_after(step, run, index);
        if (after) copy_rows(step, after, start, stride, dim, (float *)matrix, SLICE, count, 1);
    }
}

static void convolve_units(const void *context, int64_t first, int64_t end, int thread) {
    const DeltaStep *step = context;
    const int64_t units = DIVIDE_UP(step->channels, UNIT_FLOATS);
    for (int64_t task = first; task < end; task++) convolve(step, task / units, task % units * UNIT_FLOATS);
}

static void recur_heads(const void *context, int64_t first, int64_t end, int thread) {
    const DeltaStep *step = context;
    for (int64_t task = first; task < end; task++) {
        for (int64_t column = 0; column < step->value_dim; column += SLICE)
            recur(step, task / step->value_heads, task % step->value_heads, column);
    }
}

void delta_rule(const DeltaStep *step, int threads) {
    run_tasks(convolve_units, step, step->num_runs * DIVIDE_UP(step->channels, UNIT_FLOATS), threads);
    run_tasks(recur_heads, step, step->num_runs * step->value_heads, threads);
}

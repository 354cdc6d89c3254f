/* The matmul's inner loops. Each output is summed in feature order, which makes it batch invariant. */
#include "matmul.h"

#include "activations.h"
#include "fp8.h"
#include "int16.h"
#include "int8.h"

INLINE int64_t scales_start(const Weights *weights, int64_t rows) {
    return DIVIDE_UP(weights->depth, LANES) * LANES * rows;
}

INLINE void sum_products(const int rows, const int format, const Tile *tile, floats products[TILE_ROWS][2]) {
    const int64_t step = panel_step(format), depth = tile->weights->depth, ahead_step = tile->ahead_step;
    const char *panel = tile->columns, *ahead = tile->ahead;
    floats sums[TILE_ROWS][2];
    ints int_sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < 2; v++) {
            sums[row][v] = splat(0);
            if (format != INT8) continue;
            int_sums[row][v] = (ints)load(tile->weights->code_sums + (2 * tile->panel + v) * LANES) * -ZERO_CODE;
        }
    }

    for (int64_t k = 0; k < depth; k++, panel += step, ahead += ahead_step) {
        const float *inputs = tile->inputs + (k & -LANES) * rows + (k & (LANES - 1));
        __builtin_prefetch(ahead, 0, 2);
        if (step > CACHE_LINE) __builtin_prefetch(ahead + CACHE_LINE, 0, 2);
        const floats stored = load(panel);
        const floats a = format == BFLOAT16 ? (floats)((words)stored << 16) : stored;
        const floats b = format == BFLOAT16 ? (floats)((words)stored & 0xffff0000u) : load(panel + sizeof(floats));
        UNROLLED for (int row = 0; row < rows; row++) {
            if (format == INT8) {
                int_sums[row][0] = add_products(int_sums[row][0], splat_word(inputs + row * LANES), (ints)a);
                int_sums[row][1] = add_products(int_sums[row][1], splat_word(inputs + row * LANES), (ints)b);
            } else {
                sums[row][0] = multiply_add(splat(inputs[row * LANES]), a, sums[row][0]);
                sums[row][1] = multiply_add(splat(inputs[row * LANES]), b, sums[row][1]);
            }
        }
    }

    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < 2; v++)
            products[row][v] = format == INT8 ? to_floats(int_sums[row][v]) : sums[row][v];
    }
}

/* Applies the scales too. */
INLINE void sum_int16_products(const int rows, const Tile *tile, floats products[TILE_ROWS][2]) {
    const int64_t step = panel_step(INT16), ahead_step = tile->ahead_step;
    const char *panel = tile->columns, *ahead = tile->ahead;
    const float *inputs = tile->inputs, *input_scales = inputs + scales_start(tile->weights, rows);
    const float *scales = tile->scales;
    UNROLLED for (int row = 0; row < rows; row++) products[row][0] = products[row][1] = splat(0);

    for (int64_t left = tile->weights->depth; left > 0; left -= GROUP_WORDS) {
        ints sums[TILE_ROWS][2] = {0};
        for (const char *end = panel + MIN(left, GROUP_WORDS) * step; panel < end; inputs += (rows - 1) * LANES) {
#pragma GCC unroll 1
            for (int k = 0; k < LANES; k++, inputs++, panel += step, ahead += ahead_step) {
                __builtin_prefetch(ahead, 0, 2);
                if (step > CACHE_LINE) __builtin_prefetch(ahead + CACHE_LINE, 0, 2);
                const ints a = (ints)in_register(load(panel)), b = (ints)in_register(load(panel + sizeof(floats)));
                UNROLLED for (int row = 0; row < rows; row++) {
                    sums[row][0] = add_pair_products(sums[row][0], inputs + row * LANES, a);
                    sums[row][1] = add_pair_products(sums[row][1], inputs + row * LANES, b);
                }
            }
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            UNROLLED for (int v = 0; v < 2; v++)
                products[row][v] += to_floats(sums[row][v]) * input_scales[row] * load(scales + v * LANES);
        }
        input_scales += rows, scales += PANEL_COLUMNS;
    }
}

static void sum_any_products(const Tile *tile, floats products[TILE_ROWS][2]) {
    const int64_t stored_as = tile->weights->format == FP8 ? BFLOAT16 : tile->weights->format;
#define TILE(count, format) if (stored_as == format) sum_products(count, format, tile, products);
#define ROWS(count)                                                      \
    case count:                                                          \
        TILE(count, FLOAT32) TILE(count, BFLOAT16) TILE(count, INT8)     \
        if (stored_as == INT16) sum_int16_products(count, tile, products); \
        break;
    switch (tile->rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
#if REGISTERS == 32
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
#endif
    }
}

void multiply_tile(const Tile *tile, float *restrict out, int64_t out_stride) {
    const Weights *weights = tile->weights;
    const int64_t offset = tile->panel * PANEL_COLUMNS;
    const int64_t columns_left = weights->width - (weights->is_gated ? offset / 2 : offset);
    const float *input_scales = tile->inputs + scales_start(weights, tile->rows);
    /* Another core may hold these lines, and the arithmetic hides the wait for them. */
    for (int64_t row = 0; row < tile->rows; row++) {
        __builtin_prefetch(out + row * out_stride, 1);
        if (!weights->is_gated) __builtin_prefetch(out + row * out_stride + LANES, 1);
    }
    floats products[TILE_ROWS][2];
    sum_any_products(tile, products);
    for (int64_t row = 0; row < tile->rows; row++, out += out_stride) {
        floats a = products[row][0], b = products[row][1];
        if (weights->format == INT8 || weights->format == FP8) {
            a = a * input_scales[row] * load(tile->scales);
            b = b * input_scales[row] * load(tile->scales + LANES);
        }
        if (weights->bias) a += load(weights->bias + offset), b += load(weights->bias + offset + LANES);
        if (weights->is_gated) {
            store_first(out, activate(weights->activation, a) * b, columns_left);
            continue;
        }
        if (weights->activation != NO_ACTIVATION) a = activate(weights->activation, a), b = activate(weights->activation, b);
        store_first(out, a, columns_left);
        store_first(out + LANES, b, columns_left - LANES);
    }
}

/* Vectors of codes are `stride` words apart, and scales `scale_stride`. */
INLINE void quantize_groups(const float *row, int64_t features, float *codes, int64_t stride, float *scales,
                            int64_t scale_stride) {
    for (int64_t k = 0; k < features; k += GROUP_FEATURES, codes += GROUP_WORDS / LANES * stride, scales += scale_stride)
        *scales = quantize_int16_row(row + k, MIN(GROUP_FEATURES, features - k), codes, stride);
}

/* Fills codes[rows][depth] and scales[rows][groups], for prepacking. */
void quantize_int16_weights(const float *weights, int64_t rows, int64_t features, float *codes, float *scales) {
    const int64_t depth = DIVIDE_UP(features, 2 * LANES) * LANES, groups = DIVIDE_UP(features, GROUP_FEATURES);
    for (int64_t row = 0; row < rows; row++)
        quantize_groups(weights + row * features, features, codes + row * depth, LANES, scales + row * groups, 1);
}

void round_panel(const Weights *weights, float *panel, float *scales) {
    const int64_t padded = 2 * weights->depth;
    memset(panel + weights->features * PANEL_COLUMNS, 0, (padded - weights->features) * PANEL_COLUMNS * sizeof(float));
    for (int64_t start = 0; start < padded; start += GROUP_FEATURES, scales += PANEL_COLUMNS) {
        const int64_t end = MIN(start + GROUP_FEATURES, padded);
        floats squares[2] = {0}, largest[2] = {0};
        for (int64_t k = start; k < end; k += 2) {
            UNROLLED for (int v = 0; v < 2; v++) {
                const floats low = load(panel + (2 * k + v) * LANES), high = load(panel + (2 * k + 2 + v) * LANES);
                squares[v] += low * low + high * high;
                largest[v] = maximum(maximum(absolute(low), absolute(high)), largest[v]);
            }
        }
        for (int i = 0; i < PANEL_COLUMNS; i++)
            scales[i] = scale_for(squares[i / LANES][i % LANES], largest[i / LANES][i % LANES], INT16_NORM, INT16_MAX);
        const floats inverses[2] = {1.0f / load(scales), 1.0f / load(scales + LANES)};
        for (int64_t k = start; k < end; k += 2) {
            UNROLLED for (int v = 0; v < 2; v++) {
                const floats low = load(panel + (2 * k + v) * LANES), high = load(panel + (2 * k + 2 + v) * LANES);
                store(panel + (k + v) * LANES, round_to_words(low * inverses[v], high * inverses[v]));
            }
        }
    }
}

void pack_row(const Weights *weights, const float *features, float *inputs, int64_t row, int64_t rows) {
    float *scale = inputs + scales_start(weights, rows) + row;
    if (weights->format == INT16) {
        quantize_groups(features, weights->features, inputs + row * LANES, rows * LANES, scale, rows);
        return;
    }
    float codes[weights->scales ? packed_row_words(weights) : 1];
    if (weights->format == INT8) *scale = quantize_int8_row(features, weights->features, (uint8_t *)codes);
    if (weights->format == FP8) *scale = quantize_fp8_row(features, weights->features, codes);
    const float *from = weights->scales ? codes : features;
    for (int64_t k = 0; k < weights->depth; k += LANES)
        store(inputs + k * rows + row * LANES, load_first(from + k, weights->depth - k, 0));
}

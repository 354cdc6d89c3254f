/* Matrix products over weights packed once, at load.
 *
 * A panel holds two vectors of output columns for every input feature: [depth][2][LANES]. Weights
 * that bfloat16 holds exactly are stored as [depth][LANES] words, one column in each half, and
 * widened in registers: the same products from half the memory traffic. In int8, a word of weights
 * or of inputs holds four features.
 *
 * Each output is summed in feature order, so a row's result does not depend on its neighbours.
 */
#include <stdlib.h>

#include "int8.h"

#define TILE_ROWS (REGISTERS == 32 ? 12 : 6) /* two accumulators a row, and room for the operands */
#define GROUP_BYTES (512 * 1024)             /* inputs kept in L2 while the panels stream past */
#define MIN_GROUP_TILES 8                    /* enough arithmetic to hide reading a panel */

enum { FLOAT32, BFLOAT16, INT8 };

typedef struct {
    const char *panels;
    const float *bias, *scales; /* [num_panels][2][LANES], or null; scales are for int8 */
    const int32_t *code_sums;   /* likewise */
    int64_t num_panels, features, depth, width; /* depth is in words */
    int64_t format;
    int64_t gated; /* a panel's two vectors are gate and up: the output is silu(gate) * up */
} Weights;

int64_t vector_lanes(void) { return LANES; }

INLINE floats silu(floats x) {
    ints negative = x < 0.0f;
    floats decay = exp_negative(where(negative, x, -x));
    return x * where(negative, decay, splat(1)) / (1.0f + decay);
}

/* inputs: [depth][rows], and in int8 then each row's scale. Fetches `ahead_step` bytes of `ahead` into L2 for each word. */
INLINE void multiply_tile(const int rows, const int format, const Weights *weights, int64_t index,
                          const float *inputs, float *out, const char *ahead, int64_t ahead_step) {
    const int64_t step = (format == BFLOAT16 ? 1 : 2) * sizeof(floats), depth = weights->depth, own = index * 2 * LANES;
    const char *panel = weights->panels + index * depth * step;
    floats first[TILE_ROWS], second[TILE_ROWS];
    ints first_sums[TILE_ROWS], second_sums[TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++) {
        first[row] = second[row] = splat(0);
        if (format != INT8) continue;
        first_sums[row] = (ints)load(weights->code_sums + own) * -ZERO_CODE;
        second_sums[row] = (ints)load(weights->code_sums + own + LANES) * -ZERO_CODE;
    }

    for (int64_t k = 0; k < depth; k++, panel += step, inputs += rows, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        if (step > CACHE_LINE) __builtin_prefetch(ahead + CACHE_LINE, 0, 2);
        floats stored = load(panel);
        floats a = format == BFLOAT16 ? (floats)((words)stored << 16) : stored;
        floats b = format == BFLOAT16 ? (floats)((words)stored & 0xffff0000u) : load(panel + sizeof(floats));
        UNROLLED for (int row = 0; row < rows; row++) {
            if (format == INT8) {
                int32_t codes;
                memcpy(&codes, inputs + row, sizeof codes);
                first_sums[row] = add_products(first_sums[row], codes - (ints){0}, (ints)a);
                second_sums[row] = add_products(second_sums[row], codes - (ints){0}, (ints)b);
            } else {
                first[row] += inputs[row] * a;
                second[row] += inputs[row] * b;
            }
        }
    }

    const int64_t width = weights->width, column = index * (weights->gated ? 1 : 2) * LANES;
    const float *bias = weights->bias ? weights->bias + own : NULL;
    UNROLLED for (int row = 0; row < rows; row++) {
        floats a = first[row], b = second[row];
        if (format == INT8) {
            a = __builtin_convertvector(first_sums[row], floats) * inputs[row] * load(weights->scales + own);
            b = __builtin_convertvector(second_sums[row], floats) * inputs[row] * load(weights->scales + own + LANES);
        }
        if (bias) a += load(bias), b += load(bias + LANES);
        float *to = out + row * width + column;
        if (weights->gated) {
            store_first(to, silu(a) * b, width - column);
        } else {
            store_first(to, a, width - column);
            store_first(to + LANES, b, width - column - LANES);
        }
    }
}

static void multiply_any_tile(int rows, const Weights *weights, int64_t index, const float *inputs,
                              float *out, const char *ahead, int64_t ahead_step) {
#define TILE(count, kind) \
    if (weights->format == kind) multiply_tile(count, kind, weights, index, inputs, out, ahead, ahead_step);
#define ROWS(count) case count: TILE(count, FLOAT32) TILE(count, BFLOAT16) TILE(count, INT8) break;
    switch (rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
#if REGISTERS == 32
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
#endif
    }
}

/* out[rows][width] = inputs[rows][features] x weights. Returns 0, or 1 if out of memory. */
int linear(const Weights *weights, const float *inputs, float *out, int64_t rows, int threads) {
    const int64_t depth = weights->depth, features = weights->features, row_words = depth + (weights->format == INT8);
    const int64_t step = (weights->format == BFLOAT16 ? 1 : 2) * sizeof(floats);
    const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    const int64_t most = MAX(MIN_GROUP_TILES, GROUP_BYTES / (TILE_ROWS * depth * 4));
    const int64_t groups = (tiles + most - 1) / most;
    float *transposed = malloc(rows * row_words * sizeof(float));
    if (!transposed) return 1;
/* Tiles are of even height, so that no thin last tile runs at a fraction of the rate. */
#define FIRST_ROW(tile) ((tile) * rows / tiles)

#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t start = FIRST_ROW(tile), height = FIRST_ROW(tile + 1) - start;
            const float *from = inputs + start * features;
            float *to = transposed + start * row_words;
            if (weights->format == INT8) {
                for (int64_t row = 0; row < height; row++)
                    to[depth * height + row] = quantize_row(from + row * features, features, to + row, height);
            } else {
                for (int64_t k = 0; k < depth; k++)
                    for (int64_t row = 0; row < height; row++) *to++ = from[row * depth + k];
            }
        }
        for (int64_t group = 0; group < groups; group++) {
            const int64_t first = group * tiles / groups, count = (group + 1) * tiles / groups - first;
            const int64_t ahead_step = (step + count - 1) / count;
#pragma omp for schedule(guided) nowait
            for (int64_t index = 0; index < weights->num_panels; index++) {
                /* Each tile fetches its share of the next panel. Prefetching past the end is harmless. */
                const char *next = weights->panels + (index + 1) * depth * step;
                for (int64_t tile = 0; tile < count; tile++) {
                    const int64_t start = FIRST_ROW(first + tile);
                    multiply_any_tile(FIRST_ROW(first + tile + 1) - start, weights, index,
                                      transposed + start * row_words, out + start * weights->width,
                                      next + tile * depth * step / count, ahead_step);
                }
            }
        }
    }
    free(transposed);
    return 0;
}

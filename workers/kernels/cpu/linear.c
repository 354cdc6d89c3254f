/* Matrix products over weights packed once, at load.
 *
 * A panel holds two vectors of output columns for every input feature: [depth][2][LANES]. Weights
 * that bfloat16 holds exactly (fp8's codes among them) are stored as [depth][LANES] words, one
 * column in each half, and widened in registers: the same products from half the memory traffic.
 * In int8, a word of weights or of inputs holds four features. A quantized checkpoint's weights stay
 * packed, and each thread expands the panel that it is working on.
 *
 * Each output is summed in feature order, so a row's result does not depend on its neighbours.
 */
#include <omp.h>
#include <stdlib.h>

#include "activations.h"
#include "fp8.h"
#include "int8.h"
#include "packed.h"

#define TILE_ROWS (REGISTERS == 32 ? 12 : 6) /* two accumulators a row, and room for the operands */
#define GROUP_BYTES (512 * 1024)             /* inputs kept in L2 while the panels stream past */
#define MIN_GROUP_TILES 8                    /* enough arithmetic to hide reading a panel */

enum { FLOAT32, BFLOAT16, INT8, FP8 };

typedef struct {
    const char *panels;
    const float *bias, *scales; /* [num_panels][2][LANES], or null; scales are for int8 and fp8 */
    const int32_t *code_sums;   /* likewise, for int8 */
    int64_t num_panels, features, depth, width; /* depth is in words */
    int64_t format;
    int64_t activation; /* unless NO_GATE, a panel's two vectors are gate and up: the output is f(gate) * up */
    Packing packing;    /* unless NOT_PACKED, it stands for `panels`, and the format is FLOAT32 */
} Weights;

/* Some rows of inputs, and one panel. */
typedef struct {
    const Weights *weights;
    int64_t panel, rows;
    const char *columns; /* the panel's weights */
    const float *inputs; /* [depth][rows], and with 8-bit weights then each row's scale */
    const char *ahead;   /* `ahead_step` bytes of this are fetched into L2 for each word of depth */
    int64_t ahead_step;
} Tile;

int64_t vector_lanes(void) { return LANES; }

INLINE int64_t panel_step(int64_t format) { return (format == BFLOAT16 || format == FP8 ? 1 : 2) * sizeof(floats); }

INLINE void multiply_tile(const int rows, const int format, const Tile *tile, floats products[TILE_ROWS][2]) {
    const int64_t step = panel_step(format), depth = tile->weights->depth, ahead_step = tile->ahead_step;
    const char *panel = tile->columns, *ahead = tile->ahead;
    const float *inputs = tile->inputs;
    floats sums[TILE_ROWS][2];
    ints int_sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < 2; v++) {
            sums[row][v] = splat(0);
            if (format != INT8) continue;
            int_sums[row][v] = (ints)load(tile->weights->code_sums + (2 * tile->panel + v) * LANES) * -ZERO_CODE;
        }
    }

    for (int64_t k = 0; k < depth; k++, panel += step, inputs += rows, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        if (step > CACHE_LINE) __builtin_prefetch(ahead + CACHE_LINE, 0, 2);
        const floats stored = load(panel);
        const floats a = format == BFLOAT16 ? (floats)((words)stored << 16) : stored;
        const floats b = format == BFLOAT16 ? (floats)((words)stored & 0xffff0000u) : load(panel + sizeof(floats));
        UNROLLED for (int row = 0; row < rows; row++) {
            if (format == INT8) {
                int32_t codes;
                memcpy(&codes, inputs + row, sizeof codes);
                int_sums[row][0] = add_products(int_sums[row][0], codes - (ints){0}, (ints)a);
                int_sums[row][1] = add_products(int_sums[row][1], codes - (ints){0}, (ints)b);
            } else {
                sums[row][0] = multiply_add(splat(inputs[row]), a, sums[row][0]);
                sums[row][1] = multiply_add(splat(inputs[row]), b, sums[row][1]);
            }
        }
    }

    UNROLLED for (int row = 0; row < rows; row++) {
        UNROLLED for (int v = 0; v < 2; v++)
            products[row][v] = format == INT8 ? __builtin_convertvector(int_sums[row][v], floats) : sums[row][v];
    }
}

static void multiply_any_tile(const Tile *tile, floats products[TILE_ROWS][2]) {
    const int64_t stored_as = tile->weights->format == FP8 ? BFLOAT16 : tile->weights->format;
#define TILE(count, format) if (stored_as == format) multiply_tile(count, format, tile, products);
#define ROWS(count) case count: TILE(count, FLOAT32) TILE(count, BFLOAT16) TILE(count, INT8) break;
    switch (tile->rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
#if REGISTERS == 32
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
#endif
    }
}

/* Applies the scales, the bias and the gate. `out` is the tile's first row. */
static void store_tile(const Tile *tile, floats products[TILE_ROWS][2], float *restrict out) {
    const Weights *weights = tile->weights;
    const int64_t width = weights->width, offset = tile->panel * 2 * LANES;
    const int64_t column = weights->activation == NO_GATE ? offset : offset / 2;
    const float *input_scales = tile->inputs + weights->depth * tile->rows;
    for (int64_t row = 0; row < tile->rows; row++) {
        floats a = products[row][0], b = products[row][1];
        if (weights->scales) {
            a = a * input_scales[row] * load(weights->scales + offset);
            b = b * input_scales[row] * load(weights->scales + offset + LANES);
        }
        if (weights->bias) a += load(weights->bias + offset), b += load(weights->bias + offset + LANES);
        float *to = out + row * width + column;
        if (weights->activation == NO_GATE) {
            store_first(to, a, width - column);
            store_first(to + LANES, b, width - column - LANES);
        } else {
            store_first(to, activate(weights->activation, a) * b, width - column);
        }
    }
}

/* From [rows][features] to the layout of `Tile.inputs`. */
static void pack_inputs(const Weights *weights, const float *from, int64_t rows, float *to) {
    const int64_t features = weights->features;
    float *scales = to + weights->depth * rows;
    if (weights->format == INT8) {
        for (int64_t row = 0; row < rows; row++)
            scales[row] = quantize_int8_row(from + row * features, features, to + row, rows);
    } else if (weights->format == FP8) {
        for (int64_t row = 0; row < rows; row++)
            scales[row] = quantize_fp8_row(from + row * features, features, to + row, rows);
    } else {
        for (int64_t k = 0; k < features; k++)
            for (int64_t row = 0; row < rows; row++) *to++ = from[row * features + k];
    }
}

/* out[rows][width] = inputs[rows][features] x weights. Returns 1 if out of memory. */
int linear(const Weights *weights, const float *inputs, float *out, int64_t rows, int threads) {
    if (!rows) return 0;
    const int64_t depth = weights->depth, row_words = depth + (weights->scales != NULL);
    const int64_t step = panel_step(weights->format), tiles = DIVIDE_UP(rows, TILE_ROWS);
    const int64_t max_group_tiles = MAX(MIN_GROUP_TILES, GROUP_BYTES / (TILE_ROWS * depth * 4));
    const int64_t groups = DIVIDE_UP(tiles, max_group_tiles);
    float *packed = malloc(rows * row_words * sizeof(float));
    const int is_packed = weights->packing.element != NOT_PACKED;
    char *expanded = is_packed ? aligned_alloc(sizeof(floats), threads * depth * step) : NULL;
    if (!packed || (is_packed && !expanded)) {
        free(packed), free(expanded);
        return 1;
    }
/* Tiles are of even height, so that no thin last tile runs at a fraction of the rate. */
#define FIRST_ROW(tile) ((tile) * rows / tiles)

#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t start = FIRST_ROW(tile), height = FIRST_ROW(tile + 1) - start;
            pack_inputs(weights, inputs + start * weights->features, height, packed + start * row_words);
        }
        for (int64_t group = 0; group < groups; group++) {
            const int64_t first = group * tiles / groups, count = (group + 1) * tiles / groups - first;
            const int64_t ahead_step = is_packed ? 0 : DIVIDE_UP(step, count);
#pragma omp for schedule(guided) nowait
            for (int64_t panel = 0; panel < weights->num_panels; panel++) {
                const char *columns = is_packed ? expanded + omp_get_thread_num() * depth * step
                                                : weights->panels + panel * depth * step;
                if (is_packed) expand_panel(&weights->packing, panel, depth, (float *)columns);
                /* Each tile fetches its share of the next panel. Prefetching past the end is harmless. */
                const char *next = is_packed ? columns : columns + depth * step;
                for (int64_t i = 0; i < count; i++) {
                    const int64_t start = FIRST_ROW(first + i), height = FIRST_ROW(first + i + 1) - start;
                    const Tile tile = {weights, panel, height, columns, packed + start * row_words,
                                       next + i * depth * step / count, ahead_step};
                    floats products[TILE_ROWS][2];
                    multiply_any_tile(&tile, products);
                    store_tile(&tile, products, out + start * weights->width);
                }
            }
        }
    }
    free(packed), free(expanded);
    return 0;
}

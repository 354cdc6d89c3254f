/* The interface between linear.c, which divides the work, and matmul.c, which does the arithmetic.
 *
 * Weights are prepacked once, at load. A panel holds two vectors of output columns for every input feature:
 * [depth][2][LANES]. Weights that bfloat16 holds exactly (fp8's codes among them) are stored as [depth][LANES]
 * words, one column in each half, and widened in registers. That halves the memory traffic and changes no result.
 * In int8, a word of weights or of inputs holds four features. A quantized checkpoint's weights stay quantized,
 * and each thread dequantizes the panel that it is working on.
 */
#pragma once
#include "dequantize.h"

#define TILE_ROWS (REGISTERS == 32 ? 12 : 6) /* two accumulators a row, and room for the operands */
#define PANEL_COLUMNS (2 * LANES)

enum { FLOAT32, BFLOAT16, INT8, FP8 };

typedef struct {
    const char *panels;
    const float *bias, *scales; /* [num_panels][2][LANES], or null; scales are for int8 and fp8 */
    const int32_t *code_sums;   /* the same shape, for int8 */
    int64_t num_panels, features, depth, width; /* depth is in words */
    int64_t format;
    int64_t activation; /* unless NO_GATE, a panel's two vectors are gate and up: the output is f(gate) * up */
    Checkpoint checkpoint; /* unless NOT_QUANTIZED, it replaces `panels`, and the format is FLOAT32 */
} Weights;

/* Some rows of inputs, and one panel. */
typedef struct {
    const Weights *weights;
    int64_t panel, rows;
    const char *columns; /* the panel's weights */
    const float *inputs; /* [vectors of depth][rows][LANES], and then each row's scale, for 8-bit weights */
    const char *ahead;   /* `ahead_step` bytes of this are fetched into L2 for each word of depth */
    int64_t ahead_step;
} Tile;

INLINE int64_t panel_step(int64_t format) { return (format == BFLOAT16 || format == FP8 ? 1 : 2) * sizeof(floats); }

INLINE int64_t panel_bytes(const Weights *weights) { return weights->depth * panel_step(weights->format); }

INLINE const char *panel_of(const Weights *weights, int64_t panel) {
    return weights->panels + panel * panel_bytes(weights);
}

/* The words that each row of a tile takes in `Tile.inputs`. */
INLINE int64_t packed_row_words(const Weights *weights) { return (DIVIDE_UP(weights->depth, LANES) + 1) * LANES; }

/* Writes `features` as one row of a tile's inputs. */
INTERNAL void pack_row(const Weights *weights, const float *features, float *inputs, int64_t row, int64_t rows);

/* Applies the scales, the bias and the gate too. `out` is the tile's first row at the panel's first column. */
INTERNAL void multiply_tile(const Tile *tile, float *out, int64_t out_stride);

/* The interface between linear.c, which divides the work, and matmul.c, which does the arithmetic.
 *
 * Weights are prepacked once, at load. A panel holds two vectors of output columns for every input feature:
 * [depth][2][LANES]. Weights that bfloat16 holds exactly (fp8's codes among them) are stored as [depth][LANES]
 * words, one column in each half, and widened in registers. That halves the memory traffic and changes no result.
 * In int8, a word of weights or of inputs holds four features. A quantized checkpoint's weights stay quantized,
 * and each thread dequantizes the panel that it is working on.
 *
 * In int16, a word holds two features. Each group of features has scales of its own, so the codes keep their precision
 * however wide the layer is, and an outlier costs only its own group.
 */
#pragma once
#include "dequantize.h"

#define TILE_ROWS (REGISTERS == 32 ? 12 : 6) /* two accumulators a row, and room for the operands */
#define PANEL_COLUMNS (2 * LANES)

#define GROUP_FEATURES 1024
#define GROUP_WORDS (GROUP_FEATURES / 2)

enum { FLOAT32, BFLOAT16, INT8, FP8, INT16 };

typedef struct {
    const char *panels;
    const float *bias;        /* [num_panels][2][LANES], or null */
    const float *scales;      /* [num_panels][groups][2][LANES], or null; int8 and fp8 have one group */
    const int32_t *code_sums; /* [num_panels][2][LANES], for int8 */
    int64_t num_panels, features, depth, width; /* depth is in words, and in int16 it is whole vectors */
    int64_t format;
    int64_t activation;
    int64_t is_gated; /* a panel's two vectors are gate and up: the output is activation(gate) * up */
    Checkpoint checkpoint; /* unless NOT_QUANTIZED, it replaces `panels` and `scales`, in FLOAT32 or INT16 */
} Weights;

/* Some rows of inputs, and one panel. */
typedef struct {
    const Weights *weights;
    int64_t panel, rows;
    const char *columns; /* the panel's weights */
    const float *scales; /* and theirs */
    const float *inputs; /* [vectors of depth][rows][LANES], and then any scales: [groups][rows] */
    const char *ahead;   /* `ahead_step` bytes of this are fetched into L2 for each word of depth */
    int64_t ahead_step;
} Tile;

INLINE int64_t panel_step(int64_t format) { return (format == BFLOAT16 || format == FP8 ? 1 : 2) * sizeof(floats); }

INLINE int64_t panel_bytes(const Weights *weights) { return weights->depth * panel_step(weights->format); }

INLINE const char *panel_of(const Weights *weights, int64_t panel) {
    return weights->panels + panel * panel_bytes(weights);
}

INLINE int64_t scale_groups(const Weights *weights) {
    return weights->format == INT16 ? DIVIDE_UP(weights->features, GROUP_FEATURES) : 1;
}

/* The words that each row of a tile takes in `Tile.inputs`. */
INLINE int64_t packed_row_words(const Weights *weights) {
    return (DIVIDE_UP(weights->depth, LANES) + DIVIDE_UP(scale_groups(weights), LANES)) * LANES;
}

/* Rounds a panel of float32, [features][2][LANES], to int16 in place. */
INTERNAL void round_panel(const Weights *weights, float *panel, float *scales);

/* Writes `features` as one row of a tile's inputs. */
INTERNAL void pack_row(const Weights *weights, const float *features, float *inputs, int64_t row, int64_t rows);

/* Applies the scales, the bias and the activation too. `out` is the tile's first row at the panel's first column. */
INTERNAL void multiply_tile(const Tile *tile, float *out, int64_t out_stride);

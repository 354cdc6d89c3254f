/* The matmul's register tile alone, on operands that stay in L1. Each function returns the operations that it ran. */
#include "int16.h"
#include "matmul.h"

#define DEPTH 128 /* words */

INLINE int64_t multiply(const int is_int16, const float *operands, int64_t repeats, float *out) {
    const float *weights = operands, *inputs = operands + DEPTH * PANEL_COLUMNS;
    floats sums[TILE_ROWS][2] = {0};
    for (int64_t k = 0; k < repeats * DEPTH; k++) {
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            UNROLLED for (int v = 0; v < 2; v++) {
                const float *input = inputs + (k & (DEPTH - 1)) * TILE_ROWS + row;
                const floats columns = load(weights + (k & (DEPTH - 1)) * PANEL_COLUMNS + v * LANES);
                sums[row][v] = is_int16 ? (floats)add_pair_products((ints)sums[row][v], input, (ints)columns)
                                        : multiply_add(splat(*input), columns, sums[row][v]);
            }
        }
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) store(out + row * LANES, (floats)((ints)sums[row][0] ^ (ints)sums[row][1]));
    return repeats * DEPTH * TILE_ROWS * PANEL_COLUMNS * (is_int16 ? 4 : 2);
}

int64_t float32(const float *operands, int64_t repeats, float *out) { return multiply(0, operands, repeats, out); }

int64_t int16(const float *operands, int64_t repeats, float *out) { return multiply(1, operands, repeats, out); }

/* The matmul's register tile alone, on operands that stay in L1. Each function returns the operations that it ran. */
#include "int16.h"
#include "matmul.h"

#define DEPTH 128 /* words */

INLINE int64_t multiply(const int is_int16, const float *operands, int64_t repeats, float *out) {
    const float *weights = operands, *inputs = operands + DEPTH * PANEL_COLUMNS;
    floats sums[TILE_ROWS][2] = {0};
    ints int_sums[TILE_ROWS][2] = {0};
    for (int64_t repeat = 0; repeat < repeats; repeat++) {
#pragma GCC unroll 1
        for (int k = 0; k < DEPTH; k++) {
            floats columns[2];
            UNROLLED for (int v = 0; v < 2; v++) columns[v] = in_register(load(weights + (2 * k + v) * LANES));
            UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
                const float *input = inputs + k * TILE_ROWS + row;
                UNROLLED for (int v = 0; v < 2; v++) {
                    if (is_int16) int_sums[row][v] = add_pair_products(int_sums[row][v], input, (ints)columns[v]);
                    if (!is_int16) sums[row][v] = multiply_add(splat(*input), columns[v], sums[row][v]);
                }
            }
        }
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        UNROLLED for (int v = 0; v < 2; v++)
            store(out + (2 * row + v) * LANES, is_int16 ? to_floats(int_sums[row][v]) : sums[row][v]);
    }
    return repeats * DEPTH * TILE_ROWS * PANEL_COLUMNS * (is_int16 ? 4 : 2);
}

int64_t float32(const float *operands, int64_t repeats, float *out) { return multiply(0, operands, repeats, out); }

int64_t int16(const float *operands, int64_t repeats, float *out) { return multiply(1, operands, repeats, out); }

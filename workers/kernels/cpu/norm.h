/* Root-mean-square normalisation of one row. */
#pragma once
#include "simd.h"

typedef struct {
    const float *weight; /* null for no norm */
    float epsilon;
} Norm;

INLINE float inverse_rms(const Norm *norm, const float *row, int64_t width) {
    floats squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        const floats x = load_first(row + i, width - i, 0);
        squares = multiply_add(x, x, squares);
    }
    return 1.0f / sqrtf(sum_lanes(squares) / width + norm->epsilon);
}

/* `out` may be `row`. */
INLINE void normalize(const Norm *norm, const float *row, float *out, int64_t width) {
    const float scale = inverse_rms(norm, row, width), *weight = norm->weight;
#pragma omp simd
    for (int64_t i = 0; i < width; i++) out[i] = weight[i] * (row[i] * scale);
}

/* Rotary positions, in place. */
#include "simd.h"

/* Each row begins with `heads` heads to rotate; cos and sin are [rows][dim]. */
void rotate_halves(float *values, const float *cos, const float *sin, int64_t rows, int64_t width, int64_t heads,
                   int64_t dim, int threads) {
    const int64_t half = dim / 2;
#pragma omp parallel for num_threads(threads) if (rows * width > PARALLEL_ABOVE)
    for (int64_t row = 0; row < rows; row++) {
        const float *c = cos + row * dim, *s = sin + row * dim;
        for (int64_t head = 0; head < heads; head++) {
            float *x = values + row * width + head * dim;
#pragma omp simd
            for (int64_t i = 0; i < half; i++) {
                const float low = x[i], high = x[half + i];
                x[i] = low * c[i] - high * s[i];
                x[half + i] = high * c[half + i] + low * s[half + i];
            }
        }
    }
}

/* Root-mean-square normalisation in one pass over memory. */
#include "simd.h"

void rms_norm(const float *inputs, const float *weight, float *out, int64_t rows, int64_t width,
              float epsilon, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > PARALLEL_ABOVE)
    for (int64_t row = 0; row < rows; row++) {
        const float *x = inputs + row * width;
        floats squares = splat(0);
        int64_t i = 0;
        for (; i + LANES <= width; i += LANES) squares += load(x + i) * load(x + i);
        float total = sum_lanes(squares);
        for (; i < width; i++) total += x[i] * x[i];
        const float scale = 1.0f / sqrtf(total / width + epsilon);
        for (i = 0; i < width; i++) out[row * width + i] = weight[i] * (x[i] * scale);
    }
}

/* The residual add and the norm that follows it, in one pass over memory. */
#include "norm.h"

/* residual += update_norm(update), unless update is null; then out = norm(residual). All are [rows][width]. */
void residual_norm(const Norm *norm, const Norm *update_norm, const float *update, float *residual, float *out,
                   int64_t rows, int64_t width, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > PARALLEL_ABOVE)
    for (int64_t row = 0; row < rows; row++) {
        float *sums = residual + row * width, *normed = out + row * width;
        if (update) {
            const float *added = update + row * width;
            if (update_norm->weight) {
                normalize(update_norm, added, normed, width);
                added = normed;
            }
#pragma omp simd
            for (int64_t i = 0; i < width; i++) sums[i] += added[i];
        }
        normalize(norm, sums, normed, width);
    }
}

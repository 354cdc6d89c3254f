/* The residual add and the norm that follows it, in one pass over memory. */
#include "norm.h"

#include "threads.h"

typedef struct {
    const Norm *norm, *update_norm;
    const float *update;
    float *residual, *out;
    int64_t width;
} Rows;

static void normalize_rows(const void *context, int64_t first, int64_t end, int thread) {
    const Rows *rows = context;
    const int64_t width = rows->width;
    for (int64_t row = first; row < end; row++) {
        float *sums = rows->residual + row * width, *normed = rows->out + row * width;
        if (rows->update) {
            const float *added = rows->update + row * width;
            if (rows->update_norm->weight) {
                normalize(rows->update_norm, added, normed, width);
                added = normed;
            }
#pragma omp simd
            for (int64_t i = 0; i < width; i++) sums[i] += added[i];
        }
        normalize(rows->norm, sums, normed, width);
    }
}

/* residual += update_norm(update), unless update is null; then out = norm(residual). All are [rows][width]. */
void residual_norm(const Norm *norm, const Norm *update_norm, const float *update, float *residual, float *out,
                   int64_t rows, int64_t width, int threads) {
    const Rows context = {norm, update_norm, update, residual, out, width};
    run_tasks(normalize_rows, &context, rows, threads_for(rows * width, threads));
}

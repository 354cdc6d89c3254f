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

typedef struct {
    const float *weight, *bias, *residual;
    float *update;
    int64_t width;
    float epsilon;
} LayerNormRows;

static void layer_norm_rows(const void *context, int64_t first, int64_t end, int thread) {
    const LayerNormRows *rows = context;
    const int64_t width = rows->width;
    const float *weight = rows->weight, *bias = rows->bias;
    for (int64_t row = first; row < end; row++) {
        float *values = rows->update + row * width;
        const float *residual = rows->residual + row * width;
        floats total = splat(0);
        for (int64_t i = 0; i < width; i += LANES) {
            const floats x = load_first(values + i, width - i, 0) + load_first(residual + i, width - i, 0);
            store_first(values + i, x, width - i);
            total += x;
        }
        const float mean = sum_lanes(total) / width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) values[i] -= mean;
        const float scale = inverse_rms(&(Norm){weight, rows->epsilon}, values, width);
#pragma omp simd
        for (int64_t i = 0; i < width; i++) values[i] = weight[i] * (values[i] * scale) + bias[i];
    }
}

/* update = layer_norm(update + residual). Both are [rows][width]. */
void residual_layer_norm(const float *weight, const float *bias, float epsilon, float *update, const float *residual,
                         int64_t rows, int64_t width, int threads) {
    const LayerNormRows context = {weight, bias, residual, update, width, epsilon};
    run_tasks(layer_norm_rows, &context, rows, threads_for(rows * width, threads));
}

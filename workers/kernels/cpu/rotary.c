/* Applies QK norms and rotary embeddings in place. */
#include "norm.h"
#include "threads.h"

typedef struct {
    Norm query_norm, key_norm;
    const float *cos, *sin; /* [positions][pairs] */
    int64_t pairs;          /* feature i rotates with feature pairs + i; those from 2 * pairs on do not rotate */
    int64_t heads, num_kv_heads, dim;
} Rotary;

typedef struct {
    const Rotary *rotary;
    float *qkv;
    const int64_t *positions;
    int64_t width;
} Tokens;

static void rotate_tokens(const void *context, int64_t first, int64_t end, int thread) {
    const Tokens *tokens = context;
    const Rotary *rotary = tokens->rotary;
    const int64_t pairs = rotary->pairs, dim = rotary->dim;
    for (int64_t token = first; token < end; token++) {
        const int64_t row = tokens->positions ? tokens->positions[token] : token;
        const float *cos = rotary->cos + row * pairs, *sin = rotary->sin + row * pairs;
        for (int64_t head = 0; head < rotary->heads + rotary->num_kv_heads; head++) {
            float *x = tokens->qkv + token * tokens->width + head * dim;
            const Norm *norm = head < rotary->heads ? &rotary->query_norm : &rotary->key_norm;
            if (norm->weight) normalize(norm, x, x, dim);
#pragma omp simd
            for (int64_t i = 0; i < pairs; i++) {
                const float low = x[i], high = x[pairs + i];
                x[i] = low * cos[i] - high * sin[i];
                x[pairs + i] = high * cos[i] + low * sin[i];
            }
        }
    }
}

/* Each row of qkv[tokens][width] begins with its query heads and then its key heads.
 * Without `positions`, the tables have a row for each token. */
void rotate_heads(const Rotary *rotary, float *qkv, const int64_t *positions, int64_t tokens, int64_t width,
                  int threads) {
    run_tasks(rotate_tokens, &(Tokens){rotary, qkv, positions, width}, tokens, threads_for(tokens * width, threads));
}

/* What attention.c, which shares out a step's work, hands to softmax.c or softmax_int16.c for the arithmetic. */
#pragma once
#include "pool.h"

#define TILE_VECTORS 4
#define TILE (TILE_VECTORS * LANES) /* keys that are folded at once, and value features that are summed at once */
#define INT16_TILE 64               /* keys that are folded at once in int16 */
#define MAX_QUERY_DIM 640

typedef struct {
    Slots keys, values;
    const float *sinks, *bias; /* [heads] and [heads][bias_length], or null */
    int64_t heads, num_kv_heads, window, bias_length;
    int64_t is_latent;    /* a query's features after the first keys.dim meet the values */
    float scale, softcap; /* softcap is 0 for none */
} Layer;

INLINE int64_t query_dim(const Layer *layer) { return layer->keys.dim + (layer->is_latent ? layer->values.dim : 0); }

typedef struct {
    float peak, total; /* the highest score so far, and the sum of exp(score - peak) */
} Softmax;

/* One query token under one of the query heads that share a KV head. */
typedef struct {
    const float *query; /* in int16: words of codes, and then their scale times the layer's, for each part */
    const float *bias;
    float *sums; /* of exp(score - peak) * value; whole tiles long */
    Softmax *softmax;
    int64_t position, last_key; /* it sees keys up to the second, and its window reaches back from the first */
} Row;

/* Keys [start, end) of one head. Start is a multiple of BLOCK. */
typedef struct {
    const int64_t *table;
    int64_t head, start, end;
} Keys;

/* Adds the keys that each row can see to its running softmax. `next` are the keys that will be wanted then. */
INTERNAL void fold_keys(const Layer *layer, const Keys *keys, const Keys *next, const Row *rows, int count);
INTERNAL void fold_int16_keys(const Layer *layer, const Keys *keys, const Keys *next, const Row *rows, int count);

/* softcap * tanh(scores / softcap) */
INLINE floats capped(floats scores, float softcap) {
    const floats decay = exp_negative(absolute(scores) * (-2 / softcap));
    return where(scores < 0.0f, splat(-softcap), splat(softcap)) * (1.0f - decay) / (1.0f + decay);
}

/* For the scores of the keys from `start` on. */
static inline void cap_and_bias(const Layer *layer, const Row *row, int64_t start, floats *scores, int num_vectors) {
    for (int v = 0; layer->softcap && v < num_vectors; v++) scores[v] = capped(scores[v], layer->softcap);
    for (int k = 0; row->bias && k < num_vectors * LANES; k++) {
        const int64_t distance = row->position - (start + k);
        scores[k / LANES][k % LANES] += row->bias[MIN(MAX(distance, 0), layer->bias_length - 1)];
    }
}

INLINE int64_t latest_key(const Row *rows, int count) {
    int64_t latest = 0;
    for (int r = 0; r < count; r++) latest = MAX(latest, rows[r].last_key);
    return latest;
}

/* The last two tiles of rows are of even height, since a single row cannot keep the multipliers busy. */
INLINE int next_height(int rows_left, int most) {
    return rows_left <= most ? rows_left : MIN(most, DIVIDE_UP(rows_left, 2));
}

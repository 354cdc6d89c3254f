/* What attention.c, which shares out a step's work, hands to softmax.c, which does the arithmetic. */
#pragma once
#include "pool.h"

#define TILE_VECTORS 4
#define TILE (TILE_VECTORS * LANES) /* keys that are folded at once, and value features that are summed at once */

typedef struct {
    Slots keys, values;
    const float *sinks, *bias; /* [heads] and [heads][bias_length], or null */
    int64_t heads, num_kv_heads, window, bias_length;
    float scale, softcap; /* softcap is 0 for none */
} Layer;

typedef struct {
    float peak, total; /* the highest score so far, and the sum of exp(score - peak) */
} Softmax;

/* One query token under one of the query heads that share a KV head. */
typedef struct {
    const float *query, *bias;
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

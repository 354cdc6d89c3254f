/* softmax.c's online softmax over an int16 KV cache, with both matmuls in int16. Blocks are read where they are.
 *
 * It is batch invariant for the same reasons. A row's weights for a tile, each times its value's scale, are rounded
 * together, so tiles must start at multiples of INT16_TILE. Keys that the row cannot see get the code 0.
 */
#include "attention.h"

#define TILE_BLOCKS (INT16_TILE / BLOCK)
#define KEY_VECTORS (INT16_TILE / LANES)
#define TILE_ROWS 6
#define VECTORS (REGISTERS == 32 ? 4 : 2)                /* accumulators of a row */
#define LINE_VECTORS (CACHE_LINE / (int)sizeof(floats)) /* a block has a line for each word of its keys */
#define WEIGHT_NORM 32767.0f /* times the norm of a feature's codes, sqrt(INT16_TILE) * MAX_VALUE_CODE, fits int32 */

/* A tile's keys or values. Blocks are scattered, so for each line that is read, the next tile's is prefetched. */
typedef struct {
    const char *blocks[TILE_BLOCKS], *ahead[TILE_BLOCKS];
} Blocks;

/* Keys [start + first, start + end) belong to the span. */
typedef struct {
    int64_t start, first, end;
    Blocks keys, values;
    Blocks latents; /* in latent attention: the values again, laid out as keys are */
} Tile;

/* Blocks outside the span may have no page, so the nearest one inside stands in. */
INLINE void find_blocks(const Slots *slots, const Keys *keys, int64_t start, const char *blocks[TILE_BLOCKS]) {
    for (int b = 0; b < TILE_BLOCKS; b++) {
        const int64_t key = MIN(MAX(start + b * BLOCK, keys->start), keys->end - 1);
        blocks[b] = block_in(slots, keys->table[key / BLOCK], keys->head);
    }
}

INLINE floats load_scales(const Blocks *blocks, int64_t dim, int vector) {
    return load(int16_scales(blocks->blocks[vector / LINE_VECTORS], dim) + vector % LINE_VECTORS * LANES);
}

/* exp(x) for x <= 0, within 5e-6. It stops falling at exp(-40), so nothing here is subnormal. */
INLINE floats rough_exp(floats x) {
    const float round_to_integer = 0x1.8p23f, log2_e = 1.44269504f;
    const float series[] = {9.582853e-3f, 5.590643e-2f, 2.4024099e-1f, 6.9312419e-1f, 1}; /* of 2^r, for |r| <= 1/2 */
    x = maximum(splat(-40), x);
    const floats shifted = multiply_add(x, splat(log2_e), splat(round_to_integer));
    const floats r = multiply_add(x, splat(log2_e), round_to_integer - shifted);
    return polynomial(r, series, 5) * (floats)(((words)shifted + 127) << 23);
}

/* Fills vectors [first, first + VECTORS) of the scores, or adds to them for the second part of a latent query. */
INLINE void score_keys(const int height, const int prefetches, const int is_latent, const Layer *layer,
                       const Tile *tile, const Row *rows, int first, floats scores[][KEY_VECTORS]) {
    const Blocks *keys = is_latent ? &tile->latents : &tile->keys;
    const int64_t dim = is_latent ? layer->values.dim : layer->keys.dim, part = is_latent ? layer->keys.dim : 0;
    const int64_t within = first % LINE_VECTORS * sizeof(floats);
    const char *const *blocks = keys->blocks + first / LINE_VECTORS, *const *ahead = keys->ahead + first / LINE_VECTORS;
    ints sums[TILE_ROWS][VECTORS] = {0};
    for (int64_t word = 0; word < dim / 2; word++) {
        ints codes[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const int64_t offset = word * CACHE_LINE + within + v % LINE_VECTORS * sizeof(floats);
            codes[v] = (ints)in_register(load(blocks[v / LINE_VECTORS] + offset));
            if (prefetches && v % LINE_VECTORS == 0) __builtin_prefetch(ahead[v / LINE_VECTORS] + offset, 0, 2);
        }
        UNROLLED for (int r = 0; r < height; r++) {
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[r][v] = add_pair_products(sums[r][v], rows[r].query + part + word, codes[v]);
        }
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        const floats scales = load_scales(keys, dim, first + v);
        UNROLLED for (int r = 0; r < height; r++) {
            const floats score = to_floats(sums[r][v]) * scales * rows[r].query[part + dim / 2];
            scores[r][first + v] = is_latent ? scores[r][first + v] + score : score;
        }
    }
}

/* Turns scores into weights times the values' scales, in place. Returns the sum of their squares. */
INLINE float weigh(const int is_masked, const Layer *layer, const Tile *tile, const Row *row, int32_t first,
                   int32_t end, floats scores[KEY_VECTORS], float *fade) {
#define IF_VISIBLE(v, yes, no) \
    (is_masked ? where((LANE_NUMBERS + v * LANES >= first) & (LANE_NUMBERS + v * LANES < end), yes, splat(no)) : yes)
    floats highest = splat(row->softmax->peak), added = splat(0), squares = splat(1e-30f);
    UNROLLED for (int v = 0; v < KEY_VECTORS; v++) {
        if (!is_masked || v * LANES < end) highest = maximum(IF_VISIBLE(v, scores[v], -INFINITY), highest);
    }
    const float peak = max_lanes(highest), drop = row->softmax->peak - peak;
    *fade = drop == 0 ? 1 : exp_negative(splat(drop))[0];
    UNROLLED for (int v = 0; v < KEY_VECTORS; v++) {
        if (is_masked && v * LANES >= end) { /* most of a short text's tile */
            scores[v] = splat(0);
            continue;
        }
        const floats weights = IF_VISIBLE(v, rough_exp(scores[v] - peak), 0);
        scores[v] = weights * IF_VISIBLE(v, load_scales(&tile->values, layer->values.dim, v), 0);
        added += weights, squares = multiply_add(scores[v], scores[v], squares);
    }
    *row->softmax = (Softmax){peak, row->softmax->total * *fade + sum_lanes(added)};
    return sum_lanes(squares);
}

/* A row's sums become sums * fade + scale * (codes x the values' codes). */
typedef struct {
    float codes[TILE_ROWS][INT16_TILE / 2] __attribute__((aligned(CACHE_LINE)));
    float fades[TILE_ROWS], scales[TILE_ROWS];
} Weights;

static void weigh_rows(int height, const Layer *layer, const Tile *tile, const Row *rows, floats scores[][KEY_VECTORS],
                       Weights *weights) {
    float squares[TILE_ROWS];
    for (int r = 0; r < height; r++) {
        const Row *row = &rows[r];
        if (layer->softcap || row->bias) cap_and_bias(layer, row, tile->start, scores[r], KEY_VECTORS);
        const int32_t first = MAX(tile->first, row->position + 1 - tile->start - layer->window);
        const int32_t end = MIN(tile->end, row->last_key + 1 - tile->start);
        float *fade = &weights->fades[r];
        squares[r] = first > 0 || end < INT16_TILE ? weigh(1, layer, tile, row, first, end, scores[r], fade)
                                                   : weigh(0, layer, tile, row, first, end, scores[r], fade);
    }
    float inverses[TILE_ROWS]; /* in a loop of their own, so that the rows' latencies overlap */
    for (int r = 0; r < height; r++) inverses[r] = 1 / (weights->scales[r] = sqrtf(squares[r]) * (1 / WEIGHT_NORM));
    for (int r = 0; r < height; r++) {
        const float inverse = inverses[r];
        UNROLLED for (int v = 0; v < KEY_VECTORS; v += 2)
            store(weights->codes[r] + v / 2 * LANES, round_in_order(scores[r][v] * inverse, scores[r][v + 1] * inverse));
    }
}

/* For `width` vectors of features from `feature` on, and the keys before `end`. Lanes past the last feature read
 * the words that follow in the block, and end in the padding of the sums. */
INLINE void add_values(const int height, const int prefetches, const int width, const Layer *layer, const Tile *tile,
                       const Row *rows, const Weights *weights, int64_t feature, int64_t end) {
    const int64_t pair_bytes = layer->values.dim * sizeof(int32_t);
    ints sums[TILE_ROWS][VECTORS] = {0};
    for (int64_t block = tile->first / BLOCK; block * BLOCK < end; block++) {
        const char *values = tile->values.blocks[block] + feature * sizeof(int32_t);
        /* In the order of memory, which serves that faster than the order of reading. */
        const char *ahead = tile->values.ahead[block] + feature * BLOCK * sizeof(int16_t);
#pragma GCC unroll 1
        for (int pair = 0; pair < BLOCK / 2; pair++, values += pair_bytes, ahead += width * sizeof(floats)) {
            ints codes[VECTORS];
            UNROLLED for (int v = 0; v < width; v++) {
                codes[v] = (ints)in_register(load(values + v * sizeof(floats)));
                if (prefetches && v % LINE_VECTORS == 0) __builtin_prefetch(ahead + v * sizeof(floats), 0, 2);
            }
            UNROLLED for (int r = 0; r < height; r++) {
                UNROLLED for (int v = 0; v < width; v++)
                    sums[r][v] = add_pair_products(sums[r][v], &weights->codes[r][block * BLOCK / 2 + pair], codes[v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < height; r++) {
        float *to = rows[r].sums + feature;
        const floats scale = splat(weights->scales[r]), fade = splat(weights->fades[r]);
        UNROLLED for (int v = 0; v < width; v++)
            store(to + v * LANES, multiply_add(to_floats(sums[r][v]), scale, load(to + v * LANES) * fade));
    }
}

INLINE void fold_tile(const int height, const int prefetches, const Layer *layer, const Tile *tile, const Row *rows,
                      int64_t end) {
    floats scores[TILE_ROWS][KEY_VECTORS];
    for (int v = 0; v < KEY_VECTORS; v += VECTORS) {
        if (v * LANES < end) {
            score_keys(height, prefetches, 0, layer, tile, rows, v, scores);
            if (layer->is_latent) score_keys(height, 0, 1, layer, tile, rows, v, scores);
        } else {
            for (int r = 0; r < height; r++) memset(&scores[r][v], 0, VECTORS * sizeof(floats));
        }
    }
    Weights weights;
    weigh_rows(height, layer, tile, rows, scores, &weights);
    int64_t feature = 0;
    for (; feature + VECTORS * LANES <= layer->values.dim; feature += VECTORS * LANES)
        add_values(height, prefetches, VECTORS, layer, tile, rows, &weights, feature, end);
    for (; feature < layer->values.dim; feature += LANES)
        add_values(height, prefetches, 1, layer, tile, rows, &weights, feature, end);
}

static void fold_any_tile(int height, int is_first, const Layer *layer, const Tile *tile, const Row *rows) {
    const int64_t end = MIN(tile->end, latest_key(rows, height) + 1 - tile->start);
    if (end <= tile->first) return;
    if (height == TILE_ROWS && !is_first) { /* the first rows have prefetched the next tile */
        fold_tile(TILE_ROWS, 0, layer, tile, rows, end);
        return;
    }
#define ROWS(count) case count: fold_tile(count, 1, layer, tile, rows, end); break;
    switch (height) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) }
}

/* Prefetches what the arithmetic will not: the scales, and the blocks that this tile lacks. */
INLINE void look_ahead(const Slots *slots, const Keys *keys, int64_t start, const Tile *tile, Blocks *blocks) {
    find_blocks(slots, keys, start, blocks->ahead);
    for (int b = 0; b < TILE_BLOCKS; b++) {
        const char *scales = (const char *)int16_scales(blocks->ahead[b], slots->dim);
        for (const char *line = b * BLOCK < tile->end ? scales : blocks->ahead[b]; line <= scales; line += CACHE_LINE)
            __builtin_prefetch(line, 0, 2);
    }
}

/* A block of values, laid out as one of keys. Eight bytes hold two features of two tokens in both layouts. */
static void lay_out_as_keys(const char *restrict values, int64_t dim, char *restrict keys) {
    typedef int16_t quad __attribute__((vector_size(8)));
    for (int64_t word = 0; word < dim / 2; word++) {
        UNROLLED for (int pair = 0; pair < BLOCK / 2; pair++) {
            quad codes;
            memcpy(&codes, values + (pair * dim / 2 + word) * sizeof codes, sizeof codes);
            codes = (quad){codes[0], codes[2], codes[1], codes[3]};
            memcpy(keys + (word * BLOCK / 2 + pair) * sizeof codes, &codes, sizeof codes);
        }
    }
    memcpy(int16_scales(keys, dim), int16_scales(values, dim), BLOCK * sizeof(float));
}

void fold_int16_keys(const Layer *layer, const Keys *keys, const Keys *next, const Row *rows, int count) {
    Tile tile;
    char latents[TILE_BLOCKS][BLOCK * (MAX_DIM * sizeof(int16_t) + sizeof(float))] __attribute__((aligned(CACHE_LINE)));
    for (tile.start = keys->start / INT16_TILE * INT16_TILE; tile.start < keys->end; tile.start += INT16_TILE) {
        if (keys->start >= keys->end) return; /* the window has left the span behind */
        tile.first = MAX(keys->start - tile.start, 0), tile.end = MIN(keys->end - tile.start, INT16_TILE);
        find_blocks(&layer->keys, keys, tile.start, tile.keys.blocks);
        find_blocks(&layer->values, keys, tile.start, tile.values.blocks);
        for (int b = 0; layer->is_latent && b < TILE_BLOCKS; b++) {
            const int is_repeated = b && tile.values.blocks[b] == tile.values.blocks[b - 1];
            if (!is_repeated) lay_out_as_keys(tile.values.blocks[b], layer->values.dim, latents[b]);
            tile.latents.blocks[b] = is_repeated ? tile.latents.blocks[b - 1] : latents[b];
        }
        const int is_last = tile.start + INT16_TILE >= keys->end;
        const int64_t next_start = is_last ? next->start : tile.start + INT16_TILE;
        look_ahead(&layer->keys, is_last ? next : keys, next_start, &tile, &tile.keys);
        look_ahead(&layer->values, is_last ? next : keys, next_start, &tile, &tile.values);
        for (int done = 0, height; done < count; done += height) {
            height = next_height(count - done, TILE_ROWS);
            fold_any_tile(height, !done, layer, &tile, rows + done);
        }
    }
}

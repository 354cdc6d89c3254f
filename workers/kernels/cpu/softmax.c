/* The arithmetic of attention: an online softmax over keys that are read from the paged KV cache.
 *
 * It is batch invariant, since prefill, decoding and cascade attention all take the same path through this
 * file. Keys are folded in order, in tiles that start at multiples of TILE. A lane holds a key (for scores) or
 * a value feature (for sums), never another row. A key that a row cannot see adds exactly zero, so it makes no
 * difference whether that key is read for a neighbour's sake.
 */
#include "attention.h"

#define TILE_BLOCKS (TILE / BLOCK)
#define TILE_ROWS (REGISTERS == 32 ? 6 : 3) /* TILE_VECTORS accumulators a row, and room for the operands */

/* Blocks are scattered, so the hardware cannot see the next ones coming. They are fetched a line at a
 * time from inside the arithmetic: a burst of prefetches would stall on the few free buffers. */
typedef struct {
    const char *blocks[TILE_BLOCKS];
    int64_t offset, step, size;
} Ahead;

/* Keys [start + first, start + end) are loaded. */
typedef struct {
    int64_t start, first, end;
    float keys[MAX_QUERY_DIM * TILE] __attribute__((aligned(CACHE_LINE))); /* [query_dim][TILE] */
    const float *values[TILE_BLOCKS];                                      /* [BLOCK][value_stride] each */
    int64_t value_stride;
    Ahead next_keys, next_values;
} Tile;

INLINE Ahead ahead_of(const Slots *slots, const Keys *keys, int64_t start, int64_t step) {
    Ahead ahead = {.step = step, .size = start < keys->end ? BLOCK * slots->row_bytes : 0};
    for (int b = 0; ahead.size && b < TILE_BLOCKS; b++)
        ahead.blocks[b] = block_in(slots, keys->table[MIN(start + b * BLOCK, keys->end - 1) / BLOCK], keys->head);
    return ahead;
}

INLINE void fetch(Ahead *ahead) {
    if (ahead->offset >= ahead->size) return;
    UNROLLED for (int b = 0; b < TILE_BLOCKS; b++) __builtin_prefetch(ahead->blocks[b] + ahead->offset, 0, 2);
    ahead->offset += ahead->step;
}

/* Four floats from each of LANES / 4 places, `stride` apart. */
INLINE floats load_quads(const float *from, int64_t stride) {
#if LANES == 16
    floats vector = _mm512_castps128_ps512(_mm_loadu_ps(from));
    vector = _mm512_insertf32x4(vector, _mm_loadu_ps(from + stride), 1);
    vector = _mm512_insertf32x4(vector, _mm_loadu_ps(from + 2 * stride), 2);
    return _mm512_insertf32x4(vector, _mm_loadu_ps(from + 3 * stride), 3);
#elif LANES == 8
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from)), _mm_loadu_ps(from + stride), 1);
#else
    return load(from);
#endif
}

/* Within each four lanes: a0 a2 b0 b2, and a1 a3 b1 b3. Shuffles that stay in their quad are the quick ones. */
#define EVEN_IN_QUADS(i) i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * LANES
#define ODD_IN_QUADS(i) EVEN_IN_QUADS(i) + 1

/* From rows[BLOCK][dim] to BLOCK columns of [dim][TILE]. */
INLINE void transpose_block(const float *rows, int64_t dim, float *columns) {
    for (int key = 0; key < BLOCK; key += LANES) {
        for (int64_t d = 0; d < dim; d += 4) {
            floats x[4];
            UNROLLED for (int i = 0; i < 4; i++) x[i] = load_quads(rows + (key + i) * dim + d, 4 * dim);
            UNROLLED for (int round = 0; round < 2; round++) {
                const floats a = x[0], b = x[1], c = x[2], e = x[3];
                x[0] = SHUFFLE(a, b, EVEN_IN_QUADS), x[1] = SHUFFLE(c, e, EVEN_IN_QUADS);
                x[2] = SHUFFLE(a, b, ODD_IN_QUADS), x[3] = SHUFFLE(c, e, ODD_IN_QUADS);
            }
            UNROLLED for (int i = 0; i < 4; i++) store(columns + (d + i) * TILE + key, x[i]);
        }
    }
}

INLINE void load_columns(const Slots *slots, const char *block, float *columns) {
    float dequantized[BLOCK * MAX_DIM] __attribute__((aligned(CACHE_LINE)));
    if (slots->bits) read_rows(slots, block, BLOCK, dequantized, slots->dim);
    transpose_block(slots->bits ? dequantized : (const float *)block, slots->dim, columns);
}

/* Values are read in place if they can be, and else from `scratch`, which is [TILE][value_stride]. */
static void load_tile(const Layer *layer, const Keys *keys, Tile *tile, float *scratch) {
    const int64_t key_dim = layer->keys.dim, value_dim = layer->values.dim, stride = tile->value_stride;
    for (int64_t k = tile->first; k < tile->end; k += BLOCK) {
        const int64_t page = keys->table[(tile->start + k) / BLOCK], count = MIN(BLOCK, tile->end - k);
        const char *key_block = block_in(&layer->keys, page, keys->head);
        const char *value_block = block_in(&layer->values, page, keys->head);
        load_columns(&layer->keys, key_block, tile->keys + k);
        if (layer->is_latent) load_columns(&layer->values, value_block, tile->keys + key_dim * TILE + k);
        float *values = scratch + k * stride;
        const int is_in_place = !layer->values.bits && stride == value_dim;
        if (!is_in_place) read_rows(&layer->values, value_block, count, values, stride);
        tile->values[k / BLOCK] = is_in_place ? (const float *)value_block : values;
    }
}

/* sums[r] += scalars[r][k] * matrix[k][0 : TILE], for k < count in order. */
INLINE void accumulate(const int height, floats sums[][TILE_VECTORS], const float *scalars[], const float *matrix,
                       int64_t stride, int64_t count, Ahead *ahead) {
    for (int64_t k = 0; k < count; k++, matrix += stride) {
        fetch(ahead);
        floats factors[TILE_ROWS];
        UNROLLED for (int r = 0; r < height; r++) factors[r] = splat(scalars[r][k]);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            const floats vector = in_register(load(matrix + v * LANES));
            UNROLLED for (int r = 0; r < height; r++) sums[r][v] = multiply_add(factors[r], vector, sums[r][v]);
        }
    }
}

/* Turns scores into weights, in place, and returns the factor that rescales the row's earlier sums. */
INLINE float weigh(const Layer *layer, const Tile *tile, const Row *row, floats scores[TILE_VECTORS]) {
    if (layer->softcap || row->bias) cap_and_bias(layer, row, tile->start, scores, TILE_VECTORS);
    const int32_t first = MAX(tile->first, row->position + 1 - tile->start - layer->window);
    const int32_t end = MIN(tile->end, row->last_key + 1 - tile->start);
    floats visible[TILE_VECTORS], highest = splat(row->softmax->peak), added = splat(0);
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        visible[v] = scores[v];
        if (first > 0 || end < TILE) {
            const ints key = LANE_NUMBERS + v * LANES;
            visible[v] = where((key >= first) & (key < end), scores[v], splat(-INFINITY));
        }
        highest = maximum(visible[v], highest);
    }
    const float peak = max_lanes(highest), drop = row->softmax->peak - peak;
    const float fade = drop == 0 ? 1 : exp_negative(splat(drop))[0];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) added += scores[v] = exp_negative(visible[v] - peak);
    *row->softmax = (Softmax){peak, row->softmax->total * fade + sum_lanes(added)};
    return fade;
}

INLINE void fold_tile(const int height, const Layer *layer, Tile *tile, const Row *rows, int64_t end) {
    floats sums[TILE_ROWS][TILE_VECTORS], weights[TILE_ROWS][TILE_VECTORS];
    const float *scalars[TILE_ROWS];
    float fades[TILE_ROWS];

    Ahead ahead = tile->next_keys;
    UNROLLED for (int r = 0; r < height; r++) {
        scalars[r] = rows[r].query;
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = splat(0);
    }
    accumulate(height, sums, scalars, tile->keys, TILE, query_dim(layer), &ahead);
    tile->next_keys.offset = ahead.offset;
    UNROLLED for (int r = 0; r < height; r++) {
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) weights[r][v] = sums[r][v] * layer->scale;
    }
    for (int r = 0; r < height; r++) fades[r] = weigh(layer, tile, &rows[r], weights[r]);

    ahead = tile->next_values;
    for (int64_t d = 0; d < tile->value_stride; d += TILE) {
        UNROLLED for (int r = 0; r < height; r++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = load(rows[r].sums + d + v * LANES) * fades[r];
        }
        for (int64_t k = tile->first; k < end; k += BLOCK) {
            UNROLLED for (int r = 0; r < height; r++) scalars[r] = (const float *)weights[r] + k;
            const float *values = tile->values[k / BLOCK] + d;
            accumulate(height, sums, scalars, values, tile->value_stride, MIN(BLOCK, end - k), &ahead);
        }
        UNROLLED for (int r = 0; r < height; r++) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) store(rows[r].sums + d + v * LANES, sums[r][v]);
        }
    }
    tile->next_values.offset = ahead.offset;
}

static void fold_any_tile(int height, const Layer *layer, Tile *tile, const Row *rows) {
    const int64_t end = MIN(tile->end, latest_key(rows, height) + 1 - tile->start);
    if (end <= tile->first) return;
#define ROWS(count) case count: fold_tile(count, layer, tile, rows, end); break;
    switch (height) {
        ROWS(1) ROWS(2) ROWS(3)
#if REGISTERS == 32
        ROWS(4) ROWS(5) ROWS(6)
#endif
    }
}

void fold_keys(const Layer *layer, const Keys *keys, const Keys *next, const Row *rows, int count) {
    Tile tile;
    tile.value_stride = DIVIDE_UP(layer->values.dim, TILE) * TILE;
    float values[TILE * MAX_DIM] __attribute__((aligned(CACHE_LINE)));
    if (tile.value_stride != layer->values.dim) memset(values, 0, TILE * tile.value_stride * sizeof(float));
    /* With a few tiles of rows, all take part in fetching, so that memory is busy throughout. */
    const int64_t fetch_step = CACHE_LINE / MIN(DIVIDE_UP(count, TILE_ROWS), 4);

    for (tile.start = keys->start / TILE * TILE; tile.start < keys->end; tile.start += TILE) {
        tile.first = MAX(keys->start - tile.start, 0), tile.end = MIN(keys->end - tile.start, TILE);
        const int is_last = tile.start + TILE >= keys->end;
        const int64_t next_start = is_last ? next->start : tile.start + TILE;
        tile.next_keys = ahead_of(&layer->keys, is_last ? next : keys, next_start, fetch_step);
        tile.next_values = ahead_of(&layer->values, is_last ? next : keys, next_start, fetch_step);
        load_tile(layer, keys, &tile, values);
        for (int done = 0, height; done < count; done += height) {
            height = next_height(count - done, TILE_ROWS);
            fold_any_tile(height, layer, &tile, rows + done);
        }
    }
}

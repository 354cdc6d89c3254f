/* Attention that reads the paged pool in place, with a running softmax.
 *
 * A span is a run of queries and the keys they attend to. A query may lie in several spans (the
 * prefixes it shares, then its own keys), in different passes; its softmax state carries over.
 * A "row" is one query token under one of the query heads that share a key head.
 */
#include <float.h>
#include <stdlib.h>

#include "pool.h"

#define WIDE_VECTORS (REGISTERS == 32 ? 4 : 2)
#define WIDE_STEP 4 /* keys or value features in a register tile; head sizes are multiples of it */
#define NARROW_ROWS 8
#define NARROW_KEYS 512
#define BLOCKS_AHEAD 2

typedef struct {
    int64_t query_start, query_end, table_start, key_start, key_end;
} Span;

typedef struct {
    const Span *spans;
    const int64_t *pass_ends;    /* spans of one pass have no query in common */
    const int64_t *block_tables; /* all tables, end to end */
    const int64_t *positions, *slots;
    int64_t num_passes, num_tokens, num_slots;
} Plan;

typedef struct {
    Slots keys, values;
    const float *sinks, *bias; /* [heads] and [heads][bias_length], or null */
    int64_t heads, key_heads, window, bias_length;
    float scale, softcap; /* softcap is 0 for none */
} Layer;

typedef struct {
    const float *data;
    int64_t head_stride, token_stride;
} Heads;

typedef struct {
    const float *query, *bias;
    float *out, *peak, *total; /* out is the sum of exp(score - peak) * value; total, of the weights */
    int64_t position;
} Row;

/* What some rows attend to: keys [start, end) of one head. Start is a multiple of BLOCK. */
typedef struct {
    const Layer *layer;
    const int64_t *table;
    int64_t head, start, end;
} Keys;

INLINE const char *block_at(const Keys *keys, const Slots *slots, int64_t position) {
    return block_in(slots, keys->table[position / BLOCK], keys->head);
}

INLINE floats capped(const Layer *layer, floats scores) {
    if (!layer->softcap) return scores;
    const ints negative = scores < 0.0f;
    const floats decay = exp_negative(where(negative, scores, -scores) * (2 / layer->softcap));
    return where(negative, splat(-layer->softcap), splat(layer->softcap)) * (1.0f - decay) / (1.0f + decay);
}

INLINE float bias_at(const Layer *layer, const Row *row, int64_t key_position) {
    return row->bias[MIN(MAX(row->position - key_position, 0), layer->bias_length - 1)];
}

/* sums[i][v] += scalars[i * across + k * along] * vectors[k][v], over k < count. */
INLINE void accumulate(const int width, floats sums[WIDE_STEP][WIDE_VECTORS], const float *scalars,
                       int64_t across, int64_t along, floats vectors[][WIDE_VECTORS], int64_t count, Ahead *ahead) {
    for (int64_t k = 0; k < count; k++) {
        fetch(ahead, 1);
        floats held[WIDE_VECTORS];
        UNROLLED for (int v = 0; v < width; v++) held[v] = in_register(vectors[k][v]);
        UNROLLED for (int i = 0; i < WIDE_STEP; i++) {
            UNROLLED for (int v = 0; v < width; v++) sums[i][v] += scalars[i * across + k * along] * held[v];
        }
    }
}

/* Many rows (prefill, shared prefixes): one row in each lane, so the softmax never crosses lanes. */
INLINE void attend_wide(const int width, const Keys *keys, const Row *rows, int count) {
    const Layer *layer = keys->layer;
    const int64_t key_dim = layer->keys.dim, value_dim = layer->values.dim;
    floats queries[MAX_DIM][WIDE_VECTORS], out[MAX_DIM][WIDE_VECTORS], scores[BLOCK][WIDE_VECTORS];
    floats peak[WIDE_VECTORS], total[WIDE_VECTORS], fade[WIDE_VECTORS], sums[WIDE_STEP][WIDE_VECTORS];
    ints positions[WIDE_VECTORS];
    float scratch[BLOCK * MAX_DIM];

    for (int r = 0; r < width * LANES; r++) {
        const Row *row = &rows[MIN(r, count - 1)]; /* spare lanes repeat the last row */
        const int v = r / LANES, lane = r % LANES;
        for (int64_t d = 0; d < key_dim; d++) ((float *)queries[d])[r] = row->query[d] * layer->scale;
        for (int64_t d = 0; d < value_dim; d++) ((float *)out[d])[r] = row->out[d];
        peak[v][lane] = *row->peak, total[v][lane] = *row->total, positions[v][lane] = row->position;
    }

    for (int64_t start = keys->start; start < keys->end; start += BLOCK) {
        const int64_t valid = MIN(BLOCK, keys->end - start), next = start + BLOCK < keys->end ? start + BLOCK : start;
        const float *key = read_block(&layer->keys, block_at(keys, &layer->keys, start), BLOCK, scratch);
        const char *stored_values = block_at(keys, &layer->values, start);
        Ahead ahead = ahead_of(&layer->values, stored_values);

        for (int64_t k = 0; k < valid; k += WIDE_STEP) {
            UNROLLED for (int i = 0; i < WIDE_STEP; i++) {
                UNROLLED for (int v = 0; v < width; v++) sums[i][v] = splat(0);
            }
            accumulate(width, sums, key + k * key_dim, key_dim, 1, queries, key_dim, &ahead);
            UNROLLED for (int i = 0; i < WIDE_STEP; i++) {
                UNROLLED for (int v = 0; v < width; v++) scores[k + i][v] = sums[i][v];
            }
        }
        for (int64_t k = 0; (layer->softcap || layer->bias) && k < valid; k++) {
            for (int v = 0; v < width; v++) scores[k][v] = capped(layer, scores[k][v]);
            for (int r = 0; layer->bias && r < count; r++) ((float *)scores[k])[r] += bias_at(layer, &rows[r], start + k);
        }
        for (int v = 0; v < width; v++) {
            floats highest = peak[v], added = splat(0);
            for (int64_t k = 0; k < valid; k++) {
                words distance = (words)(positions[v] - (int32_t)(start + k)); /* future keys wrap around */
                scores[k][v] = where(distance < (uint32_t)layer->window, scores[k][v], splat(-INFINITY));
                highest = maximum(highest, scores[k][v]);
            }
            for (int64_t k = 0; k < valid; k++) added += scores[k][v] = exp_negative(scores[k][v] - highest);
            fade[v] = exp_negative(peak[v] - highest);
            total[v] = total[v] * fade[v] + added;
            peak[v] = highest;
        }
        const float *value = read_block(&layer->values, stored_values, valid, scratch);
        ahead = ahead_of(&layer->keys, block_at(keys, &layer->keys, next));
        for (int64_t d = 0; d < value_dim; d += WIDE_STEP) {
            UNROLLED for (int i = 0; i < WIDE_STEP; i++) {
                UNROLLED for (int v = 0; v < width; v++) sums[i][v] = out[d + i][v] * fade[v];
            }
            accumulate(width, sums, value + d, 1, value_dim, scores, valid, &ahead);
            UNROLLED for (int i = 0; i < WIDE_STEP; i++) {
                UNROLLED for (int v = 0; v < width; v++) out[d + i][v] = sums[i][v];
            }
        }
    }

    for (int r = 0; r < count; r++) {
        for (int64_t d = 0; d < value_dim; d++) rows[r].out[d] = ((float *)out[d])[r];
        *rows[r].peak = peak[r / LANES][r % LANES], *rows[r].total = total[r / LANES][r % LANES];
    }
}

/* out[0 : width * LANES] += the sum of weights[k] * values[k], over k < count. */
INLINE void add_values(const int width, float *out, const float *weights, const float *values, int64_t dim,
                       int64_t count, Ahead *ahead, int lines) {
    floats sums[4];
    UNROLLED for (int v = 0; v < width; v++) sums[v] = load(out + v * LANES);
    for (int64_t k = 0; k < count; k++) {
        fetch(ahead, lines);
        UNROLLED for (int v = 0; v < width; v++) sums[v] += weights[k] * load(values + k * dim + v * LANES);
    }
    UNROLLED for (int v = 0; v < width; v++) store(out + v * LANES, sums[v]);
}

/* The block to fetch while read number `index` runs. All key blocks are read, then all value blocks. */
INLINE Ahead read_later(const Keys *keys, int64_t index) {
    const int64_t blocks = (keys->end - keys->start + BLOCK - 1) / BLOCK, later = index + BLOCKS_AHEAD;
    if (later >= 2 * blocks) return (Ahead){0};
    const Slots *slots = later < blocks ? &keys->layer->keys : &keys->layer->values;
    return ahead_of(slots, block_at(keys, slots, keys->start + later % blocks * BLOCK));
}

/* A few rows (decoding), at most NARROW_KEYS keys: lanes run along the head. Bound by memory. */
static void attend_narrow(const Keys *keys, const Row *rows, int count) {
    const Layer *layer = keys->layer;
    const int64_t key_dim = layer->keys.dim, value_dim = layer->values.dim, length = keys->end - keys->start;
    float scores[NARROW_ROWS][NARROW_KEYS], scratch[BLOCK * MAX_DIM];
    const float *block = NULL;
    const int pace = (4 + count - 1) / count; /* spreads a block's fetch over all the rows' passes */
    Ahead ahead = {0};
    ints lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;

    for (int64_t k = 0; k < length; k += LANES) {
        const int64_t position = keys->start + k, offset = k % BLOCK;
        if (offset == 0) {
            ahead = read_later(keys, k / BLOCK);
            block = read_block(&layer->keys, block_at(keys, &layer->keys, position), BLOCK, scratch);
        }
        const float *key = block + offset * key_dim;
        const ints key_positions = lanes + (int32_t)position;
        for (int r = 0; r < count; r++) {
            floats products[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) products[i] = splat(0);
            for (int64_t d = 0; d < key_dim; d += LANES) {
                fetch(&ahead, pace * LANES / 4);
                floats query = load(rows[r].query + d);
                UNROLLED for (int i = 0; i < LANES; i++) products[i] += query * load(key + i * key_dim + d);
            }
            words distance = (words)((int32_t)rows[r].position - key_positions);
            ints visible = (distance < (uint32_t)layer->window) & (key_positions < (int32_t)keys->end);
            floats score = capped(layer, sum_each(products) * layer->scale);
            for (int i = 0; layer->bias && i < LANES; i++) score[i] += bias_at(layer, &rows[r], position + i);
            store(scores[r] + k, where(visible, score, splat(-INFINITY)));
        }
    }
    for (int r = 0; r < count; r++) {
        floats highest = splat(*rows[r].peak), added = splat(0);
        for (int64_t k = 0; k < length; k += LANES) highest = maximum(highest, load(scores[r] + k));
        const float peak = max_lanes(highest), fade = exp_negative(splat(*rows[r].peak - peak))[0];
        for (int64_t k = 0; k < length; k += LANES) {
            floats weights = exp_negative(load(scores[r] + k) - peak);
            store(scores[r] + k, weights);
            added += weights;
        }
        for (int64_t d = 0; d < value_dim; d++) rows[r].out[d] *= fade;
        *rows[r].total = *rows[r].total * fade + sum_lanes(added), *rows[r].peak = peak;
    }
    for (int64_t k = 0; k < length; k += BLOCK) {
        const int64_t valid = MIN(BLOCK, length - k);
        const float *value = read_block(&layer->values, block_at(keys, &layer->values, keys->start + k), valid, scratch);
        ahead = read_later(keys, (length + BLOCK - 1) / BLOCK + k / BLOCK);
        for (int r = 0; r < count; r++) {
            int64_t d = 0;
            for (; d + 4 * LANES <= value_dim; d += 4 * LANES)
                add_values(4, rows[r].out + d, scores[r] + k, value + d, value_dim, valid, &ahead, pace);
            for (; d < value_dim; d += LANES) add_values(1, rows[r].out + d, scores[r] + k, value + d, value_dim, valid, &ahead, pace);
        }
    }
}

/* Rows are in token order but may come from several sequences, so positions are in any order. */
static void attend_rows(Keys keys, const Row *rows, int count) {
    const Layer *layer = keys.layer;
    int64_t earliest = INT64_MAX, latest = 0;
    for (int r = 0; r < count; r++) earliest = MIN(earliest, rows[r].position), latest = MAX(latest, rows[r].position);
    keys.start = MAX(keys.start, (earliest - layer->window + 1) / BLOCK * BLOCK);
    keys.end = MIN(keys.end, latest + 1);

    if (count <= MIN(NARROW_ROWS, LANES) && layer->keys.dim % LANES == 0 && layer->values.dim % LANES == 0) {
        for (const int64_t end = keys.end; keys.start < end; keys.start += NARROW_KEYS) {
            keys.end = MIN(end, keys.start + NARROW_KEYS);
            attend_narrow(&keys, rows, count);
        }
        return;
    }
    switch ((count + LANES - 1) / LANES) {
        case 1: attend_wide(1, &keys, rows, count); break;
        case 2: attend_wide(2, &keys, rows, count); break;
#if REGISTERS == 32
        case 3: attend_wide(3, &keys, rows, count); break;
        case 4: attend_wide(4, &keys, rows, count); break;
#endif
    }
}

static void write_token(const Slots *slots, const Heads *new, int64_t token, int64_t slot, int64_t heads) {
    for (int64_t head = 0; head < heads; head++)
        memcpy(block_in(slots, slot / BLOCK, head) + slot % BLOCK * slots->row_bytes,
               new->data + head * new->head_stride + token * new->token_stride, slots->row_bytes);
}

/* Stores `key` and `value` if given (float32 pools only), then fills out[tokens][heads][value_dim].
 * Returns 1 if out of memory. */
int paged_attention(const Plan *plan, const Layer *layer, const Heads *query, const Heads *key, const Heads *value,
                    float *out, int threads) {
    const int64_t heads = layer->heads, group = heads / layer->key_heads, value_dim = layer->values.dim;
    const int64_t states = plan->num_tokens * heads;
    float *peaks = malloc(2 * states * sizeof(float)), *totals = peaks + states;
    if (!peaks) return 1;

#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static) nowait
        for (int64_t token = 0; token < (key ? plan->num_slots : 0); token++) {
            write_token(&layer->keys, key, token, plan->slots[token], layer->key_heads);
            write_token(&layer->values, value, token, plan->slots[token], layer->key_heads);
        }
#pragma omp for schedule(static)
        for (int64_t token = 0; token < plan->num_tokens; token++) {
            memset(out + token * heads * value_dim, 0, heads * value_dim * sizeof(float));
            /* A finite start keeps peak - peak a number while a row has seen only masked keys. */
            for (int64_t i = token * heads; i < (token + 1) * heads; i++) peaks[i] = -FLT_MAX, totals[i] = 0;
        }
        for (int64_t pass = 0; pass < plan->num_passes; pass++) {
            const int64_t first = pass ? plan->pass_ends[pass - 1] : 0;
#pragma omp for schedule(guided)
            for (int64_t task = first * layer->key_heads; task < plan->pass_ends[pass] * layer->key_heads; task++) {
                const Span *span = &plan->spans[task / layer->key_heads];
                const Keys keys = {layer, plan->block_tables + span->table_start, task % layer->key_heads,
                                   span->key_start, span->key_end};
                Row rows[WIDE_VECTORS * LANES];
                int count = 0;
                for (int64_t token = span->query_start; token < span->query_end; token++) {
                    for (int64_t head = keys.head * group; head < (keys.head + 1) * group; head++) {
                        const int64_t state = token * heads + head;
                        rows[count++] = (Row){query->data + head * query->head_stride + token * query->token_stride,
                                              layer->bias ? layer->bias + head * layer->bias_length : NULL,
                                              out + state * value_dim, peaks + state, totals + state,
                                              plan->positions[token]};
                        if (count == WIDE_VECTORS * LANES) attend_rows(keys, rows, count), count = 0;
                    }
                }
                if (count) attend_rows(keys, rows, count);
            }
        }
#pragma omp for schedule(static)
        for (int64_t state = 0; state < states; state++) {
            const float sink = layer->sinks ? expf(layer->sinks[state % heads] - peaks[state]) : 0;
            const float scale = 1.0f / (totals[state] + sink);
            for (int64_t d = 0; d < value_dim; d++) out[state * value_dim + d] *= scale;
        }
    }
    free(peaks);
    return 0;
}

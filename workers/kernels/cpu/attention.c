/* A step's attention for one layer: stores the new keys and values, and runs the plan's spans.
 *
 * A span is a run of queries and the keys they attend to. A query may lie in several spans (the
 * prefixes it shares, then its own keys), in different passes; its running softmax carries over.
 */
#include "attention.h"

#include <float.h>
#include <stdlib.h>

#include "threads.h"

#define MAX_ROWS 192 /* that share one reading of the keys */

typedef struct {
    int64_t query_start, query_end, table_start, key_start, key_end;
    int64_t first_partial; /* unused: a CPU has too few threads to gain from split-KV attention */
} Span;

typedef struct {
    const Span *spans;
    const int64_t *pass_ends;    /* spans of one pass have no query in common, and the last pass has every query */
    const int64_t *block_tables; /* all tables, end to end */
    const int64_t *positions, *last_keys, *slots;
    int64_t num_passes, num_tokens, num_slots;
} Plan;

typedef struct {
    const float *data;
    int64_t head_stride, token_stride;
} Heads;

/* A state is a token under a query head, and is numbered token * heads + head. */
typedef struct {
    const Plan *plan;
    const Layer *layer;
    const Heads *query, *key, *value;
    float *recoded;     /* [states][query_dim]: the queries in the form that the keys are stored in, if that differs */
    Softmax *softmaxes; /* [states] */
    float *sums, *out;  /* [states][sums_stride] and [states][value_dim]; the same memory if they can be */
    int64_t sums_stride, pass;
} Step;

int64_t key_tile(int is_int16) { return is_int16 ? INT16_TILE : TILE; }

INLINE const float *head_of(const Heads *heads, int64_t token, int64_t head) {
    return heads->data + token * heads->token_stride + head * heads->head_stride;
}

/* A task is a span under a KV head. Its keys start with the first block that some query's window reaches. */
static Keys keys_of(const Step *step, int64_t task) {
    const Plan *plan = step->plan;
    const Span *span = &plan->spans[task / step->layer->num_kv_heads];
    int64_t earliest = INT64_MAX;
    for (int64_t token = span->query_start; token < span->query_end; token++)
        earliest = MIN(earliest, plan->positions[token]);
    const int64_t start = MAX(span->key_start, (earliest - step->layer->window + 1) / BLOCK * BLOCK);
    return (Keys){plan->block_tables + span->table_start, task % step->layer->num_kv_heads, start, span->key_end};
}

static Row open_row(const Step *step, int64_t token, int64_t head, int is_new) {
    const Layer *layer = step->layer;
    const int64_t state = token * layer->heads + head;
    const float *query = step->recoded ? step->recoded + state * query_dim(layer) : head_of(step->query, token, head);
    const Row row = {query, layer->bias ? layer->bias + head * layer->bias_length : NULL,
                     step->sums + state * step->sums_stride, step->softmaxes + state, step->plan->positions[token],
                     step->plan->last_keys[token]};
    if (is_new) {
        memset(row.sums, 0, step->sums_stride * sizeof(float));
        /* A finite start keeps peak - peak a number while the row has seen only masked keys. */
        *row.softmax = (Softmax){-FLT_MAX, 0};
    }
    return row;
}

static void finish_row(const Step *step, const Row *row) {
    const Layer *layer = step->layer;
    const int64_t state = row->softmax - step->softmaxes, dim = layer->values.dim;
    const float sink = layer->sinks ? expf(layer->sinks[state % layer->heads] - row->softmax->peak) : 0;
    const float scale = 1.0f / (row->softmax->total + sink);
    float *out = step->out + state * dim;
    /* Adding zero makes a zero positive: its sign is the one trace that masked keys can leave. */
#pragma omp simd
    for (int64_t d = 0; d < dim; d++) out[d] = row->sums[d] * scale + 0.0f;
    if (is_rotated(&layer->values)) spread_outliers(out, dim);
}

static void run_task(const Step *step, int64_t task, int64_t next_task, int is_last_pass) {
    const Layer *layer = step->layer;
    const Span *span = &step->plan->spans[task / layer->num_kv_heads];
    const Keys keys = keys_of(step, task), next = keys_of(step, next_task);
    const int64_t group = layer->heads / layer->num_kv_heads;
    Row rows[MAX_ROWS];
    int count = 0;
    for (int64_t token = span->query_start; token < span->query_end; token++) {
        for (int64_t member = 0; member < group; member++) {
            rows[count++] = open_row(step, token, keys.head * group + member, span->key_start == 0);
            if (count < MAX_ROWS && (token + 1 < span->query_end || member + 1 < group)) continue;
            (is_int16(&layer->keys) ? fold_int16_keys : fold_keys)(layer, &keys, &next, rows, count);
            for (int r = 0; is_last_pass && r < count; r++) finish_row(step, &rows[r]);
            count = 0;
        }
    }
}

INLINE int64_t first_task(const Step *step, int64_t pass) {
    return pass ? step->plan->pass_ends[pass - 1] * step->layer->num_kv_heads : 0;
}

static void run_pass(const void *context, int64_t first, int64_t end, int thread) {
    const Step *step = context;
    const int64_t start = first_task(step, step->pass), last = first_task(step, step->pass + 1) - 1;
    for (int64_t task = start + first; task < start + end; task++)
        run_task(step, task, MIN(task + 1, last), step->pass == step->plan->num_passes - 1);
}

/* Quantized rows are read as they are stored, so queries are rotated like the keys, and outputs back. */
static void recode_part(const Layer *layer, const float *query, int64_t dim, float max_norm, float *to) {
    if (is_rotated(&layer->keys)) {
        spread_outliers(memcpy(to, query, dim * sizeof(float)), dim);
        return;
    }
    float pairs[MAX_DIM / 2];
    const float scale = row_scale(query, dim, max_norm, INT16_MAX);
    round_row(query, dim, scale, pairs, LANES);
    memcpy(to, pairs, dim / 2 * sizeof(float));
    to[dim / 2] = scale * layer->scale;
}

static void recode_query(const Layer *layer, const float *query, float *to) {
    const int64_t key_dim = layer->keys.dim, value_dim = layer->values.dim;
    recode_part(layer, query, key_dim, INT16_NORM, to);
    if (!layer->is_latent) return;
    const float largest_value_norm = MAX_VALUE_CODE * sqrtf(value_dim);
    recode_part(layer, query + key_dim, value_dim, INT16_NORM * (INT16_NORM / largest_value_norm), to + key_dim);
}

static void prepare_tokens(const void *context, int64_t first, int64_t end, int thread) {
    const Step *step = context;
    const Layer *layer = step->layer;
    for (int64_t token = first; step->recoded && token < MIN(end, step->plan->num_tokens); token++) {
        float *to = step->recoded + token * layer->heads * query_dim(layer);
        for (int64_t head = 0; head < layer->heads; head++)
            recode_query(layer, head_of(step->query, token, head), to + head * query_dim(layer));
    }
    for (int64_t token = first; step->key && token < MIN(end, step->plan->num_slots); token++) {
        for (int64_t head = 0; head < layer->num_kv_heads; head++) {
            write_key(&layer->keys, step->plan->slots[token], head, head_of(step->key, token, head));
            write_value(&layer->values, step->plan->slots[token], head, head_of(step->value, token, head));
        }
    }
}

/* Stores `key` and `value` if given, then fills out[tokens][heads][value_dim]. Returns 1 if out of memory. */
int paged_attention(const Plan *plan, const Layer *layer, const Heads *query, const Heads *key, const Heads *value,
                    float *out, int threads) {
    const int64_t states = plan->num_tokens * layer->heads, dim = query_dim(layer);
    const int64_t sums_stride = DIVIDE_UP(layer->values.dim, TILE) * TILE;
    const int64_t padded_size = sums_stride == layer->values.dim ? 0 : states * sums_stride;
    const int64_t recoded_size = layer->keys.bits ? states * dim : 0;
    float *padded = malloc((padded_size + recoded_size) * sizeof(float) + states * sizeof(Softmax));
    if (!padded) return 1;
    float *recoded = padded + padded_size;
    Step step = {plan, layer, query, key, value, recoded_size ? recoded : NULL, (Softmax *)(recoded + recoded_size),
                 padded_size ? padded : out, out, sums_stride};

    const int64_t tokens = MAX(plan->num_tokens, key ? plan->num_slots : 0);
    run_tasks(prepare_tokens, &step, tokens, threads_for(tokens * layer->heads * dim, threads));
    for (; step.pass < plan->num_passes; step.pass++)
        run_tasks(run_pass, &step, first_task(&step, step.pass + 1) - first_task(&step, step.pass), threads);
    free(padded);
    return 0;
}

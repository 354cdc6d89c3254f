/* Matmuls: cuts the rows into tiles, and divides tiles and panels among the threads. */
#include <stdlib.h>

#include "activations.h"
#include "matmul.h"
#include "threads.h"

#define GROUP_BYTES (256 * 1024) /* inputs kept in L2 while the panels stream past */
#define MIN_GROUP_TILES 8        /* enough arithmetic to hide reading a panel */

/* Tiles that share one reading of a layer's weights. */
typedef struct {
    const Weights *weights;
    const int64_t *tile_starts; /* the first row of each, and the end of the last */
    int64_t num_tiles;
} Group;

/* One call's work. */
typedef struct {
    const Weights *layers;
    const Group *groups;
    const int64_t *tile_starts, *sources;
    int64_t num_tasks; /* each is a group of tiles times a panel */
    const float *inputs;
    float *tiles, *out;
    char *dequantized; /* `dequantized_bytes` for each thread */
} Matmul;

int64_t vector_lanes(void) { return LANES; }

int64_t int16_group_features(void) { return GROUP_FEATURES; }

/* A panel of a quantized checkpoint in float32, after room for its scales in int16. */
INLINE int64_t dequantized_bytes(const Weights *weights) {
    if (weights->checkpoint.element == NOT_QUANTIZED) return 0;
    return (scale_groups(weights) + weights->features + 2 * LANES) * PANEL_COLUMNS * sizeof(float);
}

/* Fills `tile_starts` and `groups`, and returns the number of groups. */
static int64_t cut_rows(const Weights *layers, const int64_t *row_counts, int64_t num_layers, int64_t *tile_starts,
                        Group *groups) {
    const int64_t max_group_tiles = MAX(MIN_GROUP_TILES, GROUP_BYTES / (TILE_ROWS * layers->depth * 4));
    int64_t num_groups = 0;
    *tile_starts = 0;
    for (int64_t layer = 0; layer < num_layers; layer++) {
        const int64_t rows = row_counts[layer], tiles = DIVIDE_UP(rows, TILE_ROWS);
        const int64_t count = DIVIDE_UP(tiles, max_group_tiles);
        /* Tiles are of even height, so that no thin last tile runs at a fraction of the rate. */
        for (int64_t tile = 1; tile <= tiles; tile++) tile_starts[tile] = tile_starts[0] + tile * rows / tiles;
        for (int64_t group = 0; group < count; group++) {
            const int64_t first = group * tiles / count, end = (group + 1) * tiles / count;
            groups[num_groups++] = (Group){layers + layer, tile_starts + first, end - first};
        }
        tile_starts += tiles;
    }
    return num_groups;
}

/* Each tile prefetches its share of the next panel's weights, unless `next` is null. */
static void multiply_group(const Group *group, int64_t panel, const char *columns, const float *scales,
                           const char *next, const float *tiles, float *out) {
    const Weights *weights = group->weights;
    const int64_t count = group->num_tiles, ahead_step = next ? DIVIDE_UP(panel_step(weights->format), count) : 0;
    out += panel * (weights->is_gated ? LANES : PANEL_COLUMNS);
    for (int64_t i = 0; i < count; i++) {
        const int64_t start = group->tile_starts[i], height = group->tile_starts[i + 1] - start;
        const char *ahead = next ? next + i * panel_bytes(weights) / count : columns;
        const float *inputs = tiles + start * packed_row_words(weights);
        const Tile tile = {weights, panel, height, columns, scales, inputs, ahead, ahead_step};
        multiply_tile(&tile, out + start * weights->width, weights->width);
    }
}

static void pack_tiles(const void *context, int64_t first, int64_t end, int thread) {
    const Matmul *matmul = context;
    const Weights *weights = matmul->layers;
    for (int64_t tile = first; tile < end; tile++) {
        const int64_t start = matmul->tile_starts[tile], height = matmul->tile_starts[tile + 1] - start;
        float *packed = matmul->tiles + start * packed_row_words(weights);
        for (int64_t row = 0; row < height; row++) {
            const int64_t source = matmul->sources ? matmul->sources[start + row] : start + row;
            pack_row(weights, matmul->inputs + source * weights->features, packed, row, height);
        }
    }
}

static void multiply_panels(const void *context, int64_t first, int64_t end, int thread) {
    const Matmul *matmul = context;
    const int64_t num_panels = matmul->layers->num_panels, num_scales = scale_groups(matmul->layers) * PANEL_COLUMNS;
    for (int64_t task = first; task < end; task++) {
        const Group *group = &matmul->groups[task / num_panels];
        const Weights *weights = group->weights;
        const int64_t panel = task % num_panels, next_task = MIN(task + 1, matmul->num_tasks - 1);
        if (weights->checkpoint.element == NOT_QUANTIZED) {
            const char *next = panel_of(matmul->groups[next_task / num_panels].weights, next_task % num_panels);
            const float *scales = weights->scales ? weights->scales + panel * num_scales : NULL;
            multiply_group(group, panel, panel_of(weights, panel), scales, next, matmul->tiles, matmul->out);
        } else {
            float *scales = (float *)(matmul->dequantized + thread * dequantized_bytes(weights));
            float *columns = scales + num_scales;
            dequantize_panel(&weights->checkpoint, panel, weights->features, columns);
            if (weights->format == INT16) round_panel(weights, columns, scales);
            multiply_group(group, panel, (const char *)columns, scales, NULL, matmul->tiles, matmul->out);
        }
    }
}

/* A grouped matmul, as for experts. The layers have one shape and format, and each fills `row_counts` rows of `out`.
 * Row r is made from row sources[r] of `inputs`, or from row r if `sources` is null. Returns 1 if out of memory. */
int grouped_linear(const Weights *layers, const int64_t *row_counts, int64_t num_layers, const int64_t *sources,
                   const float *inputs, float *out, int64_t rows, int threads) {
    if (!rows) return 0;
    const int64_t row_words = packed_row_words(layers), num_panels = layers->num_panels;
    const int64_t max_tiles = rows / TILE_ROWS + num_layers, scratch_bytes = threads * dequantized_bytes(layers);
    const int64_t tile_bytes = rows * row_words * sizeof(float);
    const int64_t table_bytes = max_tiles * sizeof(Group) + (max_tiles + 1) * sizeof(int64_t);
    char *memory = malloc(CACHE_LINE + scratch_bytes + tile_bytes + table_bytes);
    if (!memory) return 1;
    char *dequantized = memory + -(uintptr_t)memory % CACHE_LINE;
    float *tiles = (float *)(dequantized + scratch_bytes);
    Group *groups = (Group *)(tiles + rows * row_words);
    int64_t *tile_starts = (int64_t *)(groups + max_tiles);
    const int64_t num_groups = cut_rows(layers, row_counts, num_layers, tile_starts, groups);
    const int64_t num_tiles = groups[num_groups - 1].tile_starts + groups[num_groups - 1].num_tiles - tile_starts;

    const Matmul matmul = {layers, groups, tile_starts, sources, num_groups * num_panels, inputs, tiles, out, dequantized};
    run_tasks(pack_tiles, &matmul, num_tiles, threads_for(rows * layers->features, threads));
    run_tasks(multiply_panels, &matmul, matmul.num_tasks, threads);
    free(memory);
    return 0;
}

/* out[rows][width] = inputs[rows][features] x weights. Returns 1 if out of memory. */
int linear(const Weights *weights, const float *inputs, float *out, int64_t rows, int threads) {
    return grouped_linear(weights, &rows, 1, NULL, inputs, out, rows, threads);
}

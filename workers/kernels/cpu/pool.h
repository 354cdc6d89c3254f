/* One layer's blocks in the paged KV cache. cachelib/quantization.py defines the quantized rows. */
#pragma once
#include "simd.h"

#define BLOCK 16    /* tokens in a block */
#define MAX_DIM 512 /* largest head */

/* Keys or values: in each page, [num_kv_heads][BLOCK] rows. */
typedef struct {
    char *data;
    int64_t page_bytes, row_bytes, dim;
    int64_t bits, group; /* bits is 0 for rows of float32 */
} Slots;

INLINE char *block_in(const Slots *slots, int64_t page, int64_t head) {
    return slots->data + page * slots->page_bytes + head * BLOCK * slots->row_bytes;
}

/* The rotation that quantized rows are stored under, in place. It keeps dot products, and is its own inverse. */
INTERNAL void spread_outliers(float *row, int64_t dim);

/* Stores one head's key or value, and quantizes it if the KV cache is quantized. */
INTERNAL void write_row(const Slots *slots, int64_t slot, int64_t head, const float *row);

/* Writes a block's first `count` rows as float32, still rotated if quantized, `stride` floats apart. */
INTERNAL void read_rows(const Slots *slots, const char *block, int64_t count, float *to, int64_t stride);

/* One layer's blocks in the paged KV cache. cachelib/quantization.py defines the quantized rows, and
 * cachelib/int16.py the blocks of int16. */
#pragma once
#include "int16.h"

#define BLOCK 16    /* tokens in a block */
#define MAX_DIM 512 /* largest head */
#define MAX_VALUE_CODE 8191

/* Keys or values: in each page, [num_kv_heads][BLOCK] rows. */
typedef struct {
    char *data;
    int64_t page_bytes, row_bytes, dim;
    int64_t bits, group; /* bits is 0 for rows of float32, and 16 for blocks of int16 */
} Slots;

INLINE char *block_in(const Slots *slots, int64_t page, int64_t head) {
    return slots->data + page * slots->page_bytes + head * BLOCK * slots->row_bytes;
}

INLINE int is_int16(const Slots *slots) { return slots->bits == 16; }

INLINE int is_rotated(const Slots *slots) { return slots->bits && !is_int16(slots); }

INLINE float *int16_scales(const char *block, int64_t dim) { return (float *)(block + BLOCK * dim * sizeof(int16_t)); }

/* The rotation that quantized rows are stored under, in place. It keeps dot products, and is its own inverse. */
INTERNAL void spread_outliers(float *row, int64_t dim);

/* Each stores one head's row, in the format of the KV cache. */
INTERNAL void write_key(const Slots *slots, int64_t slot, int64_t head, const float *row);
INTERNAL void write_value(const Slots *slots, int64_t slot, int64_t head, const float *row);

/* Writes a block's first `count` rows as float32, still rotated if quantized, `stride` floats apart. */
INTERNAL void read_rows(const Slots *slots, const char *block, int64_t count, float *to, int64_t stride);

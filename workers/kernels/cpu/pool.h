/* Reading one layer's blocks from the paged pool. cachelib/quantization.py defines the packed rows. */
#pragma once
#include "simd.h"

#define BLOCK 16    /* tokens in a cache block */
#define MAX_DIM 512 /* largest head */

/* Keys or values: in each page, [key_heads][BLOCK] rows. */
typedef struct {
    char *data;
    int64_t page_bytes, row_bytes, dim;
    int64_t bits, group; /* bits is 0 for rows of float32 */
} Slots;

INLINE char *block_in(const Slots *slots, int64_t page, int64_t head) {
    return slots->data + page * slots->page_bytes + head * BLOCK * slots->row_bytes;
}

INLINE float widen(uint32_t high_half) {
    float value;
    memcpy(&value, &high_half, sizeof value);
    return value;
}

/* The block's first `count` rows as float32: in place, or unpacked into `scratch`. */
INLINE const float *read_block(const Slots *slots, const char *block, int64_t count, float *restrict scratch) {
    if (!slots->bits) return (const float *)block;
    const int64_t group = slots->group, group_bytes = group * slots->bits / 8, groups = slots->dim / group;
    float *restrict to = scratch;
    for (int64_t row = 0; row < count; row++) {
        const uint8_t *restrict codes = (const uint8_t *)block + row * slots->row_bytes;
        const uint8_t *scales = codes + groups * group_bytes;
        for (int64_t g = 0; g < groups; g++, codes += group_bytes, to += group) {
            uint32_t pair;
            memcpy(&pair, scales + g * sizeof pair, sizeof pair);
            const float step = widen(pair << 16), lowest = widen(pair & 0xffff0000u);
            if (slots->bits == 8) {
#pragma omp simd simdlen(LANES)
                for (int64_t i = 0; i < group; i++) to[i] = codes[i] * step + lowest;
            } else {
#pragma omp simd simdlen(LANES)
                for (int64_t i = 0; i < group_bytes; i++) {
                    to[i] = (codes[i] & 15) * step + lowest;
                    to[group_bytes + i] = (codes[i] >> 4) * step + lowest;
                }
            }
        }
    }
    return scratch;
}

/* Blocks are scattered, so the hardware cannot see the next one coming. It is fetched a line at a
 * time from inside the arithmetic: a burst of prefetches would stall on the few free buffers. */
typedef struct {
    const char *next, *end;
} Ahead;

INLINE Ahead ahead_of(const Slots *slots, const char *block) { return (Ahead){block, block + BLOCK * slots->row_bytes}; }

INLINE void fetch(Ahead *ahead, int lines) {
    if (ahead->next >= ahead->end) return;
    UNROLLED for (int line = 0; line < lines; line++) __builtin_prefetch(ahead->next + line * CACHE_LINE, 0, 2);
    ahead->next += lines * CACHE_LINE;
}

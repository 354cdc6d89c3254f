/* Quantizes inputs to float8 (e4m3), as the torch reference does, and keeps the codes as floats. */
#pragma once
#include "simd.h"

#define FP8_MAX 448
#define FP8_MIN_NORMAL 0x1p-6f

/* Adding 1.5 * 2^20 times a number's leading bit rounds away all but three bits below that. */
INLINE floats round_to_fp8(floats x) {
    const floats leading_bit = (floats)((ints)x & 0x7f800000);
    const floats shift = maximum(leading_bit, splat(FP8_MIN_NORMAL)) * 0x1.8p20f;
    return (x + shift) - shift;
}

/* Writes the row's codes, in whole vectors, and returns its scale. */
static float quantize_fp8_row(const float *row, int64_t features, float *out) {
    floats largest = splat(1e-12f);
    for (int64_t i = 0; i < features; i += LANES)
        largest = maximum(absolute(load_first(row + i, features - i, 0)), largest);
    const float scale = max_lanes(largest) / FP8_MAX;
    for (int64_t i = 0; i < features; i += LANES) store(out + i, round_to_fp8(load_first(row + i, features - i, 0) / scale));
    return scale;
}

/* Quantizes inputs as workers/kernels/int8.py does, and multiplies their codes. */
#pragma once
#include "simd.h"

#define ROTATED 64
#define ROTATION_NORM 8 /* the square root of ROTATED */
#define VECTORS (ROTATED / LANES)
#define ZERO_CODE 128 /* inputs are unsigned, as x86's 8-bit dot product instructions require */

typedef uint8_t bytes __attribute__((vector_size(LANES)));

/* In each lane: sum + the four products of unsigned input bytes and signed weight bytes. Exact on every path. */
INLINE ints add_products(ints sums, ints inputs, ints weights) {
#if defined(__AVX512VNNI__)
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)inputs, (__m512i)weights);
#elif defined(__AVX512BW__)
    return sums + (ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)inputs, (__m512i)weights), _mm512_set1_epi16(1));
#elif LANES == 8 && defined(__AVXVNNI__)
    return (ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)inputs, (__m256i)weights);
#elif LANES == 8
    return sums + (ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights), _mm256_set1_epi16(1));
#else
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    typedef uint16_t halves __attribute__((vector_size(4 * LANES)));
    const shorts low = (shorts)((halves)inputs & 255) * ((shorts)((halves)weights << 8) >> 8);
    const ints pairs = (ints)(low + (shorts)((halves)inputs >> 8) * ((shorts)weights >> 8));
    return sums + ((ints)((words)pairs << 16) >> 16) + (pairs >> 16);
#endif
}

/* The Hadamard transform, not normalised. Every round has the same shuffles, whatever the vector's width. */
INLINE void rotate(floats values[VECTORS]) {
    UNROLLED for (int size = 1; size < ROTATED; size *= 2) {
        floats next[VECTORS];
        UNROLLED for (int i = 0; i < VECTORS / 2; i++) {
            const floats a = values[2 * i], b = values[2 * i + 1];
            const floats even = SHUFFLE(a, b, EVEN_LANES), odd = SHUFFLE(a, b, ODD_LANES);
            next[i] = even + odd, next[i + VECTORS / 2] = even - odd;
        }
        UNROLLED for (int i = 0; i < VECTORS; i++) values[i] = next[i];
    }
}

/* Writes the row's codes, and returns its scale. */
static float quantize_int8_row(const float *row, int64_t depth, uint8_t *out) {
    const int64_t count = (depth + ROTATED - 1) / ROTATED * VECTORS;
    floats rotated[count], largest = splat(1e-30f), poison = splat(0);
    memcpy(rotated, row, depth * sizeof(float));
    memset((float *)rotated + depth, 0, (count * LANES - depth) * sizeof(float));
    for (int64_t i = 0; i < count; i += VECTORS) {
        rotate(rotated + i);
        UNROLLED for (int v = 0; v < VECTORS; v++) largest = maximum(largest, absolute(rotated[i + v]));
        poison += rotated[i] * 0.0f; /* an overflow must reach the logits, and not become a code */
    }
    const float step = max_lanes(largest) / 127, inverse = 1 / step;
    for (int64_t i = 0; i < count; i++) {
        /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
        const floats shifted = multiply_add(rotated[i], splat(inverse), splat(0x1.8p23f + ZERO_CODE));
        const bytes codes = __builtin_convertvector((ints)shifted, bytes);
        memcpy(out + i * LANES, &codes, LANES);
    }
    return step / ROTATION_NORM + sum_lanes(poison);
}

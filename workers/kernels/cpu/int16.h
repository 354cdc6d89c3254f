/* Rounds floats to int16 codes, and multiplies the codes. A word holds the codes of two neighbours.
 *
 * Two vectors of codes with Euclidean norms of at most INT16_NORM have a dot product that fits int32, by
 * Cauchy-Schwarz, and so does every partial sum. Sums are thus exact in any order. Nothing here depends on the
 * vector's width or on a fused multiply-add, so every instruction set gives the same bits.
 */
#pragma once
#include "simd.h"

#define INT16_NORM 46000.0f /* the square root of 2^31, less room for rounding */
#define MIN_SCALE 1e-20f    /* below which squares would underflow */
#define SUM_LANES 16        /* the squares of a row are summed in this many lanes, whatever the CPU has */

/* In each lane: sum + the products of the two codes at `pair` with the lane's two.
 *
 * On x86 the addition is assembly. From intrinsics, GCC regroups the sums of an unrolled loop, and copies or spills
 * the accumulators, which halves the rate. */
INLINE ints add_pair_products(ints sums, const void *pair, ints codes) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(splat_word(pair)), "v"(codes));
#elif defined(__AVX512BW__)
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(_mm512_madd_epi16((__m512i)splat_word(pair), (__m512i)codes)));
#elif LANES == 8 && defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(splat_word(pair)), "x"(codes));
#elif LANES == 8
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16((__m256i)splat_word(pair), (__m256i)codes)));
#elif LANES == 4 && defined(__SSE2__)
    __asm__("paddd %1, %0" : "+x"(sums) : "x"(_mm_madd_epi16((__m128i)splat_word(pair), (__m128i)codes)));
#elif defined(__aarch64__) /* the rows of a tile share the two narrowings */
    const int16x4_t factors = vget_low_s16((int16x8_t)splat_word(pair));
    sums = (ints)vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)codes), factors, 0);
    sums = (ints)vmlal_lane_s16((int32x4_t)sums, vshrn_n_s32((int32x4_t)codes, 16), factors, 1);
#else
    const ints factors = splat_word(pair);
    const ints low = ((ints)((words)factors << 16) >> 16) * ((ints)((words)codes << 16) >> 16);
    sums = (ints)((words)sums + (words)low + (words)((factors >> 16) * (codes >> 16)));
#endif
    return sums;
}

/* Lane by lane. Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
INLINE floats round_to_words(floats low, floats high) {
    return (floats)(((words)(low + 0x1.8p23f) & 0xffff) | (words)(high + 0x1.8p23f) << 16);
}

/* The codes of a and then of b. */
INLINE floats round_in_order(floats a, floats b) {
#if LANES == 8
    return (floats)_mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)), 0xd8);
#else
    return round_to_words(SHUFFLE(a, b, EVEN_LANES), SHUFFLE(a, b, ODD_LANES));
#endif
}

/* What a code of 1 stands for. It is NaN if the squares are not finite: an overflow must reach the logits. */
INLINE float scale_for(float squares, float largest, float max_norm, float max_code) {
    return MAX(MAX(sqrtf(squares) / max_norm, largest / max_code), MIN_SCALE) + squares * 0.0f;
}

INLINE float row_scale(const float *row, int64_t count, float max_norm, float max_code) {
    floats squares[SUM_LANES / LANES] = {0}, largest = splat(0);
    for (int64_t i = 0; i < count; i += SUM_LANES) {
        UNROLLED for (int v = 0; v < SUM_LANES / LANES; v++) {
            const floats x = load_first(row + i + v * LANES, count - i - v * LANES, 0);
            squares[v] += x * x, largest = maximum(absolute(x), largest);
        }
    }
    /* By halves, as `sum_lanes` goes on. */
    UNROLLED for (int half = SUM_LANES / LANES / 2; half; half /= 2) {
        UNROLLED for (int v = 0; v < half; v++) squares[v] += squares[half + v];
    }
    return scale_for(sum_lanes(squares[0]), max_lanes(largest), max_norm, max_code);
}

/* Writes whole vectors of words, `stride` words apart, with zeros after the row's end. */
INLINE void round_row(const float *row, int64_t count, float scale, float *to, int64_t stride) {
    const float inverse = 1 / scale;
    for (int64_t i = 0; i < count; i += 2 * LANES, to += stride) {
        const floats a = load_first(row + i, count - i, 0), b = load_first(row + i + LANES, count - i - LANES, 0);
        store(to, round_in_order(a * inverse, b * inverse));
    }
}

/* For one side of a dot product. Returns the scale. */
INLINE float quantize_int16_row(const float *row, int64_t count, float *to, int64_t stride) {
    const float scale = row_scale(row, count, INT16_NORM, INT16_MAX);
    round_row(row, count, scale, to, stride);
    return scale;
}

/* The widest float vector of the CPU being compiled for, in the vector extensions of GCC and Clang. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX2__)
#define LANES 8
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
#define LANES 4
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define CACHE_LINE 64
#define PARALLEL_ABOVE 16384 /* values; below this, waking threads costs more than it saves */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Inlined with constant sizes and unrolled, a small array of vectors lives in registers. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats load(const void *from) {
    floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

/* Keeps the compiler from loading a vector again for each product that uses it. */
INLINE floats in_register(floats vector) {
#if defined(__x86_64__)
    __asm__("" : "+v"(vector));
#endif
    return vector;
}

INLINE void store(float *to, floats vector) { memcpy(to, &vector, sizeof vector); }

/* Stores the first `count` lanes; any count is allowed. */
INLINE void store_first(float *to, floats vector, int64_t count) {
    if (count >= LANES) {
        store(to, vector);
    } else {
        for (int lane = 0; lane < count; lane++) to[lane] = vector[lane];
    }
}

INLINE floats where(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats maximum(floats a, floats b) { return where(a > b, a, b); }

INLINE float sum_lanes(floats vector) {
    for (int width = LANES; width > 1; width /= 2)
        vector = SHUFFLE(vector, vector, EVEN_LANES) + SHUFFLE(vector, vector, ODD_LANES);
    return vector[0];
}

INLINE float max_lanes(floats vector) {
    for (int width = LANES; width > 1; width /= 2)
        vector = maximum(SHUFFLE(vector, vector, EVEN_LANES), SHUFFLE(vector, vector, ODD_LANES));
    return vector[0];
}

/* Lane i of the result is the sum of the lanes of vectors[i]. Overwrites `vectors`. */
INLINE floats sum_each(floats vectors[LANES]) {
    UNROLLED for (int count = LANES / 2; count > 0; count /= 2) {
        UNROLLED for (int i = 0; i < count; i++) {
            floats a = vectors[2 * i], b = vectors[2 * i + 1];
            vectors[i] = SHUFFLE(a, b, EVEN_LANES) + SHUFFLE(a, b, ODD_LANES);
        }
    }
    return vectors[0];
}

/* exp(x) for x <= 0, to float32 rounding; exactly 0 below -87, so also for -inf. */
INLINE floats exp_negative(floats x) {
    const float round_to_integer = 0x1.8p23f, log2_e = 1.44269504f;
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    floats shifted = x * log2_e + round_to_integer;
    floats n = shifted - round_to_integer;
    floats r = x - n * ln2_high - n * ln2_low; /* x = n ln 2 + r, with |r| <= ln 2 / 2 */
    floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    floats two_to_n = (floats)(((words)shifted + 127) << 23);
    return where(x < -87.0f, splat(0), series * two_to_n);
}

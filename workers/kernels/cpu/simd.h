/* The widest float vector of the CPU being compiled for, in the vector extensions of GCC and Clang.
 *
 * The sources are compiled with -ffp-contract=off, and say `multiply_add` where they want one rounding. Left to
 * itself, a compiler may fuse one inlined copy or loop tail and not another, which would break batch
 * invariance.
 */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FOUR_LANES(f, first) f((first)), f((first + 1)), f((first + 2)), f((first + 3))
#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4), FOUR_LANES(f, 8), FOUR_LANES(f, 12)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4)
#else
#define LANES 4
#define EACH_LANE(f) FOUR_LANES(f, 0)
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define CACHE_LINE 64
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(size, unit) (((size) + (unit) - 1) / (unit))

/* Inlined with constant sizes and unrolled, a small array of vectors lives in registers. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define INTERNAL __attribute__((visibility("hidden")))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

/* Lane i of the result is lane source(i) of a and b, end to end. */
#if defined(__clang__)
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, EACH_LANE(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (ints){EACH_LANE(source)})
#endif
#define SAME_LANES(i) i
#define EVEN_LANES(i) 2 * i
#define ODD_LANES(i) 2 * i + 1
#define LANE_NUMBERS ((ints){EACH_LANE(SAME_LANES)})

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }

INLINE floats load(const void *from) {
    floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE ints splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word - (ints){0};
}

/* Loads the first `count` lanes, and fills the others; any count is allowed. */
INLINE floats load_first(const float *from, int64_t count, float filler) {
    if (count >= LANES) return load(from);
    floats vector = splat(filler);
    if (count > 0) memcpy(&vector, from, count * sizeof(float));
    return vector;
}

/* Keeps the compiler from loading a vector again for each multiplication that uses it. */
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

/* a * b + c, rounded once if the CPU can. */
INLINE floats multiply_add(floats a, floats b, floats c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8 && defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

INLINE floats where(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats absolute(floats x) { return (floats)((ints)x & INT32_MAX); }

/* The result is b if either is NaN. */
INLINE floats maximum(floats a, floats b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return where(a > b, a, b);
#endif
}

INLINE floats add(floats a, floats b) { return a + b; }

#define SWAP_1(i) i ^ 1
#define SWAP_2(i) i ^ 2
#define SWAP_4(i) (i ^ 4) % LANES
#define SWAP_8(i) (i ^ 8) % LANES
#define RETURN_REDUCED(vector, combine)                                       \
    if (LANES > 8) vector = combine(vector, SHUFFLE(vector, vector, SWAP_8)); \
    if (LANES > 4) vector = combine(vector, SHUFFLE(vector, vector, SWAP_4)); \
    vector = combine(vector, SHUFFLE(vector, vector, SWAP_2));                \
    return combine(vector, SHUFFLE(vector, vector, SWAP_1))[0]

INLINE float sum_lanes(floats vector) { RETURN_REDUCED(vector, add); }

INLINE float max_lanes(floats vector) { RETURN_REDUCED(vector, maximum); }

/* coefficients[0] * x^(count - 1) + ... + coefficients[count - 1] */
INLINE floats polynomial(floats x, const float *coefficients, const int count) {
    floats sum = splat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++) sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}

/* exp(x) for x <= 0, to float32 rounding; exactly 1 at 0, and exactly 0 below -87, so also for -inf. */
INLINE floats exp_negative(floats x) {
    const float round_to_integer = 0x1.8p23f, log2_e = 1.44269504f;
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    const float series[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    const floats shifted = multiply_add(x, splat(log2_e), splat(round_to_integer)), n = shifted - round_to_integer;
    /* x = n ln 2 + r, with |r| <= ln 2 / 2 */
    const floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    const floats two_to_n = (floats)(((words)shifted + 127) << 23);
    return where(x < -87.0f, splat(0), polynomial(r, series, 8) * two_to_n);
}

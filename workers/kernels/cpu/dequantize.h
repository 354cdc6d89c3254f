/* Dequantizes one panel of a quantized checkpoint's weights to float32. ../quantized.py defines the values. */
#pragma once
#include "simd.h"

enum { NOT_QUANTIZED, INT4_CODES, INT8_CODES, FP4_CODES, FP8_CODES };

/* Codes, zeros and scale codes are [words][2][LANES] for each panel. A word holds values of one column, from the low bits up. */
typedef struct {
    int64_t element, num_groups;
    const uint32_t *codes, *zeros, *scale_codes; /* the last two may be null */
    const float *scales;   /* [num_panels][num_groups][2][LANES]; with scale codes, one for all groups */
    const int32_t *groups; /* the group of each input feature */
} Checkpoint;

/* Field `index` of a panel's words, with its sign extended. */
INLINE ints signed_field(const uint32_t *panel, int64_t index, int vector, const int bits) {
    const int per_word = 32 / bits;
    const words word = (words)load(panel + ((uint64_t)index / per_word * 2 + vector) * LANES);
    return (ints)(word << (32 - bits - (int)((uint64_t)index % per_word) * bits)) >> (32 - bits);
}

/* It makes no subnormal float32 on the way, since those are slow on some CPUs. */
INLINE floats small_float(ints codes, const int exponent_bits, const int mantissa_bits) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const ints magnitudes = codes & ((1 << (exponent_bits + mantissa_bits)) - 1);
    const floats normal = (floats)((magnitudes << (23 - mantissa_bits)) + ((127 - bias) << 23));
    const floats subnormal = to_floats(magnitudes) * (1.0f / (1 << (bias - 1 + mantissa_bits)));
    return (floats)((ints)where(magnitudes < (1 << mantissa_bits), subnormal, normal) | (codes & INT32_MIN));
}

INLINE void dequantize_elements(const int element, const Checkpoint *checkpoint, int64_t panel, int64_t depth,
                                float *out) {
    const int bits = element == INT4_CODES || element == FP4_CODES ? 4 : 8;
    const int64_t num_groups = checkpoint->num_groups;
    const uint32_t *codes = checkpoint->codes + panel * DIVIDE_UP(depth, 32 / bits) * 2 * LANES;
    const int64_t group_words = panel * DIVIDE_UP(num_groups, 4) * 2 * LANES;
    const uint32_t *zeros = checkpoint->zeros ? checkpoint->zeros + group_words : NULL;
    const uint32_t *scale_codes = checkpoint->scale_codes ? checkpoint->scale_codes + group_words : NULL;
    const float *scales = checkpoint->scales + panel * (scale_codes ? 1 : num_groups) * 2 * LANES;
    const int32_t *groups = checkpoint->groups;
    for (int64_t k = 0; k < depth;) {
        const int64_t group = groups[k];
        floats scale[2], zero[2];
        UNROLLED for (int v = 0; v < 2; v++) {
            if (scale_codes) scale[v] = small_float(signed_field(scale_codes, group, v, 8), 4, 3) * load(scales + v * LANES);
            else scale[v] = load(scales + (2 * group + v) * LANES);
            zero[v] = zeros ? to_floats(signed_field(zeros, group, v, 8)) : splat(0);
        }
        for (; k < depth && groups[k] == group; k++) {
            UNROLLED for (int v = 0; v < 2; v++) {
                const ints code = signed_field(codes, k, v, bits);
                floats value = to_floats(element == INT4_CODES ? code ^ -8 : code); /* int4 is stored plus 8 */
                if (element == FP4_CODES) value = small_float(code, 2, 1);
                if (element == FP8_CODES) value = small_float(code, 4, 3);
                store(out + (2 * k + v) * LANES, (value - zero[v]) * scale[v]);
            }
        }
    }
}

/* `out` is [depth][2][LANES]. */
static inline void dequantize_panel(const Checkpoint *checkpoint, int64_t panel, int64_t depth, float *out) {
#define ELEMENT(element) case element: dequantize_elements(element, checkpoint, panel, depth, out); break;
    switch (checkpoint->element) { ELEMENT(INT4_CODES) ELEMENT(INT8_CODES) ELEMENT(FP4_CODES) ELEMENT(FP8_CODES) }
}

/* Quantizes and dequantizes the KV cache a row at a time, so that a token's bytes do not depend on its batch. */
#include "pool.h"

#define MAX_ROTATION 128
#define MIN_STEP 1e-30f

typedef struct {
    uint16_t step, lowest; /* bfloat16 */
} Scale;

INLINE float from_bfloat16(uint16_t half) {
    const uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Rounds to the nearest of 0, 1, ..., top. NaN becomes 0. */
INLINE float nearest_code(float x, float top) {
    const float clamped = x > 0 ? MIN(x, top) : 0;
    return (clamped + 0x1p23f) - 0x1p23f;
}

/* Hadamard transforms of the largest power of two that divides `dim`, which is a multiple of 4. */
void spread_outliers(float *row, int64_t dim) {
    const int64_t size = MIN(dim & -dim, MAX_ROTATION);
    const float norm = 1 / sqrtf(size);
    for (float *x = row; x < row + dim; x += 4) {
        const float a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
        x[0] = (a + c) * norm, x[1] = (b + d) * norm, x[2] = (a - c) * norm, x[3] = (b - d) * norm;
    }
    for (int64_t half = 4; half < size; half *= 2) {
        for (float *x = row; x < row + dim; x += 2 * half) {
#pragma omp simd simdlen(4)
            for (int64_t i = 0; i < half; i++) {
                const float low = x[i], high = x[half + i];
                x[i] = low + high, x[half + i] = low - high;
            }
        }
    }
}

static Scale fit_scale(const float *values, int64_t count, int64_t bits) {
    const float top = (1 << bits) - 1;
    float lowest = values[0], highest = values[0], sum = 0;
    for (int64_t i = 0; i < count; i++) {
        lowest = MIN(lowest, values[i]), highest = MAX(highest, values[i]);
        sum += values[i];
    }
    if (!isfinite(sum)) return (Scale){to_bfloat16(NAN), to_bfloat16(NAN)}; /* an overflow must reach the logits */
    float step = MAX((highest - lowest) / top, MIN_STEP);
    if (bits == 4) { /* a least-squares line through the codes */
        float codes[MAX_DIM], code_sum = 0, covariance = 0, variance = 0;
        for (int64_t i = 0; i < count; i++) codes[i] = nearest_code((values[i] - lowest) / step, top);
        for (int64_t i = 0; i < count; i++) code_sum += codes[i];
        const float middle = code_sum / count;
        for (int64_t i = 0; i < count; i++) {
            covariance += (codes[i] - middle) * values[i];
            variance += (codes[i] - middle) * (codes[i] - middle);
        }
        const float slope = covariance / MAX(variance, 1);
        step = MAX(slope, MIN_STEP), lowest = sum / count - slope * middle;
    }
    return (Scale){to_bfloat16(step), to_bfloat16(lowest)};
}

static void write_row(const Slots *slots, int64_t slot, int64_t head, const float *row) {
    uint8_t *to = (uint8_t *)block_in(slots, slot / BLOCK, head) + slot % BLOCK * slots->row_bytes;
    if (!slots->bits) {
        memcpy(to, row, slots->row_bytes);
        return;
    }
    const int64_t group = slots->group, group_bytes = group * slots->bits / 8, groups = slots->dim / group;
    const float top = (1 << slots->bits) - 1;
    float rotated[MAX_DIM];
    spread_outliers(memcpy(rotated, row, slots->dim * sizeof(float)), slots->dim);
    for (int64_t g = 0; g < groups; g++) {
        const float *values = rotated + g * group;
        const Scale scale = fit_scale(values, group, slots->bits);
        const float step = from_bfloat16(scale.step), lowest = from_bfloat16(scale.lowest);
        uint8_t codes[MAX_DIM];
        for (int64_t i = 0; i < group; i++) codes[i] = nearest_code((values[i] - lowest) / step, top);
        for (int64_t i = 0; slots->bits == 4 && i < group_bytes; i++) codes[i] |= codes[group_bytes + i] << 4;
        memcpy(to + g * group_bytes, codes, group_bytes);
        memcpy(to + groups * group_bytes + g * sizeof scale, &scale, sizeof scale);
    }
}

void write_key(const Slots *slots, int64_t slot, int64_t head, const float *row) {
    if (!is_int16(slots)) {
        write_row(slots, slot, head, row);
        return;
    }
    const int64_t dim = slots->dim, token = slot % BLOCK;
    char *block = block_in(slots, slot / BLOCK, head);
    float pairs[MAX_DIM / 2];
    int16_scales(block, dim)[token] = quantize_int16_row(row, dim, pairs, LANES);
    for (int64_t i = 0; i < dim / 2; i++) memcpy(block + (i * BLOCK + token) * sizeof(float), pairs + i, sizeof(float));
}

/* Another thread may be writing the other half of each word. */
void write_value(const Slots *slots, int64_t slot, int64_t head, const float *row) {
    if (!is_int16(slots)) {
        write_row(slots, slot, head, row);
        return;
    }
    const int64_t dim = slots->dim, token = slot % BLOCK;
    char *block = block_in(slots, slot / BLOCK, head);
    int16_t codes[MAX_DIM], *to = (int16_t *)block + token / 2 * 2 * dim + token % 2;
    const float scale = int16_scales(block, dim)[token] = row_scale(row, dim, INFINITY, MAX_VALUE_CODE);
    round_row(row, dim, scale, (float *)codes, LANES);
    for (int64_t i = 0; i < dim; i++) to[2 * i] = codes[i];
}

INLINE void unpack_row(const Slots *slots, int64_t groups, const uint8_t *restrict codes, float *restrict to) {
    const int64_t group = slots->group, group_bytes = group * slots->bits / 8;
    const uint8_t *scales = codes + groups * group_bytes;
    for (int64_t g = 0; g < groups; g++, codes += group_bytes, to += group) {
        Scale scale;
        memcpy(&scale, scales + g * sizeof scale, sizeof scale);
        const float step = from_bfloat16(scale.step), lowest = from_bfloat16(scale.lowest);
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

void read_rows(const Slots *slots, const char *block, int64_t count, float *to, int64_t stride) {
    const int64_t groups = slots->bits ? slots->dim / slots->group : 0;
    for (int64_t row = 0; row < count; row++, block += slots->row_bytes, to += stride) {
        if (slots->bits) {
            unpack_row(slots, groups, (const uint8_t *)block, to);
        } else {
            memcpy(to, block, slots->row_bytes);
        }
    }
}

/* The activations of MLPs, to float32 rounding. */
#pragma once
#include "simd.h"

enum { NO_ACTIVATION, SILU, GELU, GELU_TANH };

INLINE floats sigmoid(floats x) {
    const floats decay = exp_negative(-absolute(x));
    return where(x < 0.0f, decay, splat(1)) / (1.0f + decay);
}

INLINE floats silu(floats x) { return x * sigmoid(x); }

/* The error function is formula 7.1.26 of Abramowitz and Stegun, which is accurate to 1.5e-7. */
INLINE floats gelu(floats x) {
    const float coefficients[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    const floats z = absolute(x) * 0.70710678f;
    const floats tail = 0.5f * polynomial(1.0f / (1.0f + 0.3275911f * z), coefficients, 6) * exp_negative(-z * z);
    return x * where(x < 0.0f, tail, 1.0f - tail);
}

/* (1 + tanh(u)) / 2 is sigmoid(2u). */
INLINE floats gelu_tanh(floats x) { return x * sigmoid(2 * 0.79788456f * (x + 0.044715f * x * x * x)); }

INLINE floats activate(int64_t activation, floats x) {
    switch (activation) {
        case SILU: return silu(x);
        case GELU: return gelu(x);
        default: return gelu_tanh(x);
    }
}

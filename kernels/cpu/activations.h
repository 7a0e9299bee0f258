// The activations of gpuelm/hidden/activations.py, to a few units of float32's last place.
#pragma once

#include "vectors.h"

// In the order of ACTIVATIONS in gpuelm/backend/cpu/library.py.
enum activation { SIGMOID, TANH, RELU, SINE, RBF, LAPLACIAN, CAUCHY };

INLINE int is_radial(int64_t g) { return g >= RBF; }

// Below the exponential of minus this, results are 0: subnormal numbers would be slow.
#define LARGEST_EXPONENT 80.0f

INLINE floats clip(floats x, float size) { return at_least(at_most(x, splat(size)), splat(-size)); }

// exp(x) = power * (1 + rest), where `power` is 2ⁿ and `rest` is expm1(x - n log 2).
struct exponential {
    floats power, rest;
};

// For |x| ≤ LARGEST_EXPONENT. The polynomial is a minimax fit on ±log(2) / 2.
INLINE struct exponential split_exp(floats x) {
    floats rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
    floats r = x - n * 0.693359375f;  // log 2 in two parts, of which this one multiplies exactly
    r += n * 2.12194440e-4f;
    floats p = r * 1.3882524e-3f + 8.366541e-3f;
    p = p * r + 4.16672e-2f;
    p = p * r + 1.6666543e-1f;
    p = p * r + 4.9999997e-1f;
    return (struct exponential){(floats)(((words)rounded + 127) << 23), p * (r * r) + r};
}

// For x ≤ 0.
INLINE floats decay(floats x) {
    struct exponential e = split_exp(at_least(x, splat(-LARGEST_EXPONENT)));
    return where(x < -LARGEST_EXPONENT, splat(0), e.power * e.rest + e.power);
}

INLINE floats sigmoid(floats x) {
    struct exponential e = split_exp(clip(-x, LARGEST_EXPONENT));
    return where(x < -LARGEST_EXPONENT, splat(0), 1 / (e.power * e.rest + (e.power + 1)));
}

// tanh(x) = m / (m + 2) for m = expm1(2 x), which stays accurate near 0.
INLINE floats hyperbolic_tangent(floats x) {
    struct exponential e = split_exp(2 * clip(x, 10));
    floats m = e.power * e.rest + (e.power - 1);
    return m / (m + 2);
}

// Up to here, the first parts of π below multiply exactly.
#define LARGEST_ANGLE 8192.0f

// sin(x) = ±sin(x - n π), for |x| ≤ LARGEST_ANGLE. The polynomial is a minimax fit on ±π / 2.
INLINE floats sine(floats x) {
    floats rounded = x * 0.318309886f + ROUNDER, n = rounded - ROUNDER;
    floats r = x - n * 3.140625f;
    r -= n * 9.67741e-4f;
    r -= n * -8.742791e-8f;
    r -= n * 5.126688e-12f;
    floats square = r * r, p = square * 2.605547e-6f - 1.9809503e-4f;
    p = p * square + 8.333065e-3f;
    p = p * square - 1.666666e-1f;
    return (floats)((words)(p * square * r + r) ^ ((words)rounded << 31));
}

// The C library takes the rare angles that are larger.
INLINE void sines(floats *x, int count) {
    floats excess = {0};
    for (int i = 0; i < count; i++) excess += where(absolute(x[i]) > LARGEST_ANGLE, splat(1), splat(0));
    int has_large = sum_lanes(excess) > 0;
    for (int i = 0; i < count; i++) {
        floats angle = x[i];
        x[i] = sine(angle);
        for (int lane = 0; has_large && lane < LANES; lane++)
            if (fabsf(angle[lane]) > LARGEST_ANGLE) x[i][lane] = sinf(angle[lane]);
    }
}

// A radial node's argument is minus a squared distance, which rounding may have left above 0.
INLINE floats negative(floats x) { return at_most(x, splat(0)); }

// x[i] <- g(x[i])
INLINE void apply(int64_t g, floats *x, int count) {
    switch (g) {
    case SIGMOID:
        UNROLLED(i, count) x[i] = sigmoid(x[i]);
        break;
    case TANH:
        UNROLLED(i, count) x[i] = hyperbolic_tangent(x[i]);
        break;
    case RELU:
        UNROLLED(i, count) x[i] = at_least(x[i], splat(0));
        break;
    case SINE:
        sines(x, count);
        break;
    case RBF:
        UNROLLED(i, count) x[i] = decay(negative(x[i]));
        break;
    case LAPLACIAN:
        UNROLLED(i, count) x[i] = decay(-square_root(-negative(x[i])));
        break;
    case CAUCHY:
        UNROLLED(i, count) x[i] = 1 / (1 - negative(x[i]));
        break;
    }
}

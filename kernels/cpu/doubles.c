// The activations that need an exponential, in float64. NumPy computes those an entry at a time
// on most processors.
#include "activations.h"
#include "kernels.h"

enum { DOUBLES = LANES / 2 };
typedef double doubles __attribute__((vector_size(4 * LANES)));
typedef uint64_t long_words __attribute__((vector_size(4 * LANES)));

// As LARGEST_EXPONENT and ROUNDER.
#define LONG_EXPONENT 700.0
#define LONG_ROUNDER 6755399441055744.0

// x, except for this value in the lanes where the comparison holds.
#define REPLACED(x, comparison, value) \
    (doubles)(((long_words)(x) & ~(long_words)(comparison)) | \
              ((long_words)((value) - (doubles){0}) & (long_words)(comparison)))

INLINE doubles clipped(doubles x, double low, double high) {
    x = REPLACED(x, x < low, low);
    return REPLACED(x, x > high, high);
}

struct long_exponential {
    doubles power, rest;
};

// As split_exp, by the Taylor series. Its even and odd terms are summed side by side.
INLINE struct long_exponential split_long_exp(doubles x) {
    static const double factorials[] = {2,     6,      24,      120,      720,       5040,
                                        40320, 362880, 3628800, 39916800, 479001600, 6227020800};
    doubles rounded = x * 1.4426950408889634 + LONG_ROUNDER, n = rounded - LONG_ROUNDER;
    doubles r = x - n * 6.93147180369123816490e-1;
    r -= n * 1.90821492927058770002e-10;
    doubles square = r * r, even = {0}, odd = {0};
    UNROLLED(k, 6) {
        even = even * square + 1 / factorials[10 - 2 * k];
        odd = odd * square + 1 / factorials[11 - 2 * k];
    }
    doubles power = (doubles)(((long_words)rounded + 1023) << 52);
    return (struct long_exponential){power, (odd * r + even) * square + r};
}

INLINE doubles long_activation(const int64_t g, doubles x) {
    struct long_exponential e;
    if (g == TANH) {
        e = split_long_exp(2 * clipped(x, -20, 20));
        doubles m = e.power * e.rest + (e.power - 1);
        return m / (m + 2);
    }
    doubles y;
    if (g == SIGMOID) {
        e = split_long_exp(-clipped(x, -LONG_EXPONENT, LONG_EXPONENT));
        y = 1 / (e.power * e.rest + (e.power + 1));
    } else {
        e = split_long_exp(clipped(x, -LONG_EXPONENT, 0));
        y = e.power * e.rest + e.power;
    }
    return REPLACED(y, x < -LONG_EXPONENT, 0.0);
}

INLINE void activate_row(const int64_t g, const double *x, double *out, int64_t width,
                         const double *shift) {
    doubles entries, offsets = {0};
    int64_t j = 0;
    for (; j + DOUBLES <= width; j += DOUBLES) {
        memcpy(&entries, x + j, sizeof entries);
        if (shift) memcpy(&offsets, shift + j, sizeof offsets);
        entries = long_activation(g, entries) - offsets;
        memcpy(out + j, &entries, sizeof entries);
    }
    for (; j < width; j++)
        out[j] = long_activation(g, x[j] - (doubles){0})[0] - (shift ? shift[j] : 0);
}

void activate_doubles(int64_t g, const double *x, int64_t n_rows, int64_t width, int64_t x_stride,
                      const double *shift, double *out, int64_t stride) {
    for (int64_t i = 0; i < n_rows; i++, x += x_stride, out += stride) {
        if (g == SIGMOID) activate_row(SIGMOID, x, out, width, shift);
        if (g == TANH) activate_row(TANH, x, out, width, shift);
        if (g == RBF) activate_row(RBF, x, out, width, shift);
    }
}

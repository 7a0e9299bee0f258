// The CPU kernels against plain loops in float64, for builds that Python cannot load: those for
// another processor, and those with a sanitizer. Every array has exactly its size.
#include <float.h>
#include <stdio.h>
#include <stdlib.h>

#include "activations.h"
#include "kernels.h"

#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

static int n_checks, n_failures;

static void expect(const char *what, double actual, double expected, double bound) {
    n_checks++;
    if (actual == expected || fabs(actual - expected) <= bound) return;
    if (isnan(actual) && isnan(expected)) return;
    if (n_failures++ < 20) printf("%s: %.9g, but expected %.9g\n", what, actual, expected);
}

static void *arrays[64];
static int n_arrays;

static void *zeros(int64_t count, size_t size) {
    return arrays[n_arrays++] = calloc((size_t)count, size);
}

static void free_arrays(void) {
    while (n_arrays) free(arrays[--n_arrays]);
}

static float *draw(int64_t count) {
    float *x = zeros(count, sizeof *x);
    EACH(i, count) x[i] = (float)(rand() % 20001 - 10000) / 10000;
    return x;
}

static long double exact(int64_t g, long double x) {
    if (is_radial(g) && x > 0) x = 0;
    switch (g) {
    case SIGMOID: return 1 / (1 + expl(-x));
    case TANH: return tanhl(x);
    case RELU: return x < 0 ? 0 : x;
    case SINE: return sinl(x);
    case RBF: return expl(x);
    case LAPLACIAN: return expl(-sqrtl(-x));
    default: return 1 / (1 - x);
    }
}

static void check_activation(int64_t g) {
    enum { COUNT = 2001 };
    const float special[] = {0, NAN, INFINITY, -INFINITY, 1e30f, -1e30f, 1e-30f, -89, 8193, -1e6f};
    float *x = draw(COUNT), *y = draw(COUNT);
    EACH(i, COUNT) x[i] = i < 10 ? special[i] : ldexpf(x[i], (int)(i % 24) - 10);
    activate(g, x, 1, COUNT, COUNT, NULL, y, COUNT);
    EACH(i, COUNT) {
        double expected = (double)exact(g, x[i]), size = fabs(expected);
        if (g == SINE) size = fmin(1, fabsf(x[i]));
        if (g == LAPLACIAN && size > 0) size *= 1 + sqrt(fabs(fminf(x[i], 0))) / 4;  // the root's error
        expect("activate", y[i], expected, isinf(size) ? 0 : 3 * FLT_EPSILON * size + 2e-35);
    }
    if (g != SIGMOID && g != TANH && g != RBF) return;
    double *u = zeros(COUNT, sizeof *u);
    EACH(i, COUNT) u[i] = x[i];
    activate_doubles(g, u, 1, COUNT, COUNT, NULL, u, COUNT);
    EACH(i, COUNT) {
        double expected = (double)exact(g, x[i]);
        expect("activate_doubles", u[i], expected, 3 * DBL_EPSILON * fabs(expected) + 1e-304);
    }
}

static struct block draw_block(int64_t g, int64_t n_rows, int64_t n_inputs, int64_t size,
                               int64_t n_stored, int has_options) {
    const int64_t depth = n_inputs + is_radial(g) + 1, n_panels = (size + PANEL - 1) / PANEL;
    return (struct block){
        .nodes = {draw(n_panels * depth * PANEL), n_inputs, size, g},
        .z = draw(n_rows * n_inputs),
        .shift = has_options ? draw(size) : NULL,
        .stored = draw(n_rows * n_stored),
        .root = has_options ? draw(n_rows) : NULL,
        .n_rows = n_rows,
        .z_stride = n_inputs,
        .n_stored = n_stored,
        .stored_stride = n_stored,
    };
}

static double node_output(const struct block *b, int64_t i, int64_t j) {
    const int64_t d = b->nodes.n_inputs, g = b->nodes.activation, depth = d + is_radial(g) + 1;
    const float *w = b->nodes.panels + j / PANEL * PANEL * depth + j % PANEL, *z = b->z + i * d;
    double x = w[(depth - 1) * PANEL];
    EACH(k, d) x += (double)z[k] * (w[k * PANEL] + (is_radial(g) ? z[k] * w[d * PANEL] : 0));
    return (double)exact(g, x);
}

static double *entries_of(const struct block *b) {
    const int64_t width = width_of(b), size = b->nodes.size;
    double *B = zeros(b->n_rows * width, sizeof *B);
    EACH(i, b->n_rows) EACH(j, width) {
        double entry = j < size ? node_output(b, i, j) - (b->shift ? b->shift[j] : 0)
                                : b->stored[i * b->n_stored + j - size];
        B[i * width + j] = entry * (b->root ? b->root[i] : 1);
    }
    return B;
}

static void check_features(const struct block *b, const double *B) {
    enum { K = 4 };
    const int64_t n = b->n_rows, width = width_of(b), size = b->nodes.size;
    float *out = draw(n * width), *coef = draw(K * size), *predicted = draw(n * K);
    features(b, out, width);
    EACH(i, n * width) expect("features", out[i], B[i], 2e-4);
    predict(&b->nodes, b->z, n, coef, K, predicted);
    EACH(i, n) EACH(k, K) {
        double sum = 0;
        EACH(j, size) sum += node_output(b, i, j) * coef[k * size + j];
        expect("predict", predicted[i * K + k], sum, 1e-3);
    }
}

static void check_passes(const struct block *b, const double *B) {
    enum { K = 5 };
    const int64_t n = b->n_rows, width = width_of(b);
    float *V = draw(K * width), *before = draw(K * n), *U = draw(K * n), *room = draw(STRIP * width);
    float *mask = b->root ? draw(K * n) : NULL;
    double *total = zeros(K * width, sizeof *total);
    EACH(i, K * n) U[i] = before[i];
    sweep(b, V, K, U, n, mask, n, total, room);
    EACH(k, K) EACH(i, n) {
        double sum = before[k * n + i];
        EACH(j, width) sum += V[k * width + j] * B[i * width + j];
        expect("sweep's U", U[k * n + i], sum * (mask ? mask[k * n + i] : 1), 1e-3);
    }
    EACH(k, K) EACH(j, width) {
        double sum = 0;
        EACH(i, n) sum += U[k * n + i] * B[i * width + j];
        expect("sweep's total", total[k * width + j], sum, 1e-2);
    }

    float *S = zeros(n * width, sizeof *S), *signs = draw(n);
    int64_t *buckets = zeros(n, sizeof *buckets);
    EACH(i, n) buckets[i] = n - 1 - i;
    sketch(b, buckets, signs, S, width, room);
    EACH(i, n) EACH(j, width)
        expect("sketch", S[buckets[i] * width + j], signs[i] * B[i * width + j], 2e-4);
}

// G must be the exact Gram matrix of the integers, and those must be the rounded block.
static void check_gram(const struct block *b, const double *B, int64_t bits) {
    const int64_t n = b->n_rows, width = width_of(b), per_word = 32 / bits;
    const int64_t n_words = (n + per_word - 1) / per_word, n_panels = (width + PANEL - 1) / PANEL;
    if (n_words > RUN_WORDS) return;
    const int64_t padded = n_panels * PANEL;
    const struct packed p = {
        zeros(padded * n_words, 4), draw(padded), draw(padded), zeros(padded, 4), n_words, width, bits,
    };
    float *G = zeros(width * width, sizeof *G);
    double *rounded = zeros(n * width, sizeof *rounded);
    pack(b, &p, 0, n_panels, draw(n_words * per_word * PANEL));
    gram(&p, 0, n_panels / 2, G, width);
    gram(&p, n_panels / 2, n_panels, G, width);
    EACH(j, width) {
        double errors = 0;
        EACH(i, n) {
            uint32_t word = p.integers[(j / PANEL * n_words + i / per_word) * PANEL + j % PANEL];
            word >>= bits * (i % per_word);
            double entry = (double)p.units[j] * (bits == 8 ? (int8_t)word : (int16_t)word);
            expect("pack", entry, B[i * width + j], p.units[j] / 2 + 2e-4);
            errors += pow(entry - B[i * width + j], 2);
            rounded[j * n + i] = entry;
        }
        if (bits == 8) expect("pack's errors", p.errors[j], errors, 0.05 * errors + 1e-8);
    }
    EACH(j, width) EACH(k, j + 1) {
        double sum = 0;
        EACH(i, n) sum += rounded[j * n + i] * rounded[k * n + i];
        expect("gram", G[j * width + k], sum, 4 * FLT_EPSILON * fabs(sum) + 1e-12);
    }
}

static void check_block(struct block block) {
    const double *B = entries_of(&block);
    check_features(&block, B);
    check_passes(&block, B);
    check_gram(&block, B, 8);
    check_gram(&block, B, 16);
    free_arrays();
}

// One bank on a series of small integers, so that no output falls on a threshold.
static void check_convolve(int64_t n, int64_t dilation, int64_t is_differenced, int64_t is_padded) {
    enum { SIZE = BANK_NODES - 5 };
    float *z = draw(2 * n), *taps = draw(TAPS * BANK), *limits = draw(THRESHOLDS * BANK);
    float *scale = draw(SIZE), *out = zeros(SIZE, sizeof *out), *u = zeros(n, sizeof *u);
    EACH(i, 2 * n) z[i] = 40 < i && i < 1500 ? 1 : rintf(3 * z[i]);
    EACH(i, TAPS * BANK) taps[i] = rintf(3 * taps[i]);
    EACH(i, THRESHOLDS * BANK) limits[i] = rintf(3 * limits[i]) + 0.5f;
    const float mix[MIXED] = {1, 0, -2};
    const int64_t channels[MIXED] = {1, 1, 0};
    const struct filters filters = {taps,      limits,          mix,        scale, channels,
                                    &dilation, &is_differenced, &is_padded, 2,     SIZE};
    convolve(&filters, 0, 1, z, 1, 2 * n, &n, NULL, out, SIZE, zeros(TAPS * n + 1, sizeof(float)));

    EACH(t, n) u[t] = z[2 * t + 1] - 2 * z[2 * t];
    if (is_differenced) EACH(t, n) u[t] = u[least(t + 1, n - 1)] - u[t];
    const int64_t length = n - (is_differenced && n > 1), margin = TAPS / 2 * dilation;
    const int64_t skipped = !is_padded && length > 2 * margin ? margin : 0;
    EACH(j, THRESHOLDS * BANK) {
        double above = 0, n_runs = 0, run = 0, longest = 0, count = length - 2 * skipped;
        for (int64_t t = skipped; t < length - skipped; t++) {
            double sum = 0;
            EACH(k, TAPS) {
                const int64_t s = t + k * dilation - margin;
                if (0 <= s && s < length) sum += taps[k * BANK + j % BANK] * u[s];
            }
            run = sum > limits[j] ? run + 1 : 0;
            above += run > 0, n_runs += run == 1, longest = fmax(longest, run);
        }
        const double pooled[] = {sqrt(above / count) - sqrt(1 - above / count), n_runs / count,
                                 sqrt(longest / count)};
        for (int64_t p = 0, node = j; node < SIZE; p++, node += THRESHOLDS * BANK)
            expect("convolve", out[node], pooled[p] * scale[node], 4 * FLT_EPSILON);
    }
    free_arrays();
}

int main(void) {
    const int64_t lengths[] = {1, 2, 17, 1001}, dilations[] = {1, 2, 90};
    EACH(i, 4) EACH(d, 3) EACH(form, 4) {
        check_convolve(lengths[i], dilations[d], form % 2, form / 2);
    }
    // Rows, inputs, nodes and stored columns.
    const int64_t shapes[][4] = {{1, 1, 1, 0}, {7, 3, 64, 1}, {29, 17, 67, 70}, {101, 2, 15, 2}};
    for (int64_t g = SIGMOID; g <= CAUCHY; g++) {
        check_activation(g);
        EACH(i, 4) {
            const int64_t *s = shapes[i];
            check_block(draw_block(g, s[0], s[1], s[2], s[3], (int)((g + i) % 2)));
        }
    }
    check_block(draw_block(SIGMOID, 13, 2, 531, 3, 1));
    check_block(draw_block(SIGMOID, 50, 0, 0, 83, 0));
    for (int64_t n_rows = 2 * RUN_WORDS; n_rows <= 4 * RUN_WORDS; n_rows *= 2) {
        struct block extreme = draw_block(SIGMOID, n_rows, 0, 0, 5, 0);  // the largest sums
        EACH(i, n_rows * 5) ((float *)extreme.stored)[i] = i % 5 < 2 ? -0.7f : 0.3f;
        check_block(extreme);
    }
    printf("%d checks, %d failures\n", n_checks, n_failures);
    return n_failures > 0;
}

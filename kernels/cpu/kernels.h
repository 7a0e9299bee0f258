// The CPU kernels and their contracts. gpuelm/backend/cpu/library.py declares the same.
//
// Matrices are row-major float32, with strides in entries, at any alignment. No kernel allocates
// memory, starts a thread or keeps state. A row's result does not depend on the rows around it,
// except in `pack`.
#pragma once

#include "vectors.h"

// Node j is g([z, 1] · column j), or if g is radial g([z, ‖z‖², 1] · column j). The columns come
// in panels, (size / PANEL rounded up, depth, PANEL), where depth counts the 1 and the ‖z‖².
struct nodes {
    const float *panels;
    int64_t n_inputs, size, activation;
};

// The matrix [nodes(z) - shift | stored], each row times its root. Kernels compute the nodes'
// outputs as they need them. Either part may have no columns, and `shift` and `root` may be null.
struct block {
    struct nodes nodes;
    const float *z, *shift, *stored, *root;
    int64_t n_rows, z_stride, n_stored, stored_stride;
};

// The rows of a block that `sweep` and `sketch` hold at a time.
enum { STRIP = 24 };

// PANEL, which differs between the variants.
EXPORT int64_t panel_width(void);

// Whether this processor runs the named variant. It is safe to call only in the baseline.
EXPORT int64_t supports(const char *variant);

// out <- block
EXPORT void features(const struct block *block, float *out, int64_t stride);

// out <- g(x) - shift, for matrices of shape (n_rows, width), which may be one and the same.
// `shift` may be null. In float64, g is SIGMOID, TANH or RBF.
EXPORT void activate(int64_t g, const float *x, int64_t n_rows, int64_t width, int64_t x_stride,
                     const float *shift, float *out, int64_t stride);
EXPORT void activate_doubles(int64_t g, const double *x, int64_t n_rows, int64_t width,
                             int64_t x_stride, const double *shift, double *out, int64_t stride);

// out <- nodes(z) coefᵀ, for contiguous z (n_rows, n_inputs), coef (n_outputs, size) and
// out (n_rows, n_outputs).
EXPORT void predict(const struct nodes *nodes, const float *z, int64_t n_rows, const float *coef,
                    int64_t n_outputs, float *out);

// U <- mask * (U + V blockᵀ), and then total += U block. V and total are (count, width) and
// contiguous. U and the mask, which may be null, are (count, n_rows). `room` holds
// STRIP rows of the block.
EXPORT void sweep(const struct block *block, const float *V, int64_t count, float *U,
                  int64_t stride, const float *mask, int64_t mask_stride, double *total, float *room);

// S[buckets[i]] += signs[i] * block[i], for each row i. `room` is as in `sweep`.
EXPORT void sketch(const struct block *block, const int64_t *buckets, const float *signs, float *S,
                   int64_t stride, float *room);

// The rows that `pack` takes at a time fill this many words of a column.
enum { RUN_WORDS = 256 };

// A block of at most RUN_WORDS * 32 / bits rows, rounded to integers of 8 or 16 bits. Each word
// holds consecutive rows of a column. Column j of the block is about units[j] times its integers.
// `integers` is (panels, n_words, PANEL). The other arrays have PANEL entries for each panel: a
// column's unit, the sum of its squared rounding errors, and the sum of its integers.
struct packed {
    uint32_t *integers;
    float *units, *errors;
    int32_t *sums;
    int64_t n_words, width, bits;
};

// Round the panels of the block from `first` up to `last`. A column that holds NaN or infinity, or
// whose squares overflow, gets the unit NaN. `room` holds one panel of the rows of `n_words`.
EXPORT void pack(const struct block *block, const struct packed *packed, int64_t first,
                 int64_t last, float *room);

// G += PᵀP for the rounded block P, in the lower triangle of the rows of G that belong to the
// panels from `first` up to `last`. Some entries above the diagonal get their sums too.
EXPORT void gram(const struct packed *packed, int64_t first, int64_t last, float *G, int64_t stride);

// The arrays of Filters in gpuelm/backend/filters.py, which says what they mean.
enum { BANK = 16, TAPS = 9, THRESHOLDS = 2, MIXED = 3, BANK_NODES = 3 * THRESHOLDS * BANK };
struct filters {
    const float *taps, *thresholds, *mix, *scale;
    const int64_t *channels, *dilations, *differences, *are_padded;
    int64_t n_channels, size;
};

// out <- nodes - shift, in the columns of the banks from `first_bank` up to `last_bank`. Row i of
// Z holds lengths[i] times, from 1 to 2³¹ - 1. `room` holds TAPS times the longest, and one more.
EXPORT void convolve(const struct filters *filters, int64_t first_bank, int64_t last_bank,
                     const float *Z, int64_t n_rows, int64_t z_stride, const int64_t *lengths,
                     const float *shift, float *out, int64_t stride, float *room);

// Not exported: write `n_rows` rows of the block from `row` on, and `width` columns from `column`
// on, which is a multiple of PANEL.
void fill(const struct block *block, int64_t row, int64_t n_rows, int64_t column, int64_t width,
          float *out, int64_t stride);

// Not exported: out[i * row_step + k * vector_step] += A[i] · V[k], over `width` entries.
void add_products(const float *A, int64_t n_rows, int64_t a_stride, const float *V, int64_t count,
                  int64_t v_stride, int64_t width, float *out, int64_t row_step,
                  int64_t vector_step);

INLINE int64_t width_of(const struct block *block) { return block->nodes.size + block->n_stored; }

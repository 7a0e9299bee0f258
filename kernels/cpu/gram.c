// Gram matrices from integers. Each run of rows is rounded with a unit for each of its columns.
// The products of a run add up exactly in 32 bits, and only then are added to G in float32.
#include "kernels.h"

// By the Cauchy-Schwarz inequality, columns of at most this length have a dot product below 2³¹.
// It leaves room for rounding, which lengthens a column by at most sqrt(rows) / 2.
#define LONGEST_COLUMN 46300.0f
// A column's squares must not underflow, so one with smaller entries is given this unit.
#define LEAST_UNIT 1e-22f

// The rows of a tile of G. They divide PANEL.
enum { HEIGHT = 4 };
// So many columns of a run stay in the second-level cache while the others pass by.
enum { COLUMNS_IN_CACHE = 192 };

// The least unit for each of LANES columns of x, (n_rows, PANEL), at which neither an integer nor a
// sum of their products overflows. It divides the largest entry, so a constant column stays exact.
INLINE floats unit_of(const float *x, int64_t n_rows, const int bits) {
    floats largest = {0}, squares = {0};
    for (int64_t i = 0; i < n_rows; i++) {
        floats entry = load(x + i * PANEL, LANES);
        largest = at_least(largest, absolute(entry));
        squares += entry * entry;
    }
    floats steps = largest / square_root(squares) * LONGEST_COLUMN;
    floats most = splat((float)((1 << (bits - 1)) - 1));
    steps = where(steps < most, (steps - 0.5f + ROUNDER) - ROUNDER, most);  // rounded down
    return where(squares < INFINITY, at_least(largest / steps, splat(LEAST_UNIT)), splat(NAN));
}

INLINE void pack_panel(const float *x, const struct packed *packed, int64_t column, const int bits) {
    const int per_word = 32 / bits;
    uint32_t *out = packed->integers + column * packed->n_words;
    for (int lane = 0; lane < PANEL; lane += LANES) {
        floats unit = unit_of(x + lane, packed->n_words * per_word, bits), inverse = 1 / unit;
        floats errors = {0};
        words sum = {0};
        for (int64_t k = 0; k < packed->n_words; k++) {
            words word = {0};
            UNROLLED(i, per_word) {
                floats entry = load(x + (k * per_word + i) * PANEL + lane, LANES) * inverse;
                floats rounded = entry + ROUNDER, error = entry - (rounded - ROUNDER);
                words integer = (words)rounded - (words)splat(ROUNDER);
                errors += error * error;
                word |= (integer & ((1u << bits) - 1)) << (bits * i);
                sum += integer;
            }
            memcpy(out + k * PANEL + lane, &word, sizeof word);
        }
        store(packed->units + column + lane, unit, LANES);
        store(packed->errors + column + lane, errors * unit * unit, LANES);
        memcpy(packed->sums + column + lane, &sum, sizeof sum);
    }
}

void pack(const struct block *block, const struct packed *packed, int64_t first, int64_t last,
          float *x) {
    const int64_t n_padded = packed->n_words * 32 / packed->bits;
    for (int64_t column = first * PANEL; column < last * PANEL; column += PANEL) {
        const int64_t width = least(packed->width - column, PANEL);
        const int64_t n_whole = width < PANEL ? 0 : block->n_rows;
        memset(x + n_whole * PANEL, 0, (size_t)(n_padded - n_whole) * PANEL * sizeof(float));
        fill(block, 0, block->n_rows, column, width, x, PANEL);
        if (packed->bits == 8)
            pack_panel(x, packed, column, 8);
        else
            pack_panel(x, packed, column, 16);
    }
}

// Add to HEIGHT rows of G from `row` on, in one panel of columns. `left` holds the integers of
// those rows, (n_words, HEIGHT).
INLINE void add_tile(const struct packed *packed, const uint32_t *left, int64_t row, int64_t column,
                     float *G, int64_t stride, const int bits) {
    const int64_t n_words = packed->n_words, height = least(packed->width - row, HEIGHT);
    const uint32_t *right = packed->integers + column * n_words;
    for (int64_t i = 0; i < height; i++) __builtin_prefetch(G + (row + i) * stride + column);

    words sums[HEIGHT][VECTORS] = {0}, b[VECTORS];
#pragma GCC unroll 4
    for (int64_t k = 0; k < n_words; k++) {
        UNROLLED(v, VECTORS) memcpy(&b[v], right + k * PANEL + v * LANES, sizeof b[v]);
        UNROLLED(i, HEIGHT) {
            words a = left[k * HEIGHT + i] + (words){0};
            UNROLLED(v, VECTORS) sums[i][v] = add_dots(sums[i][v], a, b[v], bits);
        }
    }

    UNROLLED(v, VECTORS) {
        const int64_t j = column + v * LANES, count = packed->width - j;
        floats units = load(packed->units + j, LANES);
        words offset;
        memcpy(&offset, packed->sums + j, sizeof offset);
        offset *= (uint32_t)(bits == 8 ? BYTE_OFFSET : 0);
        UNROLLED(i, HEIGHT) {
            if (i >= height || count <= 0) continue;
            floats product = __builtin_convertvector((integers)(sums[i][v] - offset), floats);
            float *entries = G + (row + i) * stride + j;
            store(entries, load(entries, count) + product * units * packed->units[row + i], count);
        }
    }
}

INLINE void add_rows(const struct packed *packed, int64_t first_row, int64_t last_row, float *G,
                     int64_t stride, const int bits) {
    const uint32_t offset = bits == 8 ? BYTE_OFFSET * 0x01010101u : 0;
    uint32_t left[RUN_WORDS * HEIGHT];
    for (int64_t start = 0; start < last_row; start += COLUMNS_IN_CACHE) {
        for (int64_t row = first_row > start ? first_row : start; row < last_row; row += HEIGHT) {
            const int64_t lane = row % PANEL, stop = least(start + COLUMNS_IN_CACHE, row + HEIGHT);
            const uint32_t *source = packed->integers + (row - lane) * packed->n_words + lane;
            for (int64_t k = 0; k < packed->n_words; k++)
                UNROLLED(i, HEIGHT) left[k * HEIGHT + i] = source[k * PANEL + i] ^ offset;
            for (int64_t column = start; column < stop; column += PANEL)
                add_tile(packed, left, row, column, G, stride, bits);
        }
    }
}

void gram(const struct packed *packed, int64_t first, int64_t last, float *G, int64_t stride) {
    const int64_t last_row = least(last * PANEL, packed->width);
    if (packed->bits == 8)
        add_rows(packed, first * PANEL, last_row, G, stride, 8);
    else
        add_rows(packed, first * PANEL, last_row, G, stride, 16);
}

// Passes over a block that use each strip of its rows while that is in cache.
#include "kernels.h"

// A product keeps HEIGHT × GROUP sums in registers: for GROUP vectors, and HEIGHT rows or vectors
// of columns.
enum { HEIGHT = 4, GROUP = 3 };

INLINE void add_terms(floats sums[HEIGHT][GROUP], const float *A, const int height,
                      int64_t a_stride, const float *V, const int count, int64_t v_stride,
                      int64_t lanes) {
    floats v[GROUP];
    UNROLLED(k, count) v[k] = load(V + k * v_stride, lanes);
    UNROLLED(i, height) {
        floats a = load(A + i * a_stride, lanes);
        UNROLLED(k, count) sums[i][k] += a * v[k];
    }
}

INLINE void add_product_tile(const float *A, const int height, int64_t a_stride, const float *V,
                             const int count, int64_t v_stride, int64_t width, float *out,
                             int64_t row_step, int64_t vector_step) {
    floats sums[HEIGHT][GROUP] = {0};
    int64_t j = 0;
    for (; j + LANES <= width; j += LANES)
        add_terms(sums, A + j, height, a_stride, V + j, count, v_stride, LANES);
    if (j < width) add_terms(sums, A + j, height, a_stride, V + j, count, v_stride, width - j);
    UNROLLED(i, height) UNROLLED(k, count)
        out[i * row_step + k * vector_step] += sum_lanes(sums[i][k]);
}

INLINE void add_group(const float *A, int64_t n_rows, int64_t a_stride, const float *V,
                      const int count, int64_t v_stride, int64_t width, float *out,
                      int64_t row_step, int64_t vector_step) {
    int64_t i = 0;
    for (; i + HEIGHT <= n_rows; i += HEIGHT)
        add_product_tile(A + i * a_stride, HEIGHT, a_stride, V, count, v_stride, width,
                         out + i * row_step, row_step, vector_step);
    for (; i < n_rows; i++)
        add_product_tile(A + i * a_stride, 1, a_stride, V, count, v_stride, width,
                         out + i * row_step, row_step, vector_step);
}

void add_products(const float *A, int64_t n_rows, int64_t a_stride, const float *V, int64_t count,
                  int64_t v_stride, int64_t width, float *out, int64_t row_step,
                  int64_t vector_step) {
    int64_t k = 0;
    for (; k + GROUP <= count; k += GROUP)
        add_group(A, n_rows, a_stride, V + k * v_stride, GROUP, v_stride, width,
                  out + k * vector_step, row_step, vector_step);
    for (; k < count; k++)
        add_group(A, n_rows, a_stride, V + k * v_stride, 1, v_stride, width, out + k * vector_step,
                  row_step, vector_step);
}

// total[k] += U[k] A, for `n_vectors` vectors of A's columns, which have `lanes` entries each.
INLINE void add_transposed_tile(const float *A, int64_t n_rows, int64_t a_stride,
                                const int n_vectors, int64_t lanes, const float *U, const int count,
                                int64_t u_stride, double *total, int64_t width) {
    floats sums[HEIGHT][GROUP] = {0};
    for (int64_t i = 0; i < n_rows; i++) {
        UNROLLED(v, n_vectors) {
            floats a = load(A + i * a_stride + v * LANES, lanes);
            UNROLLED(k, count) sums[v][k] += U[k * u_stride + i] * a;
        }
    }
    float entries[GROUP][HEIGHT * LANES];
    UNROLLED(k, count) UNROLLED(v, n_vectors) store(entries[k] + v * LANES, sums[v][k], LANES);
    for (int k = 0; k < count; k++)
        for (int64_t j = 0; j < n_vectors * lanes; j++) total[k * width + j] += entries[k][j];
}

INLINE void add_transposed(const float *A, int64_t n_rows, int64_t a_stride, const float *U,
                           const int count, int64_t u_stride, double *total, int64_t width) {
    int64_t j = 0;
    for (; j + HEIGHT * LANES <= width; j += HEIGHT * LANES)
        add_transposed_tile(A + j, n_rows, a_stride, HEIGHT, LANES, U, count, u_stride, total + j,
                            width);
    for (; j < width; j += LANES)
        add_transposed_tile(A + j, n_rows, a_stride, 1, least(width - j, LANES), U, count, u_stride,
                            total + j, width);
}

struct strip {
    const float *rows;
    int64_t height, stride;
};

// The block's next rows from `first` on: where they lie if they are stored, or else in `room`.
static struct strip strip_at(const struct block *block, int64_t first, float *room) {
    const int64_t height = least(block->n_rows - first, STRIP), width = width_of(block);
    if (!block->nodes.size && !block->root)
        return (struct strip){block->stored + first * block->stored_stride, height,
                              block->stored_stride};
    fill(block, first, height, 0, width, room, width);
    return (struct strip){room, height, width};
}

void sweep(const struct block *block, const float *V, int64_t count, float *U, int64_t stride,
           const float *mask, int64_t mask_stride, double *total, float *room) {
    const int64_t width = width_of(block);
    for (int64_t first = 0; first < block->n_rows; first += STRIP) {
        const struct strip A = strip_at(block, first, room);
        float *u = U + first;
        add_products(A.rows, A.height, A.stride, V, count, width, width, u, 1, stride);
        for (int64_t k = 0; mask && k < count; k++)
            for (int64_t i = 0; i < A.height; i++)
                u[k * stride + i] *= mask[k * mask_stride + first + i];
        int64_t k = 0;
        for (; k + GROUP <= count; k += GROUP)
            add_transposed(A.rows, A.height, A.stride, u + k * stride, GROUP, stride,
                           total + k * width, width);
        for (; k < count; k++)
            add_transposed(A.rows, A.height, A.stride, u + k * stride, 1, stride, total + k * width,
                           width);
    }
}

void sketch(const struct block *block, const int64_t *buckets, const float *signs, float *S,
            int64_t stride, float *room) {
    const int64_t width = width_of(block);
    for (int64_t first = 0; first < block->n_rows; first += STRIP) {
        const struct strip A = strip_at(block, first, room);
        for (int64_t i = 0; i < A.height; i++) {
            const float *row = A.rows + i * A.stride, sign = signs[first + i];
            float *bucket = S + buckets[first + i] * stride;
            for (int64_t j = 0; j < width; j++) bucket[j] += sign * row[j];
        }
    }
}

// The nodes' outputs. A tile's product stays in registers until its activation.
#include "activations.h"
#include "kernels.h"

// So many rows of z stay in cache while all the panels pass by.
enum { ROWS_IN_CACHE = 4 * STRIP };

// The outputs of one panel of nodes, from `column` on, for `height` rows of z.
INLINE void fill_tile(const struct block *block, const float *z, const float *squares,
                      const int height, int64_t column, int64_t width, float *out, int64_t stride) {
    const int64_t n_inputs = block->nodes.n_inputs, g = block->nodes.activation;
    const int64_t depth = n_inputs + is_radial(g) + 1, z_stride = block->z_stride;
    const float *panel = block->nodes.panels + column * depth;
    floats x[TILE_ROWS][VECTORS], w[VECTORS], tile[TILE_ROWS * VECTORS];

    UNROLLED(v, VECTORS) w[v] = load(panel + (depth - 1) * PANEL + v * LANES, LANES);
    UNROLLED(i, height) UNROLLED(v, VECTORS) x[i][v] = w[v];
    for (int64_t k = 0; k < n_inputs; k++) {
        UNROLLED(v, VECTORS) w[v] = load(panel + k * PANEL + v * LANES, LANES);
        UNROLLED(i, height) UNROLLED(v, VECTORS) x[i][v] += z[i * z_stride + k] * w[v];
    }
    if (is_radial(g)) {
        UNROLLED(v, VECTORS) w[v] = load(panel + n_inputs * PANEL + v * LANES, LANES);
        UNROLLED(i, height) UNROLLED(v, VECTORS) x[i][v] += squares[i] * w[v];
    }
    UNROLLED(i, height) UNROLLED(v, VECTORS) tile[i * VECTORS + v] = x[i][v];
    apply(g, tile, height * VECTORS);

    if (block->shift) {
        UNROLLED(v, VECTORS) {
            if (v * LANES >= width) break;
            floats shift = load(block->shift + column + v * LANES, width - v * LANES);
            UNROLLED(i, height) tile[i * VECTORS + v] -= shift;
        }
    }
    if (width >= PANEL) {
        UNROLLED(i, height) UNROLLED(v, VECTORS)
            store(out + i * stride + v * LANES, tile[i * VECTORS + v], LANES);
    } else {
        for (int i = 0; i < height; i++)
            memcpy(out + i * stride, tile + i * VECTORS, (size_t)width * sizeof(float));
    }
}

static float squared_norm(const float *z, int64_t count) {
    floats sum = {0};
    for (int64_t k = 0; k < count; k += LANES) {
        floats part = load(z + k, count - k);
        sum += part * part;
    }
    return sum_lanes(sum);
}

// `fill` for columns of nodes, and at most ROWS_IN_CACHE rows.
__attribute__((noinline)) static void fill_nodes(const struct block *block, int64_t row, int64_t n_rows, int64_t column,
                       int64_t width, float *out, int64_t stride) {
    const int64_t z_stride = block->z_stride;
    const float *z = block->z + row * z_stride;
    float squares[ROWS_IN_CACHE];
    for (int64_t i = 0; is_radial(block->nodes.activation) && i < n_rows; i++)
        squares[i] = squared_norm(z + i * z_stride, block->nodes.n_inputs);
    for (int64_t j = 0; j < width; j += PANEL) {
        int64_t i = 0;
        for (; i + TILE_ROWS <= n_rows; i += TILE_ROWS)
            fill_tile(block, z + i * z_stride, squares + i, TILE_ROWS, column + j, width - j,
                      out + i * stride + j, stride);
        for (; i < n_rows; i++)
            fill_tile(block, z + i * z_stride, squares + i, 1, column + j, width - j,
                      out + i * stride + j, stride);
    }
}

void fill(const struct block *block, int64_t row, int64_t n_rows, int64_t column, int64_t width,
          float *out, int64_t stride) {
    const int64_t size = block->nodes.size;
    const int64_t n_computed = column < size ? least(width, size - column) : 0;
    for (int64_t i = 0; n_computed && i < n_rows; i += ROWS_IN_CACHE)
        fill_nodes(block, row + i, least(n_rows - i, ROWS_IN_CACHE), column, n_computed,
                   out + i * stride, stride);
    for (int64_t i = 0; n_computed < width && i < n_rows; i++) {
        const float *stored = block->stored + (row + i) * block->stored_stride;
        for (int64_t j = n_computed; j < width; j += LANES)
            store(out + i * stride + j, load(stored + (column + j - size), width - j), width - j);
    }
    for (int64_t i = 0; block->root && i < n_rows; i++) {
        float *entries = out + i * stride, root = block->root[row + i];
        for (int64_t j = 0; j < width; j += LANES)
            store(entries + j, root * load(entries + j, width - j), width - j);
    }
}

void features(const struct block *block, float *out, int64_t stride) {
    // Few rows at a time, since the processor prefetches only so many streams of writes.
    for (int64_t i = 0; i < block->n_rows; i += 2 * TILE_ROWS)
        fill(block, i, least(block->n_rows - i, 2 * TILE_ROWS), 0, width_of(block),
             out + i * stride, stride);
}

void activate(int64_t g, const float *x, int64_t n_rows, int64_t width, int64_t x_stride,
              const float *shift, float *out, int64_t stride) {
    enum { COUNT = 4 };
    for (int64_t i = 0; i < n_rows; i++, x += x_stride, out += stride) {
        for (int64_t first = 0; first < width; first += COUNT * LANES) {
            floats tile[COUNT] = {0};
            UNROLLED(v, COUNT) {
                const int64_t j = first + v * LANES;
                if (j < width) tile[v] = load(x + j, width - j);
            }
            apply(g, tile, COUNT);
            UNROLLED(v, COUNT) {
                const int64_t j = first + v * LANES;
                if (j >= width) break;
                store(out + j, shift ? tile[v] - load(shift + j, width - j) : tile[v], width - j);
            }
        }
    }
}

void predict(const struct nodes *nodes, const float *z, int64_t n_rows, const float *coef,
             int64_t n_outputs, float *out) {
    // A stride that is a power of two would crowd the rows into a few sets of the cache.
    enum { HEIGHT = 2 * TILE_ROWS, WIDTH = 512, STRIDE = WIDTH + 16 };
    _Alignas(64) float H[HEIGHT * STRIDE];
    const struct block block = {.nodes = *nodes, .z = z, .z_stride = nodes->n_inputs};
    memset(out, 0, (size_t)(n_rows * n_outputs) * sizeof(float));
    for (int64_t i = 0; i < n_rows; i += HEIGHT) {
        for (int64_t j = 0; j < nodes->size; j += WIDTH) {
            const int64_t height = least(n_rows - i, HEIGHT), width = least(nodes->size - j, WIDTH);
            fill(&block, i, height, j, width, H, STRIDE);
            add_products(H, height, STRIDE, coef + j, n_outputs, nodes->size, width,
                         out + i * n_outputs, n_outputs, 1);
        }
    }
}

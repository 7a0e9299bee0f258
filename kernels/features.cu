// Blocks of the hidden matrix.
#include "common.cuh"
#include "nodes.cuh"

// Where the matrix ends inside a thread's THREAD_ROWS rows, the surplus ones repeat the last row,
// down to its store. A test for each row would put each activation behind a branch of its own, and
// they could not overlap.

// out[i, j] <- node_j(Z[i]) - shift[j], for narrow inputs. out is never read.
//
// Z is (n_rows, n_features) and W (n_features, n_nodes), C-ordered; rows of out are out_stride
// apart; shift may be null. Launch THREADS threads on a grid of (any, tiles of nodes): x strides
// over tiles of rows.
template <typename T, Activation G>
__global__ void __launch_bounds__(THREADS, sizeof(T) == 4 ? 3 : 2)
features(T* __restrict__ out, index_t out_stride, const T* __restrict__ Z, const T* __restrict__ W,
         const T* __restrict__ bias, const T* __restrict__ shift, index_t n_rows, int n_features,
         index_t n_nodes) {
    constexpr int N = Pack<T>::size;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const index_t first_node = index_t(blockIdx.y) * N * WARP;
#pragma unroll 1
    for (index_t first_row = index_t(blockIdx.x) * TILE_ROWS; first_row < n_rows;
         first_row += index_t(gridDim.x) * TILE_ROWS) {
        T x[THREAD_ROWS][N];
        tile_inputs<G>(x, Z, W, first_row, first_node, n_rows, n_features, n_nodes);
        const index_t row = first_row + warp * THREAD_ROWS;
        if (row >= n_rows) continue;
        const int last = int(smaller<index_t>(THREAD_ROWS, n_rows - row)) - 1;
#pragma unroll
        for (int c = 0; c < N; ++c) {
            const index_t node = first_node + lane + c * WARP;
            if (node >= n_nodes) continue;
            const T constant = node_constant<G>(bias[node]), offset = shift ? shift[node] : 0;
            T* target = out + row * out_stride + node;
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; ++r) {
                const T h = node_output<G>(x[r][c], constant) - offset;
                *target = h;
                if (r < last) target += out_stride;
            }
        }
    }
}

// out[i, j] <- node_j's output from the product P[i, j] = Z[i] · W[:, j], less shift[j]: the
// epilogue of a cuBLAS product. P is `products`, (n_rows, n_nodes) and C-ordered, or out itself
// where that is null.
//
// Radial nodes need the squared norms of the rows of Z and of the centres; other nodes read
// neither. shift may be null. Launch THREADS threads on a grid of (any, groups of THREADS nodes): x
// strides over groups of THREAD_ROWS rows.
template <typename T, Activation G>
__global__ void __launch_bounds__(THREADS, 3)
activate(T* out, index_t out_stride, const T* products, const T* __restrict__ bias,
         const T* __restrict__ shift, const T* __restrict__ row_squares,
         const T* __restrict__ node_squares, index_t n_rows, index_t n_nodes) {
    const T* source = products ? products : out;
    const index_t source_stride = products ? n_nodes : out_stride;
    const index_t node = index_t(blockIdx.y) * THREADS + threadIdx.x;
    if (node >= n_nodes) return;
    const T constant = node_constant<G>(bias[node]), offset = shift ? shift[node] : 0;
    const T node_square = IS_RADIAL<G> ? node_squares[node] : 0;
#pragma unroll 1
    for (index_t row = index_t(blockIdx.x) * THREAD_ROWS; row < n_rows;
         row += index_t(gridDim.x) * THREAD_ROWS) {
        const int last = int(smaller<index_t>(THREAD_ROWS, n_rows - row)) - 1;
        T x[THREAD_ROWS];  // all loads come first, since the stores may alias them
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; ++r) {
            const index_t i = row + smaller(r, last);
            x[r] = source[i * source_stride + node];
            if (IS_RADIAL<G>) x[r] = positive_part(row_squares[i] - 2 * x[r] + node_square);
        }
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; ++r) {
            const index_t i = row + smaller(r, last);
            out[i * out_stride + node] = node_output<G>(x[r], constant) - offset;
        }
    }
}

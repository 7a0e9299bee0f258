// Blocks of the hidden matrix in float16, for tensor cores. The arithmetic is in float32.
//
// Both kernels set out[i, j] <- (node_j(Z[i]) - shift[j]) scale[j] root[i], rounded to nearest. A
// value that float16 cannot hold becomes infinite. shift and root may be null.
//
// Rows of out are out_stride apart, which is a multiple of HALVES, and out lies `lead` entries past
// a multiple of 16 bytes. Tiles start `lead` nodes early, so that a lane's HALVES adjacent nodes
// make one aligned store, and a warp's make 512 contiguous bytes. Launch THREADS threads on a grid
// of (any, groups of THREADS among lead + n_nodes): x strides over tiles of rows.
#include <cuda_fp16.h>
#include "common.cuh"
#include "nodes.cuh"

constexpr int HALVES = 8;
constexpr int R = 4;  // rows that a thread finishes at a time: more would spill registers
static_assert(HALVES * WARP == THREADS, "a tile has one node for each thread");

// A number for each node of a tile, in the order in which lanes read them without bank conflicts.
struct NodeTable {
    Pack<float> packs[HALVES / 4][WARP];
};

__device__ __forceinline__ void put_own(NodeTable& table, float value) {
    table.packs[threadIdx.x % HALVES / 4][threadIdx.x / HALVES].at[threadIdx.x % 4] = value;
}

__device__ __forceinline__ float of_node(const NodeTable& table, int c) {
    return table.packs[c / 4][threadIdx.x % WARP].at[c % 4];
}

struct NodeTables {
    NodeTable constant, shift, scale;
};

// Each thread enters one node. The whole block must call this.
template <Activation G>
__device__ __forceinline__ void load_tables(NodeTables& tables, const float* bias,
                                            const float* shift, const float* scale, index_t node) {
    put_own(tables.constant, node_constant<G>(bias[node]));
    put_own(tables.shift, shift ? shift[node] : 0.0f);
    put_own(tables.scale, scale[node]);
    __syncthreads();
}

template <Activation G>
__device__ __forceinline__ float entry(float x, const NodeTables& tables, int c) {
    const float h = node_output<G>(x, of_node(tables.constant, c));
    return (h - of_node(tables.shift, c)) * of_node(tables.scale, c);
}

// Finish and store R rows of a thread's nodes, from (row, node) on. x holds their inputs.
template <Activation G>
__device__ __forceinline__ void store_tile(
    __half* __restrict__ out, index_t out_stride, const float (*x)[HALVES],
    const NodeTables& tables, const float* __restrict__ root, index_t row, index_t node,
    index_t n_rows, index_t n_nodes) {
    const int count = int(smaller<index_t>(R, n_rows - row));
    float factor[R];
#pragma unroll
    for (int r = 0; r < R; ++r) factor[r] = root && r < count ? root[row + r] : 1.0f;

    unsigned words[R][HALVES / 2];
#pragma unroll
    for (int c = 0; c < HALVES; c += 2)
#pragma unroll
        for (int r = 0; r < R; ++r) {
            const __half2 pair = __floats2half2_rn(entry<G>(x[r][c], tables, c) * factor[r],
                                                   entry<G>(x[r][c + 1], tables, c + 1) * factor[r]);
            words[r][c / 2] = reinterpret_cast<const unsigned&>(pair);
        }

    unsigned short* target = reinterpret_cast<unsigned short*>(out) + row * out_stride + node;
    if (node >= 0 && node + HALVES <= n_nodes) {
#pragma unroll
        for (int r = 0; r < R; ++r, target += out_stride)
            if (r < count)
                __stwb(reinterpret_cast<uint4*>(target),  // an assignment would be split in four
                       make_uint4(words[r][0], words[r][1], words[r][2], words[r][3]));
        return;
    }
    // A lane at the matrix's edge shifts its entries out one by one.
#pragma unroll 1
    for (int c = 0; c < HALVES; ++c)
#pragma unroll
        for (int r = 0; r < R; ++r) {
            if (r < count && node + c >= 0 && node + c < n_nodes)
                target[r * out_stride + c] = static_cast<unsigned short>(words[r][0]);
#pragma unroll
            for (int w = 0; w < HALVES / 2; ++w)
                words[r][w] = words[r][w] >> 16 | words[r][(w + 1) % (HALVES / 2)] << 16;
        }
}

// For narrow inputs. Z is (n_rows, n_features) and W (n_features, n_nodes), both C-ordered.
template <Activation G>
__global__ void __launch_bounds__(THREADS, 2)
half_features(__half* __restrict__ out, index_t out_stride, const float* __restrict__ bias,
              const float* __restrict__ shift, const float* __restrict__ scale,
              const float* __restrict__ root, index_t n_rows, index_t n_nodes, int lead,
              const float* __restrict__ Z, const float* __restrict__ W, int n_features) {
    __shared__ NodeTables tables;
    const index_t first_node = index_t(blockIdx.y) * THREADS - lead;
    const index_t own = positive_part(smaller(first_node + threadIdx.x, n_nodes - 1));
    load_tables<G>(tables, bias, shift, scale, own);
#pragma unroll 1
    for (index_t first_row = index_t(blockIdx.x) * TILE_ROWS; first_row < n_rows;
         first_row += index_t(gridDim.x) * TILE_ROWS) {
        float x[THREAD_ROWS][HALVES];
        tile_inputs<G, ADJACENT>(x, Z, W, first_row, first_node, n_rows, n_features, n_nodes);
        const index_t row = first_row + threadIdx.x / WARP * THREAD_ROWS;
        const index_t node = first_node + threadIdx.x % WARP * HALVES;
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; r += R)
            if (row + r < n_rows && node < n_nodes)
                store_tile<G>(out, out_stride, x + r, tables, root, row + r, node, n_rows, n_nodes);
    }
}

// For wide inputs: the epilogue of a cuBLAS product. products[i, lead + j] is Z[i] · W[:, j]. It is
// C-ordered and aligned, and its width, products_stride, is lead + n_nodes rounded up to HALVES.
// Radial nodes need the squared norms of the rows of Z and of the centres.
template <Activation G>
__global__ void __launch_bounds__(THREADS, 2)
half_activate(__half* __restrict__ out, index_t out_stride, const float* __restrict__ bias,
              const float* __restrict__ shift, const float* __restrict__ scale,
              const float* __restrict__ root, index_t n_rows, index_t n_nodes, int lead,
              const float* __restrict__ products, index_t products_stride,
              const float* __restrict__ row_squares, const float* __restrict__ node_squares) {
    __shared__ NodeTables tables;
    __shared__ NodeTable squares;
    const index_t first_node = index_t(blockIdx.y) * THREADS - lead;
    const index_t own = positive_part(smaller(first_node + threadIdx.x, n_nodes - 1));
    if (IS_RADIAL<G>) put_own(squares, node_squares[own]);
    load_tables<G>(tables, bias, shift, scale, own);
    const index_t node = first_node + threadIdx.x % WARP * HALVES;
    if (node >= n_nodes) return;
#pragma unroll 1
    for (index_t row = (index_t(blockIdx.x) * WARPS + threadIdx.x / WARP) * R; row < n_rows;
         row += index_t(gridDim.x) * WARPS * R) {
        float x[R][HALVES];
#pragma unroll
        for (int r = 0; r < R; ++r) {
            const index_t i = smaller(row + r, n_rows - 1);
            const float* source = products + i * products_stride + lead + node;
#pragma unroll
            for (int q = 0; q < HALVES / 4; ++q) {
                const Pack<float> pack = reinterpret_cast<const Pack<float>*>(source)[q];
#pragma unroll
                for (int c = 4 * q; c < 4 * q + 4; ++c) {
                    x[r][c] = pack.at[c % 4];
                    if (IS_RADIAL<G>)
                        x[r][c] = positive_part(row_squares[i] - 2 * x[r][c] + of_node(squares, c));
                }
            }
        }
        store_tile<G>(out, out_stride, x, tables, root, row, node, n_rows, n_nodes);
    }
}

// Prediction that never stores the hidden matrix.
#include "common.cuh"
#include "nodes.cuh"

constexpr int MAX_OUTPUTS = 4;

// out[i, o] <- sum over j of node_j(Z[i]) coef[o, j], for n_outputs <= MAX_OUTPUTS. A block walks
// over all the nodes for its rows, and each tile of H lives in registers only.
//
// out is (n_rows, n_outputs), Z (n_rows, n_features), W (n_features, n_nodes) and coef
// (n_outputs, n_nodes), all C-ordered. Launch THREADS threads on any grid along x, which strides
// over tiles of rows.
template <typename T, Activation G>
__global__ void __launch_bounds__(THREADS, sizeof(T) == 4 ? 2 : 1)
predict(T* __restrict__ out, const T* __restrict__ Z, const T* __restrict__ W,
        const T* __restrict__ bias, const T* __restrict__ coef, index_t n_rows, int n_features,
        index_t n_nodes, int n_outputs) {
    constexpr int N = Pack<T>::size;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (index_t first_row = index_t(blockIdx.x) * TILE_ROWS; first_row < n_rows;
         first_row += index_t(gridDim.x) * TILE_ROWS) {
        T sums[MAX_OUTPUTS][THREAD_ROWS] = {};
        for (index_t first_node = 0; first_node < n_nodes; first_node += N * WARP) {
            T x[THREAD_ROWS][N];
            tile_inputs<G>(x, Z, W, first_row, first_node, n_rows, n_features, n_nodes);
#pragma unroll
            for (int c = 0; c < N; ++c) {
                const index_t node = first_node + lane + c * WARP;
                if (node >= n_nodes) continue;
                const T constant = node_constant<G>(bias[node]);
#pragma unroll
                for (int r = 0; r < THREAD_ROWS; ++r) x[r][c] = node_output<G>(x[r][c], constant);
#pragma unroll
                for (int o = 0; o < MAX_OUTPUTS; ++o) {
                    if (o >= n_outputs) break;
                    const T weight = coef[o * n_nodes + node];
#pragma unroll
                    for (int r = 0; r < THREAD_ROWS; ++r) sums[o][r] += x[r][c] * weight;
                }
            }
        }
        // Lane 4 r + o keeps the total of row r and output o, so a warp stores them at once.
        T mine = 0;
#pragma unroll
        for (int o = 0; o < MAX_OUTPUTS; ++o) {
            if (o >= n_outputs) break;
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; ++r) {
                const T total = warp_sum(sums[o][r]);
                if (lane == r * MAX_OUTPUTS + o) mine = total;
            }
        }
        const index_t row = first_row + warp * THREAD_ROWS + lane / MAX_OUTPUTS;
        const int output = lane % MAX_OUTPUTS;
        if (row < n_rows && output < n_outputs) out[row * n_outputs + output] = mine;
    }
}

// The second stage of every sum that spans blocks.
#include "common.cuh"

// out[k, j] <- sum over p of partial[k, p, j], for k = blockIdx.y, in a fixed order.
//
// partial is (K, n_parts, n_columns) and out (K, n_columns), C-ordered. Lanes run along columns
// and warps share the parts. Launch THREADS threads on a grid of (ceil(n_columns / 32), K).
__global__ void __launch_bounds__(THREADS)
sum_parts(double* __restrict__ out, const double* __restrict__ partial, int n_parts,
          index_t n_columns) {
    __shared__ double of_warp[WARPS][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const index_t k = blockIdx.y, column = index_t(blockIdx.x) * WARP + lane;
    double total = 0;
    if (column < n_columns) {
#pragma unroll 8
        for (int part = warp; part < n_parts; part += WARPS)
            total += partial[(k * n_parts + part) * n_columns + column];
    }
    of_warp[warp][lane] = total;
    __syncthreads();
    if (warp != 0 || column >= n_columns) return;
#pragma unroll
    for (int other = 1; other < WARPS; ++other) total += of_warp[other][lane];
    out[k * n_columns + column] = total;
}

// The sparse sign sketch.
#include "common.cuh"

// S[buckets[i]] += signs[i] * A[i] for every row i of A. The buckets must all differ, which is why
// no atomics are needed.
//
// Rows of S and A are s_stride and a_stride apart. A warp takes a row, with eight loads a lane in
// flight. Launch THREADS threads on any grid along x.
template <typename T>
__global__ void __launch_bounds__(THREADS)
sketch(T* __restrict__ S, index_t s_stride, const T* __restrict__ A, index_t a_stride,
       const index_t* __restrict__ buckets, const T* __restrict__ signs, index_t n_rows,
       index_t n_columns) {
    constexpr int BATCH = 4;
    for (index_t row = index_t(blockIdx.x) * WARPS + threadIdx.x / WARP; row < n_rows;
         row += index_t(gridDim.x) * WARPS) {
        T* target = S + buckets[row] * s_stride;
        const T* source = A + row * a_stride;
        const T sign = signs[row];
#pragma unroll 1
        for (index_t first = threadIdx.x % WARP; first < n_columns; first += BATCH * WARP) {
            T sums[BATCH];
#pragma unroll
            for (int b = 0; b < BATCH; ++b) {
                const index_t j = first + b * WARP < n_columns ? first + b * WARP : first;
                sums[b] = target[j] + sign * source[j];
            }
#pragma unroll
            for (int b = 0; b < BATCH; ++b)
                if (first + b * WARP < n_columns) target[first + b * WARP] = sums[b];
        }
    }
}

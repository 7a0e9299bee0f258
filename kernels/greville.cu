// The rank-one update of a least-squares fit that gains one orthonormal column.
#include "common.cuh"

// In one pass, given t = residual q:
//     residual -= outer(t, q) and leverage += q[:n_rows]²
//     partial[blockIdx.x] <- this block's share of two sums over the first n_rows entries: of
//     residual², and of (residual / max(1 - leverage, epsilon))²
//
// residual has n_outputs rows of `length` >= n_rows entries, residual_stride apart. A zero q, which
// is Greville's dependent branch, changes nothing. Launch THREADS threads on any grid along x.
template <typename T>
__global__ void __launch_bounds__(THREADS)
greville_update(T* __restrict__ residual, index_t residual_stride, T* __restrict__ leverage,
                double* __restrict__ partial, const T* __restrict__ q, const double* __restrict__ t,
                double epsilon, index_t n_outputs, index_t n_rows, index_t length) {
    double training = 0, left_out = 0;
#pragma unroll 1
    for (index_t i = index_t(blockIdx.x) * THREADS + threadIdx.x; i < length;
         i += index_t(gridDim.x) * THREADS) {
        const T entry = q[i], before = i < n_rows ? leverage[i] : 0;
        double square = 0;
#pragma unroll 4
        for (index_t o = 0; o < n_outputs; ++o) {
            const T rest = residual[o * residual_stride + i] - T(t[o]) * entry;
            residual[o * residual_stride + i] = rest;
            square += double(rest) * rest;
        }
        if (i >= n_rows) continue;
        const T raised = before + entry * entry;
        leverage[i] = raised;
        const double slack = 1 - double(raised) < epsilon ? epsilon : 1 - double(raised);
        training += square;
        left_out += square * reciprocal(slack * slack);
    }
    training = block_sum(training);
    left_out = block_sum(left_out);
    if (threadIdx.x == 0) {
        partial[2 * blockIdx.x] = training;
        partial[2 * blockIdx.x + 1] = left_out;
    }
}

// Classical Gram-Schmidt on K bases at once: project, subtract (twice over), then normalize.
//
// Row j of basis k = blockIdx.z starts at basis + k * basis_stride + j * row_stride. `vectors` is
// (K, length), C-ordered. In project and subtract, strides and lengths count packs of N numbers,
// so N > 1 needs every row aligned to a pack. All launch THREADS threads.
#include "common.cuh"

// partial[k, p, j] <- the product of basis row j and vector k over entries [p span, (p + 1) span).
//
// A warp takes one row and one span. Launch a grid of (ceil(count / WARPS), spans, K): blocks that
// need the same span of the vector are then neighbours.
template <typename T, int N>
__global__ void __launch_bounds__(THREADS)
project(double* __restrict__ partial, const T* __restrict__ basis, index_t basis_stride,
        index_t row_stride, const T* __restrict__ vectors, index_t count, index_t length,
        index_t span) {
    const int lane = threadIdx.x % WARP;
    const index_t k = blockIdx.z, j = index_t(blockIdx.x) * WARPS + threadIdx.x / WARP;
    if (j >= count) return;
    const auto* row = reinterpret_cast<const Pack<T, N>*>(basis) + k * basis_stride + j * row_stride;
    const auto* vector = reinterpret_cast<const Pack<T, N>*>(vectors) + k * length;
    const index_t start = blockIdx.y * span, stop = smaller(start + span, length);
    T dot = 0;
#pragma unroll 4
    for (index_t i = start + lane; i < stop; i += WARP) {
        const Pack<T, N> b = row[i], v = vector[i];
#pragma unroll
        for (int e = 0; e < N; ++e) dot += b.at[e] * v.at[e];
    }
    const double total = warp_sum(double(dot));
    if (lane == 0) partial[(k * gridDim.y + blockIdx.y) * count + j] = total;
}

// vectors[k] -= sum over j < count of projections[k, j] * basis row j, and
// squares[k, blockIdx.x] <- this block's share of the squared norm of the result.
//
// Lanes run along the vector and warps share the rows, so that a short vector still fills many
// blocks. Launch a grid of (any, 1, K).
template <typename T, int N>
__global__ void __launch_bounds__(THREADS)
subtract(T* __restrict__ vectors, double* __restrict__ squares, const T* __restrict__ basis,
         index_t basis_stride, index_t row_stride, const double* __restrict__ projections,
         index_t count, index_t length) {
    __shared__ Pack<T, N> of_warp[WARPS][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const index_t k = blockIdx.z;
    const auto* rows = reinterpret_cast<const Pack<T, N>*>(basis) + k * basis_stride;
    auto* vector = reinterpret_cast<Pack<T, N>*>(vectors) + k * length;
    double square = 0;
    for (index_t start = index_t(blockIdx.x) * WARP; start < length;
         start += index_t(gridDim.x) * WARP) {
        const index_t i = start + lane;
        Pack<T, N> sum = {};
        if (i < length) {
#pragma unroll 4
            for (index_t j = warp; j < count; j += WARPS) {
                const Pack<T, N> b = rows[j * row_stride + i];
                const T weight = T(projections[k * count + j]);
#pragma unroll
                for (int e = 0; e < N; ++e) sum.at[e] += weight * b.at[e];
            }
        }
        __syncthreads();  // warp 0 may still be reading the previous sums
        of_warp[warp][lane] = sum;
        __syncthreads();
        if (warp != 0 || i >= length) continue;
        Pack<T, N> v = vector[i];
#pragma unroll
        for (int other = 1; other < WARPS; ++other) {
            const Pack<T, N> share = of_warp[other][lane];
#pragma unroll
            for (int e = 0; e < N; ++e) sum.at[e] += share.at[e];
        }
#pragma unroll
        for (int e = 0; e < N; ++e) {
            v.at[e] -= sum.at[e];
            square += double(v.at[e]) * v.at[e];
        }
        vector[i] = v;
    }
    if (warp != 0) return;
    square = warp_sum(square);
    if (lane == 0) squares[k * gridDim.x + blockIdx.x] = square;
}

// With s = sqrt(sum of squares[k, :n_parts]):
//     row k of out <- vectors[k] / s and norms[k] <- s, or zeros unless s > floor[k]
//     totals[k] <- projections[0, k] + projections[1, k], each of `count` numbers
//
// Rows of out are out_stride apart. Every block sums the parts for itself, in the same order, so
// all take the same branch. Launch a grid of (any, 1, K).
template <typename T>
__global__ void __launch_bounds__(THREADS)
normalize(T* __restrict__ out, index_t out_stride, T* __restrict__ norms, T* __restrict__ totals,
          const T* __restrict__ vectors, const double* __restrict__ squares, int n_parts,
          const double* __restrict__ projections, const T* __restrict__ floor, index_t count,
          index_t length) {
    const index_t k = blockIdx.z, thread = index_t(blockIdx.x) * THREADS + threadIdx.x;
    const index_t threads = index_t(gridDim.x) * THREADS;
    double square = 0;
    for (int part = threadIdx.x; part < n_parts; part += THREADS)
        square += squares[k * n_parts + part];
    const double norm = sqrt(block_sum(square));
    const bool alive = T(norm) > floor[k];
    const T inverse = alive ? T(reciprocal(norm)) : 0;
    if (thread == 0) norms[k] = alive ? T(norm) : 0;
#pragma unroll 1
    for (index_t j = thread; j < count; j += threads)
        totals[k * count + j] =
            T(projections[k * count + j] + projections[(gridDim.z + k) * count + j]);
#pragma unroll 1
    for (index_t i = thread; i < length; i += threads)
        out[k * out_stride + i] = vectors[k * length + i] * inverse;
}

// A step of Golub-Kahan bidiagonalization.
#include "common.cuh"

constexpr int SWEEP_THREADS = 512;

// For recurrence k = blockIdx.x, reading each entry of A once:
//     U[k] <- mask[k] * (A V[k] - scale[k] U[k])
//     partial[k, blockIdx.y] <- this block's share of (Aᵀ U[k], ‖U[k]‖²), n_columns + 1 numbers
//
// A block holds whole rows in registers, COLUMNS entries a thread: it forms their products with v,
// sums those across the block, and adds the same registers into Aᵀu. Blocks that differ only in k
// are neighbours in the grid and walk the same rows, so they can share them in the L2 cache.
// Loads are scalar and coalesced, because A's width is rarely a multiple of four; each thread has
// 128 bytes of them in flight.
//
// V is (K, n_columns), C-ordered. Rows of A, U and mask are a_stride, u_stride and mask_stride
// apart, and mask may be null. Launch a grid of (K, any) and a whole number of warps, at most
// SWEEP_THREADS threads, with threads * COLUMNS >= n_columns.
template <typename T, int COLUMNS>
__global__ void __launch_bounds__(SWEEP_THREADS, 1)
sweep(double* __restrict__ partial, T* __restrict__ U, index_t u_stride, const T* __restrict__ A,
      index_t a_stride, const T* __restrict__ V, const T* __restrict__ scale,
      const T* __restrict__ mask, index_t mask_stride, index_t n_rows, int n_columns) {
    constexpr int ROWS = 128 / (COLUMNS * sizeof(T));
    // Iterations use the two halves in turn, so one barrier each is enough.
    __shared__ Pack<T, ROWS> of_warp[2][SWEEP_THREADS / WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const index_t k = blockIdx.x;
    const int first = warp * WARP * COLUMNS + lane;  // this thread's columns: first + 32 c
    const int left = n_columns - first;
    U += k * u_stride;
    if (mask) mask += k * mask_stride;

    T v[COLUMNS], sums[COLUMNS] = {};
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
        v[c] = c * WARP < left ? V[k * n_columns + first + c * WARP] : 0;
    const T factor = scale[k];
    double squares = 0;

    int half = 0;
#pragma unroll 1
    for (index_t row = index_t(blockIdx.y) * ROWS; row < n_rows;
         row += index_t(gridDim.y) * ROWS, half ^= 1) {
        // All of an iteration's loads come first, so it waits for memory once. Lane r looks after
        // row r. Rows past the end repeat the last one, with weight zero.
        const int rows = int(smaller<index_t>(ROWS, n_rows - row));
        const bool owns_row = warp == 0 && lane < rows;
        const T old = owns_row ? U[row + lane] : 0;
        const T weight = lane >= rows ? 0 : mask ? mask[row + lane] : 1;
        T a[ROWS][COLUMNS];
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c)
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const T* from = A + (row + smaller(r, rows - 1)) * a_stride + first;
                a[r][c] = c * WARP < left ? from[c * WARP] : 0;
            }

        T mine = 0;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            T dot = 0;
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) dot += a[r][c] * v[c];
            dot = warp_sum(dot);
            if (lane == r) mine = dot;
        }
        if (lane < ROWS) of_warp[half][warp].at[lane] = weight * (mine - factor * old);
        __syncthreads();

        Pack<T, ROWS> u = of_warp[half][0];
#pragma unroll 1
        for (int other = 1; other < warps; ++other) {
            const Pack<T, ROWS> share = of_warp[half][other];
#pragma unroll
            for (int r = 0; r < ROWS; ++r) u.at[r] += share.at[r];
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) sums[c] += u.at[r] * a[r][c];
            if (lane == r) mine = u.at[r];
        }
        if (owns_row) {
            U[row + lane] = mine;
            squares += double(mine) * mine;
        }
    }

    partial += (k * gridDim.y + blockIdx.y) * (n_columns + 1);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
        if (c * WARP < left) partial[first + c * WARP] = sums[c];
    if (warp != 0) return;
    squares = warp_sum(squares);
    if (lane == 0) partial[n_columns] = squares;
}

// For k = blockIdx.y, with g = sqrt(swept[k, n_columns]):
//     out[k] <- swept[k, :n_columns] / g - g V[k] and gamma[k] <- g, or zeros unless g > floor[k]
//
// swept is (K, n_columns + 1), out and V (K, n_columns), all C-ordered. Launch THREADS threads on
// a grid of (any, K).
__global__ void __launch_bounds__(THREADS)
next_direction(double* __restrict__ out, double* __restrict__ gamma,
               const double* __restrict__ swept, const double* __restrict__ V,
               const double* __restrict__ floor, index_t n_columns) {
    const index_t k = blockIdx.y;
    swept += k * (n_columns + 1);
    const double norm = sqrt(swept[n_columns]);
    const bool alive = norm > floor[k];
    const double length = alive ? norm : 0, inverse = alive ? reciprocal(norm) : 0;
    if (blockIdx.x == 0 && threadIdx.x == 0) gamma[k] = length;
#pragma unroll 1
    for (index_t j = index_t(blockIdx.x) * THREADS + threadIdx.x; j < n_columns;
         j += index_t(gridDim.x) * THREADS)
        out[k * n_columns + j] = swept[j] * inverse - length * V[k * n_columns + j];
}

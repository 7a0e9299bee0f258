// Convolutional nodes on series. gpuelm/backend/filters.py says what they compute.
#include "common.cuh"

constexpr int BANK = 16, TAPS = 9, THRESHOLDS = 2, MIXED = 3, BANK_NODES = 3 * THRESHOLDS * BANK;
constexpr int SERIES = THREADS / BANK;  // the series that a block has at a time
constexpr int TIMES = 32;               // the time steps in a tile

// Where a bank reads a series.
struct Mixture {
    int channels[MIXED];
    float weights[MIXED];
    index_t n_channels;
};

__device__ __forceinline__ float mixed(const Mixture& mixture, const float* series, index_t t) {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < MIXED; ++c)
        if (mixture.weights[c] != 0)
            sum += mixture.weights[c] * series[t * mixture.n_channels + mixture.channels[c]];
    return sum;
}

// out[i, j] <- node j of series i, times scale[j], less shift[j] unless that is null.
//
// Row i of Z holds lengths[i] >= 1 times, each with n_channels entries. A block takes the bank
// blockIdx.y, and a thread one filter of one series, whose outputs it pools in registers. A series'
// BANK threads first put what each tap will read in a tile of times into shared memory, so any
// dilation and length work. Launch THREADS threads on any grid along x, and a row of blocks a bank.
__global__ void __launch_bounds__(THREADS)
convolve(float* __restrict__ out, index_t out_stride, const float* __restrict__ Z, index_t z_stride,
         const index_t* __restrict__ lengths, const float* __restrict__ taps,
         const float* __restrict__ thresholds, const index_t* __restrict__ channels,
         const float* __restrict__ mix, const index_t* __restrict__ dilations,
         const index_t* __restrict__ differences, const index_t* __restrict__ are_padded,
         const float* __restrict__ scale, const float* __restrict__ shift, index_t n_rows,
         index_t n_channels, index_t n_nodes) {
    // With this stride, the two series of a warp never conflict in shared memory.
    __shared__ Pack<float> tiles[SERIES][(TAPS * TIMES + WARP / 2) / 4];
    __shared__ int counts[SERIES];
    const int filter = threadIdx.x % BANK, member = threadIdx.x / BANK;
    const index_t bank = blockIdx.y, dilation = dilations[bank], margin = TAPS / 2 * dilation;
    const bool is_differenced = differences[bank] != 0;
    float w[TAPS], limits[THRESHOLDS];
    Mixture mixture;
    mixture.n_channels = n_channels;
#pragma unroll
    for (int k = 0; k < TAPS; ++k) w[k] = taps[(bank * TAPS + k) * BANK + filter];
#pragma unroll
    for (int b = 0; b < THRESHOLDS; ++b)
        limits[b] = thresholds[(bank * THRESHOLDS + b) * BANK + filter];
#pragma unroll
    for (int c = 0; c < MIXED; ++c) {
        mixture.channels[c] = int(channels[bank * MIXED + c]);
        mixture.weights[c] = mix[bank * MIXED + c];
    }

    for (index_t first_row = index_t(blockIdx.x) * SERIES; first_row < n_rows;
         first_row += index_t(gridDim.x) * SERIES) {
        // Threads past the last row get an empty series, since all must reach the barriers.
        const index_t row = first_row + member, last = row < n_rows ? lengths[row] - 1 : -1;
        const float* series = Z + smaller(row, n_rows - 1) * z_stride;
        const index_t length = is_differenced && last > 0 ? last : last + 1;
        const index_t skipped = !are_padded[bank] && length > 2 * margin ? margin : 0;
        const int count = int(length - 2 * skipped);
        __syncthreads();  // the earlier rows' counts have been read
        if (filter == 0) counts[member] = count;
        __syncthreads();
        int most = 0;
#pragma unroll
        for (int s = 0; s < SERIES; ++s) most = counts[s] > most ? counts[s] : most;

        int above[THRESHOLDS] = {}, n_runs[THRESHOLDS] = {}, run[THRESHOLDS] = {};
        int longest[THRESHOLDS] = {};
        for (int start = 0; start < most; start += TIMES) {
            __syncthreads();  // the earlier tile has been read
#pragma unroll 2
            for (int place = filter; place < TAPS * TIMES; place += BANK) {
                const int tap = place / TIMES;
                const index_t t = skipped + start + place % TIMES + tap * dilation - margin;
                float value = 0;
                if (0 <= t && t < length) {
                    value = mixed(mixture, series, t);
                    if (is_differenced) {
                        value = mixed(mixture, series, smaller(t + 1, last)) - value;
                    }
                }
                tiles[member][place / 4].at[place % 4] = value;
            }
            __syncthreads();
            const int n_times = smaller(count - start, TIMES);
            for (int t = 0; t < n_times; t += 4) {
                float outputs[4] = {};
#pragma unroll
                for (int k = 0; k < TAPS; ++k) {
                    const Pack<float> values = tiles[member][(k * TIMES + t) / 4];
#pragma unroll
                    for (int s = 0; s < 4; ++s) outputs[s] += w[k] * values.at[s];
                }
#pragma unroll
                for (int s = 0; s < 4; ++s) {
#pragma unroll
                    for (int b = 0; b < THRESHOLDS; ++b) {
                        const bool is_above = t + s < n_times && outputs[s] > limits[b];
                        above[b] += is_above;
                        n_runs[b] += is_above && run[b] == 0;
                        run[b] = is_above ? run[b] + 1 : 0;
                        longest[b] = run[b] > longest[b] ? run[b] : longest[b];
                    }
                }
            }
        }

        if (row >= n_rows) continue;
        const float inverse = reciprocal(float(count));
#pragma unroll
        for (int b = 0; b < THRESHOLDS; ++b) {
            const float share = above[b] * inverse, rest = (count - above[b]) * inverse;
            const float pooled[] = {root(share) - root(rest), n_runs[b] * inverse,
                                    root(longest[b] * inverse)};
#pragma unroll
            for (int p = 0; p < 3; ++p) {
                const index_t j = bank * BANK_NODES + (p * THRESHOLDS + b) * BANK + filter;
                if (j < n_nodes)
                    out[row * out_stride + j] = pooled[p] * scale[j] - (shift ? shift[j] : 0);
            }
        }
    }
}

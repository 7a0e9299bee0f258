// Convolutional nodes. Each lane has a filter, whose outputs are pooled as they are computed.
#include "kernels.h"

// What is pooled of the times at which an output is above one threshold.
struct pools {
    integers count, n_runs, run, longest, was_above;
};

INLINE void pool(struct pools *p, integers is_above) {  // a true comparison is -1
    p->count -= is_above;
    p->n_runs -= is_above & ~p->was_above;
    p->run = (p->run - is_above) & is_above;
    p->longest = larger(p->longest, p->run);
    p->was_above = is_above;
}

// Write a bank's signal between two margins of zeros, and return its length.
static int64_t write_signal(const struct filters *filters, int64_t bank, const float *series,
                            int64_t length, int64_t margin, float *room) {
    const int64_t *channels = filters->channels + bank * MIXED;
    const float *mix = filters->mix + bank * MIXED;
    float *signal = room + margin;
    for (int64_t t = 0; t < length; t++) signal[t] = mix[0] * series[t * filters->n_channels + channels[0]];
    for (int c = 1; c < MIXED; c++)
        for (int64_t t = 0; mix[c] != 0 && t < length; t++)
            signal[t] += mix[c] * series[t * filters->n_channels + channels[c]];
    if (filters->differences[bank]) {
        if (length == 1)
            signal[1] = signal[0];  // a single value has the difference 0
        else
            length--;
        for (int64_t t = 0; t < length; t++) signal[t] = signal[t + 1] - signal[t];
    }
    memset(room, 0, (size_t)margin * sizeof(float));
    memset(signal + length, 0, (size_t)margin * sizeof(float));
    return length;
}

// The nodes of LANES filters, from `count` outputs whose first taps lie at x, x + 1, ...
static void pool_filters(const float *x, int64_t count, int64_t dilation, const float *taps,
                         const float *thresholds, float *nodes) {
    enum { TILE = 256 };
    floats w[TAPS], limits[THRESHOLDS], outputs[TILE];
    struct pools pools[THRESHOLDS] = {0};
    UNROLLED(k, TAPS) w[k] = load(taps + k * BANK, LANES);
    UNROLLED(b, THRESHOLDS) limits[b] = load(thresholds + b * BANK, LANES);
    // Two loops over a tile, since AVX2 has too few registers for both the taps and the pools.
    for (int64_t first = 0; first < count; first += TILE, x += TILE) {
        const int64_t n_times = least(count - first, TILE);
        for (int64_t t = 0; t < n_times; t++) {
            floats sum = w[0] * x[t];
            UNROLLED(k, TAPS - 1) sum += w[k + 1] * x[t + (k + 1) * dilation];
            outputs[t] = sum;
        }
        for (int64_t t = 0; t < n_times; t++)
            UNROLLED(b, THRESHOLDS) pool(&pools[b], outputs[t] > limits[b]);
    }
    UNROLLED(b, THRESHOLDS) {
        const float inverse = 1 / (float)count;
        floats above = __builtin_convertvector(pools[b].count, floats);
        floats below = __builtin_convertvector((int32_t)count - pools[b].count, floats);
        floats n_runs = __builtin_convertvector(pools[b].n_runs, floats);
        floats longest = __builtin_convertvector(pools[b].longest, floats);
        floats share = square_root(above * inverse) - square_root(below * inverse);
        store(nodes + b * BANK, share, LANES);
        store(nodes + (THRESHOLDS + b) * BANK, n_runs * inverse, LANES);
        store(nodes + (2 * THRESHOLDS + b) * BANK, square_root(longest * inverse), LANES);
    }
}

void convolve(const struct filters *filters, int64_t first_bank, int64_t last_bank, const float *Z,
              int64_t n_rows, int64_t z_stride, const int64_t *lengths, const float *shift,
              float *out, int64_t stride, float *room) {
    for (int64_t i = 0; i < n_rows; i++) {
        for (int64_t bank = first_bank; bank < last_bank; bank++) {
            // Taps further apart than the series is long would only read zeros.
            const int64_t dilation = least(filters->dilations[bank], lengths[i]);
            const int64_t margin = TAPS / 2 * dilation;
            const int64_t length = write_signal(filters, bank, Z + i * z_stride, lengths[i], margin, room);
            const int64_t skipped = !filters->are_padded[bank] && length > 2 * margin ? margin : 0;
            float nodes[BANK_NODES];
            for (int lane = 0; lane < BANK; lane += LANES)
                pool_filters(room + skipped, length - 2 * skipped, dilation,
                             filters->taps + bank * TAPS * BANK + lane,
                             filters->thresholds + bank * THRESHOLDS * BANK + lane, nodes + lane);
            const int64_t first = bank * BANK_NODES;
            for (int64_t j = first; j < least(first + BANK_NODES, filters->size); j++)
                out[i * stride + j] = nodes[j - first] * filters->scale[j] - (shift ? shift[j] : 0);
        }
    }
}

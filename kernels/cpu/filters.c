// Convolutional nodes. Each lane has a filter, whose outputs are pooled as they are computed.
#include "kernels.h"

// Times are pooled a tile at a time, in 16 bits. A lane's two halves serve the two thresholds.
enum { TILE = 256, TIMES = 6 };
_Static_assert(THRESHOLDS == 2, "a lane has two halves");

// Of the times above a threshold: their number, their runs, the latest run's length and the most.
struct pools {
    integers count, n_runs, run, longest;
};
struct tile_pools {
    shorts count, n_runs, run, longest, was_above;
};

INLINE void pool(struct tile_pools *p, floats output, const floats *limits) {
    const shorts is_above = halves(output > limits[0], output > limits[1]);  // -1 where true
    p->count -= is_above;
    p->n_runs -= is_above & ~p->was_above;
    p->run = (p->run - is_above) & is_above;
    p->longest = larger(p->longest, p->run);
    p->was_above = is_above;
}

INLINE integers half(shorts x, int which) { return (integers)((words)x >> 16 * which) & 0xffff; }

// Add `n_times` outputs, whose first taps lie at x, x + 1, ..., to both thresholds' pools.
INLINE void pool_tile(struct pools *pools, const float *x, int64_t n_times, int64_t dilation,
                      const float *taps, const floats *limits) {
    // A run that comes in counts as TILE long at most. No other can pass TILE, so one that does
    // gets the rest back.
    integers rest[THRESHOLDS];
    UNROLLED(b, THRESHOLDS) rest[b] = (pools[b].run - TILE) & (pools[b].run > TILE);
    struct tile_pools tile = {0};
    tile.run = (shorts)((pools[0].run - rest[0]) | (pools[1].run - rest[1]) << 16);
    tile.was_above = tile.run > 0;

    int64_t t = 0;
    for (; t + TIMES <= n_times; t += TIMES) {
        floats outputs[TIMES];
        UNROLLED(s, TIMES) outputs[s] = load(taps, LANES) * x[t + s];
        const float *window = x + t;
        for (int k = 1; k < TAPS; k++) {
            window += dilation;
            UNROLLED(s, TIMES) outputs[s] += load(taps + k * BANK, LANES) * window[s];
        }
        UNROLLED(s, TIMES) pool(&tile, outputs[s], limits);
    }
    for (; t < n_times; t++) {
        floats output = load(taps, LANES) * x[t];
        for (int k = 1; k < TAPS; k++) output += load(taps + k * BANK, LANES) * x[t + k * dilation];
        pool(&tile, output, limits);
    }

    UNROLLED(b, THRESHOLDS) {
        integers run = half(tile.run, b), longest = half(tile.longest, b);
        longest += rest[b] & (longest > TILE);
        pools[b].count += half(tile.count, b);
        pools[b].n_runs += half(tile.n_runs, b);
        pools[b].run = run + (rest[b] & (run > TILE));
        pools[b].longest += (longest - pools[b].longest) & (longest > pools[b].longest);
    }
}

// Write a bank's signal between two margins of zeros, and return its length.
static int64_t write_signal(const struct filters *filters, int64_t bank, const float *series,
                            int64_t length, int64_t margin, float *room) {
    const int64_t *channels = filters->channels + bank * MIXED;
    const float *mix = filters->mix + bank * MIXED;
    float *signal = room + margin;
    if (filters->n_channels == 1)  // without a stride, the compiler uses vectors
        for (int64_t t = 0; t < length; t++) signal[t] = mix[0] * series[t];
    else
        for (int64_t t = 0; t < length; t++)
            signal[t] = mix[0] * series[t * filters->n_channels + channels[0]];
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
    floats limits[THRESHOLDS];
    struct pools pools[THRESHOLDS] = {0};
    UNROLLED(b, THRESHOLDS) limits[b] = load(thresholds + b * BANK, LANES);
    for (int64_t first = 0; first < count; first += TILE)
        pool_tile(pools, x + first, least(count - first, TILE), dilation, taps, limits);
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
        const float *series = Z + i * z_stride;
        for (int64_t bank = first_bank; bank < last_bank; bank++) {
            // Taps further apart than the series is long would only read zeros.
            const int64_t dilation = least(filters->dilations[bank], lengths[i]);
            const int64_t margin = TAPS / 2 * dilation;
            const int64_t length = write_signal(filters, bank, series, lengths[i], margin, room);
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

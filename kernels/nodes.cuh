// Hidden nodes: their activations, and a tile of their inputs held in registers.
// Needs common.cuh.

enum Activation { SIGMOID, RBF, TANH, RELU, SINE, LAPLACIAN, CAUCHY };

// Radial nodes take the squared distance from a centre, and the others a product with weights.
template <Activation G>
constexpr bool IS_RADIAL = G == RBF || G == LAPLACIAN || G == CAUCHY;

// sin() keeps a table for huge arguments in local memory. Counting in half turns needs none, and
// adds one rounding error to an argument that already has several.
__device__ __forceinline__ float sine(float z) { return sinpif(z * 0.318309886183790672f); }

// sinpi() would spill registers, so this sums Taylor's series on [-pi/2, pi/2], to below 1e-17.
__device__ __forceinline__ double sine(double z) {
    const double turns = __dmul_rn(z, 0.318309886183790672), whole = rint(turns);
    const double x = (turns - whole) * 3.14159265358979324;
    double series = 0, coefficient = 1 / 51090942171709440000.0;  // 1 / 21!
#pragma unroll
    for (int power = 21; power > 0; power -= 2) {
        series = coefficient - x * x * series;
        coefficient = power > 3 ? coefficient * (power * (power - 1)) : 1;
    }
    return (whole == 2 * rint(0.5 * whole) ? x : -x) * series;
}

// What node_output needs of a node: its bias, or -1 / width² if it is radial.
template <Activation G, typename T>
__device__ __forceinline__ T node_constant(T bias) {
    return IS_RADIAL<G> ? -reciprocal(bias * bias) : bias;
}

// x is the product with the node's weights, or the squared distance from its centre.
template <Activation G, typename T>
__device__ __forceinline__ T node_output(T x, T constant) {
    if (G == RBF) return exponential(x * constant);
    if (G == LAPLACIAN) return exponential(-root(x * -constant));
    if (G == CAUCHY) return reciprocal(T(1) - x * constant);
    const T z = x + constant;
    if (G == SIGMOID) return reciprocal(T(1) + exponential(-z));
    if (G == TANH) return tanh(z);
    if (G == RELU) return positive_part(z);
    return sine(z);
}

// A block computes TILE_ROWS rows of 32 C nodes, and a warp owns THREAD_ROWS consecutive rows.
constexpr int THREAD_ROWS = 8;
constexpr int TILE_ROWS = WARPS * THREAD_ROWS;
constexpr int TILE_DEPTH = 16;

// Which C nodes of a tile a lane owns. With lane, lane + 32, ..., a warp's stores are coalesced
// whatever the alignment of their target. Adjacent ones make one wide store, which must be aligned.
enum Ownership { INTERLEAVED, ADJACENT };

// x[r][c] <- the input of the lane's node c, counted from first_node, for row
// first_row + 8 warp + r. Z is (n_rows, n_features) and W (n_features, n_nodes), both C-ordered.
// Rows and nodes outside them repeat the nearest one. Distances are sums of squared differences,
// which do not cancel. The whole block must call this.
template <Activation G, Ownership O = INTERLEAVED, typename T, int C>
__device__ __forceinline__ void tile_inputs(
    T (&x)[THREAD_ROWS][C], const T* __restrict__ Z, const T* __restrict__ W, index_t first_row,
    index_t first_node, index_t n_rows, int n_features, index_t n_nodes) {
    constexpr int N = Pack<T>::size;
    __shared__ Pack<T> inputs[TILE_DEPTH][TILE_ROWS / N + 1];  // padded against bank conflicts
    __shared__ Pack<T> weights[TILE_DEPTH][C / N][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;

#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r)
#pragma unroll
        for (int c = 0; c < C; ++c) x[r][c] = 0;

    for (int first = 0; first < n_features; first += TILE_DEPTH) {
        const int depth = smaller(TILE_DEPTH, n_features - first);
        __syncthreads();  // the previous tile may still be in use
        const int feature = threadIdx.x % TILE_DEPTH;
        if (feature < depth) {
#pragma unroll
            for (int pass = 0; pass < TILE_ROWS; pass += THREADS / TILE_DEPTH) {
                const unsigned r = pass + threadIdx.x / TILE_DEPTH;
                const index_t row = smaller(first_row + r, n_rows - 1);
                inputs[feature][r / N].at[r % N] = Z[row * n_features + first + feature];
            }
        }
        if constexpr (O == ADJACENT) {
            static_assert(C * WARP == THREADS, "each thread loads the weights of one node");
            const unsigned j = threadIdx.x;
            const index_t node = positive_part(smaller(first_node + j, n_nodes - 1));
#pragma unroll 4
            for (int k = 0; k < depth; ++k)
                weights[k][j % C / N][j / C].at[j % N] = W[(first + k) * n_nodes + node];
        } else {
#pragma unroll 1
            for (int k = warp; k < depth; k += WARPS) {
                Pack<T> w;
#pragma unroll
                for (int c = 0; c < N; ++c)
                    w.at[c] = W[(first + k) * n_nodes +
                                smaller(first_node + lane + c * WARP, n_nodes - 1)];
                weights[k][0][lane] = w;
            }
        }
        __syncthreads();

#pragma unroll 1
        for (int k = 0; k < depth; ++k) {
            Pack<T> w[C / N];
#pragma unroll
            for (int q = 0; q < C / N; ++q) w[q] = weights[k][q][lane];
#pragma unroll
            for (int p = 0; p < THREAD_ROWS / N; ++p) {
                const Pack<T> z = inputs[k][warp * (THREAD_ROWS / N) + p];  // a broadcast
#pragma unroll
                for (int i = 0; i < N; ++i)
#pragma unroll
                    for (int c = 0; c < C; ++c) {
                        const T weight = w[c / N].at[c % N], difference = z.at[i] - weight;
                        x[p * N + i][c] += IS_RADIAL<G> ? difference * difference : z.at[i] * weight;
                    }
            }
        }
    }
}

// What every kernel file shares. The loader pastes this text over its #include line, so that
// CuPy's compile cache, which is keyed by the source, sees any change to it.
//
// Sizes and offsets are 64-bit. Blocks are one-dimensional. No kernel uses atomics, so a result
// depends on the launch shape only and repeats from run to run.

typedef long long index_t;

constexpr int WARP = 32;
constexpr int THREADS = 256;  // the block size of every kernel but sweep
constexpr int WARPS = THREADS / WARP;

// N neighbouring numbers that one instruction moves. The default makes it 16 bytes.
template <typename T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T)) Pack {
    static constexpr int size = N;
    T at[N];
};

template <typename T>
__device__ __forceinline__ T smaller(T a, T b) { return a < b ? a : b; }

// Keeps a NaN, which max(x, 0) would hide.
template <typename T>
__device__ __forceinline__ T positive_part(T x) { return x < T(0) ? T(0) : x; }

// The float versions use the special-function unit. They are good to a few ulps, and to
// 2 + 1.2 |x| ulps for the exponential, which is the size of the rounding error that x carries.
__device__ __forceinline__ float reciprocal(float x) { return __fdividef(1.0f, x); }
__device__ __forceinline__ double reciprocal(double x) { return __drcp_rn(x); }
__device__ __forceinline__ float exponential(float x) { return __expf(x); }
__device__ __forceinline__ double exponential(double x) { return exp(x); }

// sqrt() calls a subroutine for special arguments. This is good to a few ulps, and adds a number
// far below any argument that matters, so that 0 gives 0.
template <typename T>
__device__ __forceinline__ T root(T x) {
    const T finite = x > T(1e30) ? T(1e30) : x;
    return finite * rsqrt(finite + T(sizeof(T) == 4 ? 1e-30 : 1e-300));
}

// The sum over a warp, in every lane. All 32 lanes must call it.
template <typename T>
__device__ __forceinline__ T warp_sum(T x) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance >>= 1)
        x += __shfl_xor_sync(0xffffffffu, x, distance);
    return x;
}

// The sum over a block of THREADS, in every thread. All of them must call it.
__device__ __forceinline__ double block_sum(double x) {
    __shared__ double of_warp[WARPS];
    x = warp_sum(x);
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = x;
    __syncthreads();
    double total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += of_warp[warp];
    return total;
}

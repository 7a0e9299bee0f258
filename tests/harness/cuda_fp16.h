// The part of CUDA's float16 header that the kernels use, for g++ 12 or later.
typedef _Float16 __half;

struct alignas(4) __half2 {
    __half x, y;
};

static inline __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }

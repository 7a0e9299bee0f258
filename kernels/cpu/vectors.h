// The vector types, and the few operations that need an intrinsic.
//
// setup.py compiles the kernels once for each instruction set, and names it with the macros AVX2,
// AVX512, NEON and DOT8 (a dot product of bytes). With none of them, the code is plain C.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

// A tile of TILE_ROWS × VECTORS vectors is what a product keeps in registers.
#if defined(AVX512)
#include <immintrin.h>
enum { LANES = 16, VECTORS = 4, TILE_ROWS = 6 };
#define X86(name) _mm512_##name
typedef __m512i x86_integers;
#elif defined(AVX2)
#include <immintrin.h>
enum { LANES = 8, VECTORS = 2, TILE_ROWS = 6 };
#define X86(name) _mm256_##name
typedef __m256i x86_integers;
#elif defined(NEON)
#include <arm_neon.h>
enum { LANES = 4, VECTORS = 4, TILE_ROWS = 6 };
#else
enum { LANES = 4, VECTORS = 2, TILE_ROWS = 4 };
#endif

// The columns of a tile.
enum { PANEL = LANES * VECTORS };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
// Unlike signed integers, these may wrap around and be shifted.
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
// A loop of constant length over registers.
#if defined(__clang__)
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE floats splat(float x) { return x - (floats){0}; }

// The first `count` lanes from any address, and zeros in the others.
INLINE floats load(const float *source, int64_t count) {
    floats x = {0};
    if (count >= LANES)
        memcpy(&x, source, sizeof x);
    else
        for (int lane = 0; lane < count; lane++) x[lane] = source[lane];
    return x;
}

INLINE void store(float *target, floats x, int64_t count) {
    if (count >= LANES)
        memcpy(target, &x, sizeof x);
    else
        for (int lane = 0; lane < count; lane++) target[lane] = x[lane];
}

INLINE floats where(integers mask, floats a, floats b) {
    return (floats)((mask & (integers)a) | (~mask & (integers)b));
}

INLINE floats absolute(floats x) { return (floats)((integers)x & INT32_MAX); }

// By halves, which compilers turn into shuffles.
INLINE float sum_lanes(floats x) {
    typedef float quarter __attribute__((vector_size(16)));
    quarter parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    UNROLLED(i, LANES / 4 - 1) parts[0] += parts[i + 1];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// at_most and at_least keep a NaN in x.
#if defined(X86)
INLINE floats at_most(floats x, floats limit) { return X86(min_ps)(limit, x); }
INLINE floats at_least(floats x, floats limit) { return X86(max_ps)(limit, x); }
INLINE floats square_root(floats x) { return X86(sqrt_ps)(x); }
#elif defined(NEON)
INLINE floats at_most(floats x, floats limit) { return vminq_f32(x, limit); }
INLINE floats at_least(floats x, floats limit) { return vmaxq_f32(x, limit); }
INLINE floats square_root(floats x) { return vsqrtq_f32(x); }
#else
INLINE floats at_most(floats x, floats limit) { return where(x > limit, limit, x); }
INLINE floats at_least(floats x, floats limit) { return where(x < limit, limit, x); }
INLINE floats square_root(floats x) {
    UNROLLED(lane, LANES) x[lane] = sqrtf(x[lane]);
    return x;
}
#endif

#if defined(X86)
INLINE shorts larger(shorts a, shorts b) {
    return (shorts)X86(max_epi16)((x86_integers)a, (x86_integers)b);
}
#elif defined(NEON)
INLINE shorts larger(shorts a, shorts b) { return vmaxq_s16(a, b); }
#else
INLINE shorts larger(shorts a, shorts b) { return (a & (a > b)) | (b & (a <= b)); }
#endif

// The low half of each lane from one vector, and the high half from another.
INLINE shorts halves(integers low, integers high) {
#if defined(AVX2)
    return (shorts)_mm256_blend_epi16((x86_integers)low, (x86_integers)high, 0xaa);
#else
    return (shorts)((low & 0xffff) | (high & ~0xffff));
#endif
}

// Adding this to a number below 2²² rounds it to an integer, which the sum's low bits then hold
// in two's complement.
#define ROUNDER 12582912.0f

// x86's dot product of bytes takes its first operand unsigned, so that is stored plus 128.
#if defined(X86) && defined(DOT8)
enum { BYTE_OFFSET = 128 };
#else
enum { BYTE_OFFSET = 0 };
#endif

// Each word of a and b holds 32 / bits signed integers. Add their dot product to the word of `sum`.
INLINE words add_dots(words sum, words a, words b, int bits) {
#if defined(X86)
    x86_integers x = (x86_integers)a, y = (x86_integers)b;
#if defined(DOT8)
    if (bits == 8) return (words)X86(dpbusd_epi32)((x86_integers)sum, x, y);
    if (bits == 16) return (words)X86(dpwssd_epi32)((x86_integers)sum, x, y);
#endif
    if (bits == 16) return sum + (words)X86(madd_epi16)(x, y);
#if defined(AVX2)
    x86_integers pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(y, x));
    if (bits == 8) return sum + (words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#endif
#elif defined(NEON) && defined(DOT8)
    if (bits == 8) return (words)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#endif
    for (int shift = 0; shift < 32; shift += bits) {
        integers first = (integers)(a << shift) >> (32 - bits);
        integers second = (integers)(b << shift) >> (32 - bits);
        sum += (words)(first * second);
    }
    return sum;
}

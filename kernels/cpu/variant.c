// What a caller needs to know of a build, and of the processor.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

int64_t panel_width(void) { return PANEL; }

int64_t supports(const char *variant) {
#define OFFER(name, condition) \
    if (strcmp(variant, name) == 0) return (condition) != 0
#if defined(__x86_64__)
    // The built-in also asks whether the system saves the registers. Older compilers' lacks AVX-VNNI.
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
    unsigned eax = 0, ebx, ecx, edx;
    __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
    OFFER("avx2", avx2);
    OFFER("avx2_vnni", avx2 && (eax & (1u << 4)));
    OFFER("avx512", avx512);
    OFFER("avx512_vnni", avx512 && __builtin_cpu_supports("avx512vnni"));
#elif defined(__aarch64__)
    OFFER("neon", 1);
#if defined(__APPLE__)
    OFFER("neon_dot", 1);
#elif defined(__linux__)
    OFFER("neon_dot", getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#endif
#endif
    return strcmp(variant, "baseline") == 0;
}

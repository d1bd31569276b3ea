// Which kernels this processor, and its operating system, can run.
#include "greenroom.h"
#include "kernels.h"

int gr_abi(void) { return GR_ABI; }

#ifdef __x86_64__
#include <cpuid.h>

int gr_best_isa(void) {
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_F16C))
        return GR_SCALAR;
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                 __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi") &&
                 __builtin_cpu_supports("gfni");
    return avx512 ? GR_AVX512 : GR_AVX2;
}

const gr_kernels *gr_kernels_for(int isa) {
    return isa == GR_AVX512 ? &gr_avx512_kernels : isa == GR_AVX2 ? &gr_avx2_kernels : &gr_scalar_kernels;
}

#else
int gr_best_isa(void) { return GR_SCALAR; }

const gr_kernels *gr_kernels_for(int isa) { return &gr_scalar_kernels; }
#endif

// The instructions that have no name in CUDA C without its headers, or that differ between generations of GPU.
#pragma once
#include "../quant/portable.h"

// How often to halve the loads that a lane has in flight. compiler.py raises it for a kernel that spills.
#ifndef FEWER_LOADS
#define FEWER_LOADS 0
#endif

constexpr uint32_t WHOLE_WARP = 0xffffffff;

#ifdef __CUDA_ARCH__
GR_FN uint16_t to_half(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

GR_FN int64_t nanoseconds() {
    int64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Every kernel of a CUDA graph calls this in every block that has work. From sm_90 on, a kernel starts as soon as the
// one before has got here, and waits here for it to end. Until then it may only touch weights, its own state, and what
// was complete before that kernel began.
GR_FN void await_inputs() {
#if __CUDA_ARCH__ >= 900
    // The condition always holds. Without it, the assembler moves the wait ahead of the loads that come before it.
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p griddepcontrol.wait;}" ::"r"(gridDim.z) : "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps the assembler from moving later arithmetic between earlier loads, where each would wait for memory in turn.
GR_FN void finish_loading() {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 0; @p trap;}" ::"r"(gridDim.z) : "memory");
}

// One thread starts these bytes on their way to L2. It only pays in a kernel that starts early.
GR_FN void prefetch(const void *start, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((int64_t)start & ~15LL), "r"((bytes + 15) & ~15));
#endif
}

// The same for one line, on any GPU. Each thread of a warp may name another.
GR_FN void prefetch_line(const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Reads a flag that the CPU sets. What the CPU wrote before it is visible afterwards.
GR_FN uint32_t load_acquire(const uint32_t *flag) {
    uint32_t value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

// `sum` plus the dot product of four uint8 with four int8.
GR_FN int dot4_unsigned(uint32_t a, uint32_t b, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// gr_pick_bytes of bytes below 128, but a nibble of 8 or more gives 0. It reads the lower half of `picks`.
GR_FN uint32_t pick_or_zero(uint32_t low, uint32_t high, uint32_t picks) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(picks));
    return low;
}

// Tensor cores: c (16 x 8, float) += a (16 x 16, half) times b (16 x 8, half). With g = lane / 4 and t = lane % 4,
// a lane holds these pairs of neighbours:
//   a[0], a[2]: row g, from columns 2t and 2t + 8        b[0], b[1]: column g, from rows 2t and 2t + 8
//   a[1], a[3]: row g + 8, likewise                      c[0..1], c[2..3]: rows g and g + 8, from column 2t
GR_FN void multiply_tiles(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    GR_UNROLL for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
#endif
}
#endif

GR_FN uint32_t to_halves(float low, float high) { return to_half(low) | (uint32_t)to_half(high) << 16; }

GR_FN uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(WHOLE_WARP, value);
#else
    GR_UNROLL for (int step = 16; step; step /= 2) value = max(value, __shfl_xor_sync(WHOLE_WARP, value, step));
    return value;
#endif
}

GR_FN int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(WHOLE_WARP, value);
#else
    GR_UNROLL for (int step = 16; step; step /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, step);
    return value;
#endif
}

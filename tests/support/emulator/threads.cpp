// Runs a grid on one x86-64 core: a block at a time, each thread a coroutine that yields where a GPU's would wait.
#include <immintrin.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "cuda.h"

Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_stack(void **save, void *resume);
asm(R"(.text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax; jmp *%rax)");

namespace {
constexpr int MAX_THREADS = 1024, STACK_BYTES = 64 * 1024 + 320;  // the odd size spreads the stacks over the cache

struct Barrier {
    int members, arrived, flags, result;
    unsigned generation;

    void release_if_full() {
        if (arrived && arrived == members) arrived = 0, result = std::exchange(flags, 0), generation++;
    }
};

struct Thread {
    void *stack;
    const Barrier *waits_at;
    unsigned generation;
    bool finished;
};

alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
Thread threads[MAX_THREADS];
Barrier block_barrier, warp_barriers[MAX_THREADS / 32];
Lanes exchanged[MAX_THREADS / 32][2];  // two, as a lane may reach the next exchange while others still read this one
void *scheduler, **kernel_arguments;
void (*kernel_body)(void **);

int wait_at(Barrier &barrier, int flag) {
    Thread &me = threads[threadIdx.x];
    me.waits_at = &barrier, me.generation = barrier.generation;
    barrier.arrived++, barrier.flags += flag != 0;
    barrier.release_if_full();
    switch_stack(&me.stack, scheduler);
    return barrier.result;
}

void thread_main() {
    kernel_body(kernel_arguments);
    threads[threadIdx.x].finished = true;
    block_barrier.members--;  // a warp's exchanges, on the other hand, name all 32 lanes
    block_barrier.release_if_full();
    switch_stack(&threads[threadIdx.x].stack, scheduler);
}

// Runs a warp until all its threads have finished or wait for other warps. Says whether any moved.
bool run_warp(unsigned warp) {
    for (bool ever = false;; ever = true) {
        bool moved = false;
        for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32; threadIdx.x++) {
            Thread &thread = threads[threadIdx.x];
            if (thread.finished || (thread.waits_at && thread.waits_at->generation == thread.generation)) continue;
            switch_stack(&scheduler, thread.stack);
            moved = true;
        }
        if (!moved) return ever;
    }
}

void run_block() {
    unsigned warps = blockDim.x / 32;
    block_barrier = {(int)blockDim.x};
    for (unsigned i = 0; i < blockDim.x; i++) {
        void **top = (void **)(stacks[i] + STACK_BYTES);
        top[-2] = (void *)thread_main;
        threads[i] = {top - 8};
        warp_barriers[i / 32] = {32};
    }
    // Warps race as far ahead as they can, in alternating order, so that a missing barrier shows.
    for (unsigned pass = blockIdx.x; block_barrier.members; pass++) {
        bool moved = false;
        for (unsigned warp = 0; warp < warps; warp++) moved |= run_warp(pass % 2 ? warps - 1 - warp : warp);
        if (!moved) std::fputs("The kernel's threads wait for each other for ever.\n", stderr), std::abort();
    }
}

float half_in(unsigned word, int which) { return _cvtsh_ss(word >> 16 * which); }
}  // namespace

int __syncthreads_count(int flag) { return wait_at(block_barrier, flag); }

const Lanes &exchange(const unsigned *words, int count) {
    Barrier &barrier = warp_barriers[threadIdx.x / 32];
    Lanes &lanes = exchanged[threadIdx.x / 32][barrier.generation % 2];
    for (int i = 0; i < count; i++) lanes.words[threadIdx.x % 32][i] = words[i];
    wait_at(barrier, 0);
    return lanes;
}

long long nanoseconds() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

unsigned short to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

void multiply_tiles(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    unsigned mine[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    const Lanes &all = exchange(mine, 6);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < 16; k++) {
            unsigned of_a = all.words[4 * g + k % 8 / 2][i / 2 + k / 8 * 2];
            unsigned of_b = all.words[4 * (2 * t + i % 2) + k % 8 / 2][4 + k / 8];
            c[i] += half_in(of_a, k % 2) * half_in(of_b, k % 2);
        }
    }
}

void run_grid(void (*thread)(void **), void **arguments, Index grid, unsigned count) {
    if (count % 32 || count > MAX_THREADS || !grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) std::abort();
    kernel_body = thread, kernel_arguments = arguments, gridDim = grid, blockDim = {count, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++) {
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block();
        }
    }
}

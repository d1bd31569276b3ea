// Copies of experts that a window makes itself, from page-locked RAM, and the pacing behind --link-limit.
#pragma once
#include "common.cuh"

constexpr int MAX_PAIRS = GR_WINDOW_ROWS * GR_MAX_USED, FETCH_THREADS = 512, FETCH_DEPTH = 4;

struct CopyList {
    int64_t count;
    struct {
        uint4 *slot;
        const uint4 *home;
    } copies[MAX_PAIRS];
};

// A slower link, acted out: every copy to VRAM books its time on one clock.
struct Link {
    unsigned long long *free_at;  // null at full speed
    int64_t picoseconds_a_byte;

    // Books these bytes from no earlier than `start`, and says when they are through.
    GR_FN int64_t book(int64_t bytes, int64_t start) const {
        unsigned long long seen = *(volatile unsigned long long *)free_at;
        while (true) {
            int64_t end = max((int64_t)seen, start) + bytes * picoseconds_a_byte / 1000;
            unsigned long long found = atomicCAS(free_at, seen, (unsigned long long)end);
            if (found == seen) return end;
            seen = found;
        }
    }
};

GR_FN void wait_until(int64_t time) {
    for (time = min(time, nanoseconds() + 1000000000); nanoseconds() < time;) {}  // a second at most
}

// Goes before a copy engine's transfer. It books from a little in the past, to allow for the transfer before it.
__global__ void pace_link(Link link, int64_t bytes) {
    if (threadIdx.x == 0) wait_until(link.book(bytes, nanoseconds() - 50000));
}

// A few blocks are enough to fill the link, and leave the card to the kernels that run beside a look-ahead.
// `stamps` gets the times of the beginning and of the end.
__global__ void __launch_bounds__(FETCH_THREADS, 2)
    fetch_experts(const CopyList *list, int quads, Link link, int64_t *stamps) {
    await_inputs();
    int total = list->count * quads, stride = gridDim.x * FETCH_THREADS;
    if (total == 0) return;
    bool keeps_time = blockIdx.x == 0 && threadIdx.x == 0;
    int64_t began = nanoseconds(), through = keeps_time && link.free_at ? link.book(16LL * total, began) : 0;
    for (int first = blockIdx.x * FETCH_THREADS + threadIdx.x; first < total; first += FETCH_DEPTH * stride) {
        uint4 loaded[FETCH_DEPTH];
        GR_UNROLL for (int i = 0; i < FETCH_DEPTH; i++) {
            int at = first + i * stride;
            if (at < total) loaded[i] = __ldcv(list->copies[at / quads].home + at % quads);
        }
        GR_UNROLL for (int i = 0; i < FETCH_DEPTH; i++) {
            int at = first + i * stride;
            if (at < total) list->copies[at / quads].slot[at % quads] = loaded[i];
        }
    }
    if (keeps_time) {
        wait_until(through);
        stamps[0] = began, stamps[1] = nanoseconds();
    }
}

// Copies of experts that a decode step makes itself, from pinned RAM, and the pacing behind --link-limit.
#pragma once
#include "common.cuh"

constexpr int MAX_PAIRS = GR_DECODE_ROWS * GR_MAX_USED, FETCH_THREADS = 512, FETCH_DEPTH = 4;

struct CopyList {
    int64_t count;
    struct {
        uint4 *slot;
        const uint4 *host;
    } copies[MAX_PAIRS];
};

struct LinkClock {
    unsigned long long free_at, booked_bytes;
    int64_t stream_through;  // when the copy stream's last booking ends
};

// Simulates slower PCIe: every copy books its time on its direction's clock.
struct Link {
    LinkClock *clock;  // null at full speed
    int64_t picoseconds_a_byte;

    // Books these bytes from no earlier than `start`, and says when they are through.
    GR_FN int64_t book(int64_t bytes, int64_t start) const {
        atomicAdd(&clock->booked_bytes, (unsigned long long)bytes);
        unsigned long long seen = *(volatile unsigned long long *)&clock->free_at;
        while (true) {
            int64_t end = max((int64_t)seen, start) + bytes * picoseconds_a_byte / 1000;
            unsigned long long found = atomicCAS(&clock->free_at, seen, (unsigned long long)end);
            if (found == seen) return end;
            seen = found;
        }
    }
};

GR_FN void wait_until(int64_t time) {
    for (time = min(time, nanoseconds() + 1000000000); nanoseconds() < time;) {}  // a second at most
}

// Goes around a copy engine's transfers: it waits for the time of those before it, and books that of those after it.
// Where they follow each other, this kernel's own wait for a multiprocessor is not counted as PCIe's time.
__global__ void pace_link(Link link, int64_t bytes, int follows) {
    if (threadIdx.x > 0) return;
    int64_t start = follows ? link.clock->stream_through : nanoseconds();
    wait_until(start);
    if (bytes) link.clock->stream_through = link.book(bytes, start);
}

// A few blocks are enough to fill PCIe, and leave the GPU to the kernels that run beside a prefetch.
// `stamps` gets the times of the beginning and of the end.
__global__ void __launch_bounds__(FETCH_THREADS, 2)
    fetch_experts(const CopyList *list, int quads, Link link, int64_t *stamps) {
    await_inputs();
    int total = list->count * quads, stride = gridDim.x * FETCH_THREADS;
    if (total == 0) return;
    bool keeps_time = blockIdx.x == 0 && threadIdx.x == 0;
    int64_t began = nanoseconds(), through = keeps_time && link.clock ? link.book(16LL * total, began) : 0;
    for (int first = blockIdx.x * FETCH_THREADS + threadIdx.x; first < total; first += FETCH_DEPTH * stride) {
        uint4 loaded[FETCH_DEPTH];
        GR_UNROLL for (int i = 0; i < FETCH_DEPTH; i++) {
            int at = first + i * stride;
            if (at < total) loaded[i] = __ldcv(list->copies[at / quads].host + at % quads);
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

// Kernels that only take time: what a gaming PC would need beyond the host.
#pragma once
#include "../../native/cuda/fetch.cuh"
#include "../../native/cuda/routing.cuh"

constexpr int64_t LAUNCH_NS = 1000;  // that such a kernel takes anyway

struct Marks {
    int64_t began, link_bytes, pool_busy_ns;
    LinkClock vram;  // the passes of a layer's experts may run side by side, but take their extra time in turn
};

struct Links {
    Link to_gpu, back, to_other, from_other;  // the last two are a second card's, or null

    // What has crossed so far, in either direction. All of it is read from RAM, or written there.
    GR_FN int64_t bytes(int64_t now) const {
        return through(to_gpu, now) + through(back, now) + through(to_other, now) + through(from_other, now);
    }
    static GR_FN int64_t through(const Link &link, int64_t now) {
        const volatile LinkClock *clock = link.clock;
        if (!clock) return 0;
        return clock->booked_bytes - max((int64_t)clock->free_at - now, (int64_t)0) * 1000 / link.picoseconds_a_byte;
    }
};

GR_FN void mark_at(int64_t end, const Links &links, Marks *marks) {
    wait_until(end - LAUNCH_NS);
    marks->began = nanoseconds(), marks->link_bytes = links.bytes(marks->began);
}

// Takes `ns`, and then marks the time and PCIe's progress.
__global__ void spend(int64_t ns, Links links, Marks *marks) {
    await_inputs();
    if (threadIdx.x == 0) mark_at(nanoseconds() + ns, links, marks);
}

// Of each sequence in a step. Its rows share them.
struct ContextReads {
    int64_t state_bytes;
    int64_t key_bytes, most_keys;  // of a token that is attended to
    int64_t index_bytes;           // of every token
    int64_t extra_fs;              // a byte
};

// The same, with the extra time for those reads.
__global__ void spend_in_step(int64_t ns, ContextReads reads, Places places, int rows, Links links, Marks *marks) {
    await_inputs();
    if (threadIdx.x > 0) return;
    int64_t start = nanoseconds(), bytes = 0;
    for (int row = 0; row < rows;) {
        Place place = places[row];
        int64_t tokens = place.position + place.rows;
        bytes += reads.state_bytes + min(tokens, reads.most_keys) * reads.key_bytes + tokens * reads.index_bytes;
        row += max(place.rows, 1);
    }
    mark_at(start + ns + bytes * reads.extra_fs / 1000000, links, marks);
}

// Ends no sooner than `ns` after the last `spend`.
__global__ void last_at_least(int64_t ns, const Marks *marks) {
    if (threadIdx.x == 0) wait_until(marks->began + ns);
}

// Makes the time since the last `spend` so many times as long.
__global__ void prolong(float times, const Marks *marks) {
    await_inputs();
    if (threadIdx.x == 0) wait_until(marks->began + (int64_t)((nanoseconds() - marks->began) * times));
}

// Two links together could outrun the RAM. So a stream's copies also book their time there, and a second launch with
// no bytes waits for its end.
__global__ void pace_ram(Link ram, int64_t bytes, int64_t *through) {
    if (threadIdx.x > 0) return;
    if (bytes) *through = ram.book(bytes, nanoseconds());
    else wait_until(*through);
}

struct Rates {
    int64_t extra_vram_fs, ram_fs;  // femtoseconds a byte
};

// Follows each pass of a step's experts, and takes the extra time that slower VRAM needs for its distinct ones. The
// last has `all_slots`, and holds the pool's answer back until the PC's RAM could have served both the pool and PCIe.
// The pool is told of that delay, so that the governor sees what it would on the PC.
__global__ void pace_experts(const int *experts, const int64_t *slots, const int64_t *all_slots, int pairs,
                             int64_t expert_bytes, int64_t ns, int64_t output_bytes, Rates rates, Links links,
                             Marks *marks, Doorbell *doorbell, gr_mailbox *mailbox) {
    __shared__ int named[MAX_PAIRS];
    await_inputs();
    int64_t start = nanoseconds();
    int me = threadIdx.x;
    named[me] = me < pairs ? experts[me] : -1;
    bool is_first = me < pairs, has_run = is_first && slots[me];
    bool is_missed = is_first && all_slots && !all_slots[me];
    __syncthreads();
    for (int other = 0; other < me && me < pairs; other++) is_first &= named[other] != named[me];
    int64_t in_vram = __syncthreads_count(is_first && has_run) * expert_bytes;
    int64_t in_ram = __syncthreads_count(is_first && is_missed) * expert_bytes;
    int64_t returned = __syncthreads_count(is_missed) * output_bytes;
    if (me > 0) return;
    ns += in_vram * rates.extra_vram_fs / 1000000;
    if (ns) wait_until(Link{&marks->vram, 1000}.book(ns, start) - LAUNCH_NS);
    if (!in_ram) return;

    wait_for_pool(doorbell, mailbox);
    int64_t busy = *(volatile int64_t *)&mailbox->busy_ns, now, needed;
    do {
        now = nanoseconds();
        needed = (in_ram + links.bytes(now) - marks->link_bytes) * rates.ram_fs / 1000000;
    } while (now - marks->began < min(needed, POOL_TIMEOUT_NS));
    int64_t beside_link = 1000000000000 / (1000000000000 / rates.ram_fs - 1000000000 / links.to_gpu.picoseconds_a_byte);
    needed = min(needed, in_ram * beside_link / 1000000);
    marks->pool_busy_ns = max(busy, marks->pool_busy_ns + needed);
    *(volatile int64_t *)&mailbox->busy_ns = marks->pool_busy_ns;
    wait_until(now + returned * links.to_gpu.picoseconds_a_byte / 1000 - LAUNCH_NS);
}

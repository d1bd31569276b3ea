// Choosing experts, and adding up their outputs. See mailbox.h for the protocol with the CPU pool.
#pragma once
#include "common.cuh"

constexpr int ROUTE_THREADS = 32 * GR_DECODE_ROWS;

// Windows resets the driver when a kernel runs for 2 s.
constexpr int64_t POOL_TIMEOUT_NS = 1500000000;

// The GPU's own side of the doorbell, in VRAM.
struct Doorbell {
    uint32_t rung;     // the number of the last request
    uint32_t stalled;  // a wait ran out. Nothing more is asked of the pool, and the host discards the step.
};

// By pair = row * USED + choice.
struct Routing {
    int *experts;
    float *weights;
    int64_t *slots;  // 0 where the CPU has the expert; null in prefill
};

struct Choice {
    int expert;
    float weight;
};

// One warp picks a row's experts, best first; lane i returns choice i. Any logits, NaNs too, give USED valid experts.
template <int EXPERTS, int USED, int SIGMOID>
GR_FN Choice choose_experts(const float *logits, int64_t row) {
    constexpr int EACH = ceil_div(EXPERTS, 32);
    int lane = threadIdx.x % 32, chosen = 0;
    uint32_t ranks[EACH], chosen_rank = 0;  // integers that sort as the logits do; 0 is out of the running
    GR_UNROLL for (int i = 0; i < EACH; i++) {
        uint32_t rank = rank_of(logits[row * EXPERTS + min(32 * i + lane, EXPERTS - 1)]);
        ranks[i] = 32 * i + lane < EXPERTS ? max(rank, 1u) : 0;
    }
    for (int choice = 0; choice < USED; choice++) {
        uint32_t best = 0, mine = 0;
        GR_UNROLL for (int i = 0; i < EACH; i++) best = max(best, ranks[i]);
        best = warp_max(best);
        GR_UNROLL for (int i = 0; i < EACH; i++) mine = max(mine, ranks[i] == best ? EXPERTS - (32u * i + lane) : 0u);
        int expert = EXPERTS - warp_max(mine);
        GR_UNROLL for (int i = 0; i < EACH; i++) ranks[i] = 32 * i + lane == expert ? 0 : ranks[i];
        if (lane == choice) chosen = expert, chosen_rank = best;
    }
    float logit = of_rank(chosen_rank);
    float top = __shfl_sync(WHOLE_WARP, logit, 0), share = SIGMOID ? gr_sigmoid(logit) : gr_exp(logit - top);
    share = lane < USED ? share : 0.0f;
    return {chosen, share / fold<32>(share)};
}

// Leaves only the logits of the USED highest sigmoid(logit) + bias. The others become minus infinity. A warp a row.
template <int EXPERTS, int USED>
__global__ void __launch_bounds__(32) choose_with_bias(float *logits, const float *bias) {
    constexpr int EACH = ceil_div(EXPERTS, 32);
    __shared__ float scores[32 * EACH], given[32 * EACH];
    int lane = threadIdx.x;
    float own[EACH], biases[EACH];
    logits += (int64_t)blockIdx.x * EXPERTS;
    GR_UNROLL for (int i = 0; i < EACH; i++) biases[i] = bias[min(32 * i + lane, EXPERTS - 1)];
    await_inputs();
    GR_UNROLL for (int i = 0; i < EACH; i++) own[i] = logits[min(32 * i + lane, EXPERTS - 1)];
    GR_UNROLL for (int i = 0; i < EACH; i++) {
        given[32 * i + lane] = own[i], scores[32 * i + lane] = gr_sigmoid(own[i]) + biases[i];
    }
    __syncthreads();
    int expert = choose_experts<EXPERTS, USED, 1>(scores, 0).expert;
    for (int i = lane; i < EXPERTS; i += 32) logits[i] = gr_float(0xff800000);
    __syncthreads();
    if (lane < USED) logits[expert] = given[expert];
}

// Routing outside the tier: for prefill, and for an MTP layer, whose experts lie in a row from `first_slot` on.
// A warp a row.
template <int EXPERTS, int USED, int SIGMOID = 0>
__global__ void __launch_bounds__(ROUTE_THREADS)
    route_rows(const float *logits, int rows, Routing routing, int64_t first_slot, int64_t slot_bytes) {
    await_inputs();
    int row = blockIdx.x * (ROUTE_THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32, pair = row * USED + lane;
    if (row >= rows) return;
    Choice choice = choose_experts<EXPERTS, USED, SIGMOID>(logits, row);
    if (lane >= USED) return;
    routing.experts[pair] = choice.expert, routing.weights[pair] = choice.weight;
    if (routing.slots) routing.slots[pair] = first_slot + choice.expert * slot_bytes;
}

// The clock is read before the flag: a shared GPU may stop this kernel for seconds, through no fault of the pool.
GR_FN void wait_for_pool(Doorbell *doorbell, const gr_mailbox *mailbox) {
    Doorbell now = *doorbell;
    if (now.stalled) return;
    for (int64_t time = nanoseconds(), deadline = time + POOL_TIMEOUT_NS;; time = nanoseconds()) {
        if (load_acquire(&mailbox->done) == now.rung) return;
        if (time > deadline) break;
    }
    doorbell->stalled = 1;
}

// The weighed sum of a row's experts in router order, wherever each ran, and then the shared expert if there is one.
// A thread four channels. Grid: (enough for HIDDEN, rows).
template <int USED, int HIDDEN>
__global__ void combine_experts(Routing routing, const float4 *outputs, const float4 *shared_output,
                                const float *shared_logit, Doorbell *doorbell, gr_mailbox *mailbox, float4 *out,
                                float scale) {
    constexpr int QUADS = HIDDEN / 4;
    int64_t row = blockIdx.y;
    int quad = min((int)(blockIdx.x * blockDim.x + threadIdx.x), QUADS - 1), lane = threadIdx.x % 32;
    // The routing was complete before the experts got going. These loads pass by any older copy in L1.
    int64_t pair = row * USED + min(lane, USED - 1);
    float own_weight = __ldcv(routing.weights + pair) * scale, weights[USED];
    uint32_t misses = routing.slots ? warp_sum(lane < USED && __ldcv(routing.slots + pair) == 0 ? 1 << lane : 0) : 0;
    float shared_weight = shared_logit ? sigmoid(__ldcv(shared_logit + row)) : 1.0f;
    GR_UNROLL for (int i = 0; i < USED; i++) weights[i] = __shfl_sync(WHOLE_WARP, own_weight, i);
    await_inputs();
    float4 shared = shared_output ? shared_output[row * QUADS + quad] : float4{}, parts[USED];
    GR_UNROLL for (int i = 0; i < USED; i++) parts[i] = outputs[(row * USED + i) * QUADS + quad];
    if (misses) {
        if (threadIdx.x == 0) wait_for_pool(doorbell, mailbox);
        __syncthreads();
        const float4 *from_pool = (const float4 *)gr_mailbox_arrays_of(mailbox, HIDDEN).outputs;
        GR_UNROLL for (int choice = 0; choice < USED; choice++) {
            if (misses >> choice & 1) parts[choice] = __ldcv(from_pool + (row * USED + choice) * QUADS + quad);
        }
    }
    float4 sum = {};
    GR_UNROLL for (int choice = 0; choice < USED; choice++) sum = add_scaled(sum, parts[choice], weights[choice]);
    if (blockIdx.x * blockDim.x + threadIdx.x < QUADS) out[row * QUADS + quad] = add_scaled(sum, shared, shared_weight);
}

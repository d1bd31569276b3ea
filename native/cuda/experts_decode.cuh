// A decode step's cached experts and shared expert, in exactly the arithmetic of arithmetic.h: a half-warp is 16 lanes.
// The grids are (blocks of outputs, jobs, rows); a row's jobs are its USED experts, and then the shared one.
// `slots` and `experts` are the Routing's.
#pragma once
#include "dot.cuh"

// The types and the form of an expert. A shared one is never BIASED, and has a WIDTH of 0 where there is none.
template <int GATE_, int UP_, int DOWN_, int WIDTH_, int BIASED_ = 0, int GATING_ = 0, int SCALED_ = 0>
struct Expert {
    static constexpr int GATE = GATE_, UP = UP_, DOWN = DOWN_, WIDTH = WIDTH_, BIASED = BIASED_;
    static constexpr int GATING = GATING_, SCALED = SCALED_;
    static constexpr int DOWN_ROWS_EACH = WIDTH > 1536 ? 2 : 4;  // of a half-warp, as in ops.py
};

constexpr int EXPAND_THREADS = GR_GROUP * GR_LANES, CONTRACT_THREADS = 256;
constexpr int CONTRACT_HOLD = 40;  // registers

// Asks for the block's COUNT of a matrix's ROWS.
template <int TYPE, int COLUMNS, int ROWS, int COUNT>
GR_FN void prefetch_rows(const uint8_t *matrix) {
    int first = blockIdx.x * COUNT, row_bytes = gr_row_bytes(TYPE, COLUMNS);
    if (threadIdx.x == 0 && first < ROWS) prefetch(matrix + first * row_bytes, min(COUNT, ROWS - first) * row_bytes);
}

// One group of the hidden activation.
template <class E, int HIDDEN>
GR_FN void expand_group(const uint8_t *gate, const uint8_t *up, const Activation &x, const Activation &hidden,
                        int64_t hidden_start, const ExpertBiases &biases, int expert, const float *scales) {
    __shared__ float group[2][GR_GROUP];
    int first = blockIdx.x * GR_GROUP, lane = threadIdx.x % GR_LANES, channel = first + threadIdx.x / GR_LANES;
    if (first >= E::WIDTH) return;
    gate += channel * gr_row_bytes(E::GATE, HIDDEN), up += channel * gr_row_bytes(E::UP, HIDDEN);
    float sums[2] = {};
    if constexpr (E::GATE == E::UP) {
        LaneWeights<E::GATE, HIDDEN, GR_LANES, 2>(gate, up - gate, lane).template add_terms<true>(x, sums);
    } else {
        float gated[1] = {}, linear[1] = {};
        LaneWeights<E::GATE, HIDDEN, GR_LANES, 1>(gate, 0, lane).template add_terms<true>(x, gated);
        LaneWeights<E::UP, HIDDEN, GR_LANES, 1>(up, 0, lane).template add_terms<true>(x, linear);
        sums[0] = gated[0], sums[1] = linear[0];
    }
    fold_each<GR_LANES>(sums, [&](int matrix, float sum) { group[matrix][channel - first] = sum; });
    __syncthreads();
    if (threadIdx.x >= GR_GROUP) return;
    float gated = group[0][threadIdx.x], linear = group[1][threadIdx.x];
    if constexpr (E::SCALED) gated *= scales[3 * expert], linear *= scales[3 * expert + 1];
    if constexpr (E::BIASED) {
        int at = expert * E::WIDTH + first + threadIdx.x;
        gated += biases.gate[at], linear += biases.up[at];
    }
    store_activation(hidden, hidden_start + first + threadIdx.x, gr_gated(E::GATING, gated, linear));
}

// The shared expert has the larger type, so its blocks start first.
GR_FN int my_job() { return gridDim.y - 1 - blockIdx.y; }

// Where a job's hidden activation starts.
template <class Routed, class Shared>
GR_FN int hidden_start() {
    return (blockIdx.z * gridDim.y + blockIdx.y) * (Routed::WIDTH > Shared::WIDTH ? Routed::WIDTH : Shared::WIDTH);
}

template <int HIDDEN, int USED, class Routed, class Shared>
__global__ void __launch_bounds__(EXPAND_THREADS, 2)
    expand_experts(const int64_t *slots, int up_offset, const uint8_t *shared_gate, const uint8_t *shared_up,
                   Activation x, Activation hidden, const int *experts, ExpertBiases biases) {
    int row = blockIdx.z, job = my_job(), start = hidden_start<Routed, Shared>();
    if (job < USED) {
        await_inputs();
        const uint8_t *slot = (const uint8_t *)slots[row * USED + job];
        int expert = Routed::BIASED || Routed::SCALED ? experts[row * USED + job] : 0;
        if (slot) {
            expand_group<Routed, HIDDEN>(slot, slot + up_offset, x.from(row * HIDDEN), hidden, start, biases, expert,
                                         biases.scales);
        }
    } else if constexpr (Shared::WIDTH > 0) {
        if (row == 0) prefetch_rows<Shared::GATE, HIDDEN, Shared::WIDTH, GR_GROUP>(shared_gate);
        if (row == 0) prefetch_rows<Shared::UP, HIDDEN, Shared::WIDTH, GR_GROUP>(shared_up);
        await_inputs();
        expand_group<Shared, HIDDEN>(shared_gate, shared_up, x.from(row * HIDDEN), hidden, start, biases, 0,
                                     biases.shared_scales);
    }
}

// Down's rows are short, so a half-warp takes several to keep enough loads in flight. Where their last units leave most
// lanes idle, it does those of all its rows in one step, and hands each term to the lane that it belongs to.
template <class E, int HIDDEN, int EACH = E::DOWN_ROWS_EACH>
GR_FN void contract_rows(const uint8_t *down, const Activation &hidden, const float *bias, float scale, float *out) {
    constexpr int UNITS = units_in(E::DOWN, E::WIDTH);
    constexpr int LAST = UNITS > GR_LANES && UNITS % GR_LANES * EACH == GR_LANES ? UNITS % GR_LANES : 0;
    int lane = threadIdx.x % GR_LANES, row_bytes = gr_row_bytes(E::DOWN, E::WIDTH);
    int first = (blockIdx.x * CONTRACT_THREADS + threadIdx.x) / GR_LANES * EACH;
    if (first >= HIDDEN) return;
    uint32_t last_unit = UNITS - LAST + lane % max(LAST, 1);
    LaneWeights<E::DOWN, E::WIDTH, GR_LANES, EACH, CONTRACT_HOLD, UNITS - LAST> rows(down + first * row_bytes,
                                                                                     row_bytes, lane);
    WeightUnit<E::DOWN> last;
    if constexpr (LAST > 0) last = {down + (first + lane / LAST) * row_bytes, last_unit};
    finish_loading();

    float sums[EACH] = {};
    rows.template add_terms<true>(hidden, sums);
    if constexpr (LAST > 0) {
        float term = InputUnit<E::DOWN>(hidden, last_unit).template added_to<true>(0.0f, last);
        GR_UNROLL for (int i = 0; i < EACH; i++) {
            float handed = __shfl_sync(WHOLE_WARP, term, (threadIdx.x + i * LAST) % 32);
            if (lane < LAST) sums[i] += handed;
        }
    }
    fold_each<GR_LANES>(sums, [&](int i, float sum) {
        if constexpr (E::SCALED) sum *= scale;
        out[first + i] = E::BIASED ? sum + bias[first + i] : sum;
    });
}

template <int HIDDEN, int USED, class Routed, class Shared>
__global__ void __launch_bounds__(CONTRACT_THREADS, 4)
    contract_experts(const int64_t *slots, int down_offset, const uint8_t *shared_down, Activation hidden,
                     float *outputs, float *shared_output, const int *experts, ExpertBiases biases) {
    constexpr int EACH = Routed::DOWN_ROWS_EACH, OUTPUTS = CONTRACT_THREADS / GR_LANES * EACH;
    int row = blockIdx.z, job = my_job();
    Activation mine = hidden.from(hidden_start<Routed, Shared>());
    if (job < USED) {
        // The slots were chosen before expand_experts got going. This load passes by any older copy in L1.
        const uint8_t *slot = (const uint8_t *)__ldcv(slots + row * USED + job);
        if (slot) prefetch_rows<Routed::DOWN, Routed::WIDTH, HIDDEN, OUTPUTS>(slot + down_offset);
        await_inputs();
        const float *bias = Routed::BIASED ? biases.down + experts[row * USED + job] * HIDDEN : nullptr;
        float scale = Routed::SCALED ? biases.scales[3 * experts[row * USED + job] + 2] : 1.0f;
        float *out = outputs + (row * USED + job) * HIDDEN;
        if (slot) contract_rows<Routed, HIDDEN>(slot + down_offset, mine, bias, scale, out);
    } else if constexpr (Shared::WIDTH > 0) {
        prefetch_rows<Shared::DOWN, Shared::WIDTH, HIDDEN, OUTPUTS>(shared_down);
        await_inputs();
        float scale = Shared::SCALED ? biases.shared_scales[2] : 1.0f;
        contract_rows<Shared, HIDDEN, EACH>(shared_down, mine, nullptr, scale, shared_output + row * HIDDEN);
    }
}

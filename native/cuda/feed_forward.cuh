// A decode step's dense feed-forward block. It has the arithmetic of an expert, so the CPU may take its place.
// All ROWS rows share one pass over the weights, and are computed whatever the last ones hold.
#pragma once
#include "experts_decode.cuh"

constexpr int DENSE_THREADS = 128;

// With a `slot`, the others are offsets from the address that it holds, which is 0 if the CPU has the block.
// Without one, they are addresses.
struct Matrices {
    const int64_t *slot;
    int64_t gate, up, down;
    const float *scales;  // of the three, if SCALED

    GR_FN int64_t start() const { return slot ? __ldcv(slot) : 0; }
};

// A block makes one group of channels, for every row. Grid: (WIDTH / GR_GROUP).
template <int HIDDEN, class E, int ROWS>
__global__ void __launch_bounds__(EXPAND_THREADS, ROWS == 1 ? 2 : 1)
    expand_dense(Matrices matrices, Activation x, Activation hidden) {
    __shared__ float group[2 * ROWS][GR_GROUP];
    await_inputs();
    int64_t start = matrices.start();
    if (matrices.slot && !start) return;
    const uint8_t *gate = (const uint8_t *)(start + matrices.gate), *up = (const uint8_t *)(start + matrices.up);
    prefetch_rows<E::GATE, HIDDEN, E::WIDTH, GR_GROUP>(gate);
    prefetch_rows<E::UP, HIDDEN, E::WIDTH, GR_GROUP>(up);
    int first = blockIdx.x * GR_GROUP, lane = threadIdx.x % GR_LANES, own = threadIdx.x / GR_LANES;
    gate += (first + own) * gr_row_bytes(E::GATE, HIDDEN), up += (first + own) * gr_row_bytes(E::UP, HIDDEN);
    if constexpr (E::GATE == E::UP) {
        float sums[2 * ROWS] = {};
        LaneWeights<E::GATE, HIDDEN, GR_LANES, 2>(gate, up - gate, lane).template add_terms<true>(x, sums);
        fold_each<GR_LANES>(sums, [&](int index, float sum) { group[index][own] = sum; });
    } else {
        float gated[ROWS] = {}, linear[ROWS] = {};
        LaneWeights<E::GATE, HIDDEN, GR_LANES, 1>(gate, 0, lane).template add_terms<true>(x, gated);
        LaneWeights<E::UP, HIDDEN, GR_LANES, 1>(up, 0, lane).template add_terms<true>(x, linear);
        fold_each<GR_LANES>(gated, [&](int row, float sum) { group[row][own] = sum; });
        fold_each<GR_LANES>(linear, [&](int row, float sum) { group[ROWS + row][own] = sum; });
    }
    __syncthreads();
    for (int row = threadIdx.x / 32, channel = threadIdx.x % 32; row < ROWS; row += EXPAND_THREADS / 32) {
        float gated = group[row][channel], linear = group[ROWS + row][channel];
        if constexpr (E::SCALED) gated *= matrices.scales[0], linear *= matrices.scales[1];
        store_activation(hidden, row * E::WIDTH + first + channel, gr_gated(E::GATING, gated, linear));
    }
}

// Down's rows are long, so a half-warp takes just one. Grid: (HIDDEN * GR_LANES / DENSE_THREADS).
template <int HIDDEN, class E, int ROWS>
__global__ void __launch_bounds__(DENSE_THREADS, ROWS <= 2 ? 4 : 2)
    contract_dense(Matrices matrices, Activation hidden, float *out) {
    int64_t start = matrices.start();  // the slot was chosen before expand_dense got going
    bool is_here = start || !matrices.slot;
    const uint8_t *down = (const uint8_t *)(start + matrices.down);
    if (is_here) prefetch_rows<E::DOWN, E::WIDTH, HIDDEN, DENSE_THREADS / GR_LANES>(down);
    await_inputs();
    if (!is_here) return;
    int channel = (blockIdx.x * DENSE_THREADS + threadIdx.x) / GR_LANES;
    float sums[ROWS] = {};
    down += channel * gr_row_bytes(E::DOWN, E::WIDTH);
    LaneWeights<E::DOWN, E::WIDTH, GR_LANES, 1> weights(down, 0, threadIdx.x % GR_LANES);
    weights.template add_terms<true, ROWS <= 4 ? 4 : 2>(hidden, sums);
    float scale = E::SCALED ? matrices.scales[2] : 1.0f;
    fold_each<GR_LANES>(sums, [&](int row, float sum) { out[row * HIDDEN + channel] = sum * scale; });
}

// A batch's routed experts on tensor cores, straight from their packed weights.
//
// Weight rows are a tile's 16 rows and tokens its 8 columns, so an expert with few tokens wastes little. An output is
// summed in one fixed order, so its bits depend neither on the other tokens nor on where the expert is held.
#pragma once
#include "common.cuh"

constexpr int BATCH_THREADS = 256, BATCH_TOKENS = 96, BATCH_COLUMNS = 4 * GR_GROUP;

// The batch's (row, choice) pairs, sorted by expert.
struct ExpertWork {
    const int64_t *slots;   // by expert
    const int64_t *starts;  // by expert, and one more: where its pairs start in `pairs`
    const int64_t *pairs;
    int64_t first_expert;   // of this launch, whose grid is (blocks of outputs, experts, any)
};

template <int TYPE, int COLUMNS>
GR_FN void load_group_as_halves(const uint8_t *row, int group, uint32_t (&halves)[16]) {
    float values[GR_GROUP];
    gr_dequantize_group(TYPE, row, min(group, COLUMNS / GR_GROUP - 1), values);
    GR_UNROLL for (int i = 0; i < 16; i++) halves[i] = to_halves(values[2 * i], values[2 * i + 1]);
}

// Lanes 4g to 4g + 3 of a warp name two weight rows, `upper` and `lower`, and each unpacks one whole group of both at
// a time. For each of the expert's pairs one of them calls `store(pair, upper's output, lower's output)`.
// Row `pair / PAIRS_A_ROW` of `x` is a pair's input.
template <int UPPER, int LOWER, int COLUMNS, int PAIRS_A_ROW, class Store>
GR_FN void multiply_expert(const ExpertWork &work, const uint8_t *upper, const uint8_t *lower, const uint4 *x,
                           Store store) {
    constexpr int QUADS = BATCH_COLUMNS / 8;
    __shared__ uint4 inputs[BATCH_TOKENS][QUADS + 4];  // quad i of group t at 4i + t; the padding spreads the banks
    __shared__ int pairs[BATCH_TOKENS];
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, expert = work.first_expert + blockIdx.y;
    int end = work.starts[expert + 1];
    for (int first = work.starts[expert] + blockIdx.z * BATCH_TOKENS; first < end; first += gridDim.z * BATCH_TOKENS) {
        int tokens = min(BATCH_TOKENS, end - first);
        __syncthreads();
        if (threadIdx.x < BATCH_TOKENS) pairs[threadIdx.x] = work.pairs[first + min((int)threadIdx.x, tokens - 1)];
        __syncthreads();
        float sums[BATCH_TOKENS / 8][4] = {};
        for (int column = 0; column < COLUMNS; column += BATCH_COLUMNS) {
            constexpr int LOADS = BATCH_TOKENS * QUADS / BATCH_THREADS;
            int quad = threadIdx.x % QUADS;
            uint4 loaded[LOADS];
            GR_UNROLL for (int i = 0; i < LOADS; i++) {
                int token = (i * BATCH_THREADS + threadIdx.x) / QUADS;
                bool live = token < tokens && column + 8 * quad < COLUMNS;
                int64_t row = pairs[token] / PAIRS_A_ROW;
                loaded[i] = live ? __ldg(x + (row * COLUMNS + column) / 8 + quad) : uint4{};
            }
            uint32_t above[16], below[16];
            load_group_as_halves<UPPER, COLUMNS>(upper, column / GR_GROUP + t, above);
            load_group_as_halves<LOWER, COLUMNS>(lower, column / GR_GROUP + t, below);
            __syncthreads();
            GR_UNROLL for (int i = 0; i < LOADS; i++) {
                inputs[(i * BATCH_THREADS + threadIdx.x) / QUADS][quad % 4 * 4 + quad / 4] = loaded[i];
            }
            __syncthreads();
            GR_UNROLL for (int tile = 0; tile < BATCH_TOKENS / 8; tile++) {
                if (8 * tile >= tokens) break;
                GR_UNROLL for (int i = 0; i < 4; i++) {
                    uint4 in = inputs[8 * tile + g][4 * i + t];
                    const uint32_t *a = above + 4 * i, *b = below + 4 * i;
                    multiply_tiles(sums[tile], {a[0], b[0], a[1], b[1]}, {in.x, in.y});
                    multiply_tiles(sums[tile], {a[2], b[2], a[3], b[3]}, {in.z, in.w});
                }
            }
        }
        GR_UNROLL for (int i = 0; i < BATCH_TOKENS / 4; i++) {
            int token = i / 2 * 8 + 2 * t + i % 2;
            if (token < tokens) store((int64_t)pairs[token], sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
        }
    }
}

// hidden (pairs, WIDTH) = swiglu(gate x, up x). A block makes 64 channels.
template <int GATE, int UP, int HIDDEN, int WIDTH, int USED, int BIASED = 0, int CLAMPED = 0>
__global__ void __launch_bounds__(BATCH_THREADS, 2)
    expand_batch(ExpertWork work, int up_offset, const uint4 *x, uint16_t *hidden, ExpertBiases biases) {
    const uint8_t *slot = (const uint8_t *)work.slots[work.first_expert + blockIdx.y];
    int channel = (blockIdx.x * BATCH_THREADS + threadIdx.x) / 4, row = min(channel, WIDTH - 1);
    const uint8_t *gate = slot + row * gr_row_bytes(GATE, HIDDEN),
                  *up = slot + up_offset + row * gr_row_bytes(UP, HIDDEN);
    multiply_expert<GATE, UP, HIDDEN, USED>(work, gate, up, x, [&](int64_t pair, float gated, float linear) {
        if constexpr (BIASED) {
            int64_t at = (work.first_expert + blockIdx.y) * WIDTH + row;
            gated += biases.gate[at], linear += biases.up[at];
        }
        if (channel >= WIDTH) return;
        hidden[pair * WIDTH + channel] = to_half(CLAMPED ? gr_clamped_swiglu(gated, linear) : gr_swiglu(gated, linear));
    });
}

// outputs (pairs, HIDDEN) = down hidden. A block makes 128 channels.
template <int DOWN, int HIDDEN, int WIDTH, int BIASED = 0>
__global__ void __launch_bounds__(BATCH_THREADS, 2)
    contract_batch(ExpertWork work, int down_offset, const uint4 *hidden, float2 *outputs, ExpertBiases biases) {
    const uint8_t *slot = (const uint8_t *)work.slots[work.first_expert + blockIdx.y];
    int channel = (blockIdx.x * BATCH_THREADS + threadIdx.x) / 4 * 2;
    const uint8_t *even = slot + down_offset + min(channel, HIDDEN - 2) * gr_row_bytes(DOWN, WIDTH);
    const uint8_t *odd = even + gr_row_bytes(DOWN, WIDTH);
    multiply_expert<DOWN, DOWN, WIDTH, 1>(work, even, odd, hidden, [&](int64_t pair, float first, float second) {
        if constexpr (BIASED) {
            const float *bias = biases.down + (work.first_expert + blockIdx.y) * HIDDEN + min(channel, HIDDEN - 2);
            first += bias[0], second += bias[1];
        }
        if (channel < HIDDEN) outputs[(pair * HIDDEN + channel) / 2] = {first, second};
    });
}

// A decode step's hyper-connection, in two kernels: down to the low rank, and up again to the block's input.
//
// The down matrix is linear, so it can take each stream before its rms is known, and the first kernel needs no other.
#pragma once
#include "dot.cuh"
#include "residual.cuh"

constexpr int LOWER_OUTPUTS = 10;  // of a block: its weights fill a thread's registers
constexpr int MIX_HOLD = 80;       // registers

// INJECT is the type of the inject matrix, or -1 for none.
template <int HIDDEN_, int STREAMS_, int RANK_, int DOWN_, int INJECT_, int UP_>
struct Hyper {
    static constexpr int HIDDEN = HIDDEN_, STREAMS = STREAMS_, RANK = RANK_;
    static constexpr int DOWN = DOWN_, INJECT = INJECT_, UP = UP_;
    static constexpr int RUNS = HIDDEN / GR_RUN, THREADS = ceil_div(RUNS, 32) * 32;
    // What each stream of a row passes on: its share of the low-rank logits, of the inject logits, and 1 / rms.
    static constexpr int INVERSE_RMS = RANK + STREAMS, SHARES = INVERSE_RMS + 1;
};

// Eight values of a row of any type.
template <int TYPE>
GR_FN void load_run(const uint8_t *row, int run, float (&values)[GR_RUN]) {
    if constexpr (GR_IS_FLOAT(TYPE)) {
        gr_unpack_run(TYPE, row, run, values);
    } else {
        float group[GR_GROUP];
        gr_dequantize_group(TYPE, row, run / 4, group);
        GR_UNROLL for (int i = 0; i < GR_GROUP; i++) {
            if (i < GR_RUN || i / GR_RUN == run % 4) values[i % GR_RUN] = group[i];
        }
    }
}

// A thread keeps its eight columns of the block's rows, times the norm's weights, in registers for all the step's
// rows. Every block does the write for itself, and the first stores it; `streams` is not the array that it reads.
// Grid: (the blocks of the down matrix and then of the inject matrix, STREAMS).
template <class M, int ROWS>
__global__ void __launch_bounds__(M::THREADS, 1)
    lower_streams(Write write, float4 *streams, const uint8_t *norm, const uint8_t *down, const uint8_t *inject,
                  float epsilon, float *shares) {
    constexpr int COLUMNS = M::STREAMS * M::HIDDEN, WARPS = M::THREADS / 32, OUTPUTS = LOWER_OUTPUTS;
    constexpr int SUMS = (OUTPUTS + 4) / 4 * 4;  // the outputs' and the squares', padded to fold in fewer steps
    __shared__ float of_warp[WARPS][ROWS][SUMS];
    constexpr int DOWN_BLOCKS = ceil_div(M::RANK, OUTPUTS);
    bool lowers = blockIdx.x < DOWN_BLOCKS;
    int first = lowers ? blockIdx.x * OUTPUTS : M::RANK + (blockIdx.x - DOWN_BLOCKS) * OUTPUTS;
    int stream = blockIdx.y, run = min((int)threadIdx.x, M::RUNS - 1);
    int warp = threadIdx.x / 32, in_row = stream * M::RUNS + run;
    bool live = threadIdx.x < M::RUNS;
    float weights[OUTPUTS][GR_RUN], scales[GR_RUN];
    if (M::INJECT < 0 || lowers) {
        GR_UNROLL for (int i = 0; i < OUTPUTS; i++) {
            load_run<M::DOWN>(down + min(first + i, M::RANK - 1) * gr_row_bytes(M::DOWN, COLUMNS), in_row, weights[i]);
        }
    } else if constexpr (M::INJECT >= 0) {
        GR_UNROLL for (int i = 0; i < OUTPUTS; i++) {
            int output = min(first + i - M::RANK, M::STREAMS - 1);
            load_run<M::INJECT>(inject + output * gr_row_bytes(M::INJECT, COLUMNS), in_row, weights[i]);
        }
    }
    load_run<GR_F32>(norm, in_row, scales);
    GR_UNROLL for (int i = 0; i < OUTPUTS * GR_RUN; i++) {
        weights[i / GR_RUN][i % GR_RUN] *= live ? scales[i % GR_RUN] : 0.0f;
    }
    await_inputs();

    constexpr int AHEAD = 3;  // rows whose loads are in flight
    float4 before[ROWS][2], added[ROWS][2];
    const float4 *earlier = (const float4 *)write.streams, *block_output = (const float4 *)write.output;
    auto load_row = [&](int row) {
        GR_UNROLL for (int half = 0; half < 2; half++) {
            before[row][half] = earlier ? earlier[row * (COLUMNS / 4) + 2 * in_row + half] : float4{};
            added[row][half] = block_output ? block_output[2 * (row * M::RUNS + run) + half] : float4{};
        }
    };
    GR_UNROLL for (int row = 0; row < AHEAD && row < ROWS; row++) load_row(row);
    float share_of_lane = write.share<M::STREAMS>(threadIdx.x % 32 % ROWS, stream);
    GR_UNROLL for (int row = 0; row < ROWS; row++) {
        float share = ROWS > 1 ? __shfl_sync(WHOLE_WARP, share_of_lane, row) : share_of_lane, sums[SUMS] = {};
        float4 low = add_scaled(before[row][0], added[row][0], share);
        float4 high = add_scaled(before[row][1], added[row][1], share);
        if (row + AHEAD < ROWS) load_row(row + AHEAD);
        if (blockIdx.x == 0 && live) {
            streams[row * (COLUMNS / 4) + 2 * in_row] = low, streams[row * (COLUMNS / 4) + 2 * in_row + 1] = high;
        }
        float values[GR_RUN] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        GR_UNROLL for (int i = 0; i < OUTPUTS * GR_RUN; i++) {
            sums[i % OUTPUTS] = fmaf(weights[i % OUTPUTS][i / OUTPUTS], values[i / OUTPUTS], sums[i % OUTPUTS]);
        }
        sums[OUTPUTS] = live ? dot(low, low) + dot(high, high) : 0.0f;
        fold_each<32>(sums, [&](int index, float sum) { of_warp[warp][row][index] = sum; });
    }
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.x; i < ROWS * OUTPUTS; i += M::THREADS) {
        int row = i / OUTPUTS, output = first + i % OUTPUTS;
        float sum = 0.0f, squares = 0.0f, *mine = shares + (row * M::STREAMS + stream) * M::SHARES;
        GR_UNROLL for (int w = 0; w < WARPS; w++) {
            sum += of_warp[w][row][i % OUTPUTS], squares += of_warp[w][row][OUTPUTS];
        }
        float scale = inverse_rms(squares, M::HIDDEN, epsilon);
        if (output < (lowers ? M::RANK : M::INVERSE_RMS)) mine[output] = sum * scale;
        if (output == 0) mine[M::INVERSE_RMS] = scale;
    }
}

// Silu, the up matrix, the gates and the mean over streams. A block makes one group of 32 channels, so that it can
// quantise it, and LANES threads share a channel's gates. Grid: HIDDEN / 32, and one more to finish the inject logits.
template <class M, int LANES, int ROWS>
__global__ void __launch_bounds__(32 * LANES, 1)
    mix_streams(const float *shares, const float *streams, const float *norm, const uint8_t *up, float *inject,
                Activation out) {
    constexpr int THREADS = 32 * LANES, STREAMS = M::STREAMS, RANK = M::RANK, HIDDEN = M::HIDDEN,
                  GATES = STREAMS * ROWS;
    __shared__ uint4 runs[2][ROWS * RANK / GR_RUN], codes[4][ROWS * RANK / GR_GROUP];
    __shared__ uint2 scales[ROWS * RANK / GR_GROUP];
    __shared__ float gated[GATES][33];  // by stream and then row; the odd length spreads the banks
    Activation low = {nullptr, nullptr, {runs[0], runs[1]}, {codes[0], codes[1]}, {codes[2], codes[3]},
                      GR_IS_FLOAT(M::UP) ? nullptr : (gr_group_scale *)scales};
    int row_bytes = gr_row_bytes(M::UP, RANK), first = min((int)blockIdx.x * 32, HIDDEN - 32);
    int channel = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    if (threadIdx.x < STREAMS) prefetch(norm + threadIdx.x * HIDDEN + first, 128);
    LaneWeights<M::UP, RANK, LANES, STREAMS, MIX_HOLD> weights(up + (first + channel) * row_bytes, HIDDEN * row_bytes,
                                                               lane);
    await_inputs();

    auto total = [&](int row, int output) {
        float sum = 0.0f;
        GR_UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            sum += shares[(row * STREAMS + stream) * M::SHARES + output];
        }
        return sum;
    };
    if (blockIdx.x == HIDDEN / 32) {
#pragma unroll 1
        for (int i = threadIdx.x; i < GATES; i += THREADS) inject[i] = total(i / STREAMS, RANK + i % STREAMS);
        return;
    }
    float logits[ceil_div(ROWS * RANK, THREADS)], inputs[ceil_div(GATES, LANES)];
    GR_UNROLL for (int i = 0; i < ceil_div(ROWS * RANK, THREADS); i++) {
        int at = min(i * THREADS + (int)threadIdx.x, ROWS * RANK - 1);
        logits[i] = total(at / RANK, at % RANK);
    }
    GR_UNROLL for (int i = 0; i < ceil_div(GATES, LANES); i++) {
        int gate = min(i * LANES + (int)threadIdx.x / 32, GATES - 1), stream = gate / ROWS;
        int of_row = gate % ROWS * STREAMS + stream, element = first + threadIdx.x % 32;
        float scale = shares[of_row * M::SHARES + M::INVERSE_RMS];
        inputs[i] = streams[of_row * HIDDEN + element] * scale * norm[stream * HIDDEN + element];
    }
    GR_UNROLL for (int i = 0; i < ceil_div(ROWS * RANK, THREADS); i++) {
        int at = i * THREADS + threadIdx.x;
        if (at < ROWS * RANK) store_activation(low, at, silu(logits[i] / STREAMS));
    }
    GR_UNROLL for (int i = 0; i < ceil_div(GATES, LANES); i++) {
        if (i * LANES + threadIdx.x / 32 < GATES) gated[i * LANES + threadIdx.x / 32][threadIdx.x % 32] = inputs[i];
    }
    __syncthreads();

    float sums[GATES] = {};
    weights.template add_terms<false>(low, sums);
    fold_each<LANES>(sums, [&](int gate, float logit) { gated[gate][channel] *= sigmoid(logit); });
    __syncthreads();

#pragma unroll 1
    for (int row = threadIdx.x / 32; row < ROWS; row += LANES) {
        float sum = 0.0f;
        GR_UNROLL for (int stream = 0; stream < STREAMS; stream++) sum += gated[stream * ROWS + row][threadIdx.x % 32];
        store_activation(out, row * HIDDEN + first + threadIdx.x % 32, sum / STREAMS);
    }
}

// Attention residuals: a block's input from the streams of the layers before. See models/depth_blocks.py.
#pragma once
#include "common.cuh"

struct DepthMix {
    const float *query;
    int64_t mask;  // a bit for each stream that it reads
};

// The whole block stores rms(values) * norm, or the plain rms if `norm` is null.
template <int HIDDEN, int THREADS>
GR_FN void store_normalized(const float (&values)[HIDDEN / THREADS], const float *norm, float epsilon,
                            const Activation &out, int64_t start) {
    constexpr int EACH = HIDDEN / THREADS;
    float squares = 0.0f, weighed[EACH];
    GR_UNROLL for (int i = 0; i < EACH; i++) weighed[i] = norm ? norm[i * THREADS + threadIdx.x] : 1.0f;
    GR_UNROLL for (int i = 0; i < EACH; i++) squares = fmaf(values[i], values[i], squares);
    float scale = inverse_rms(block_sum<THREADS>(squares), HIDDEN, epsilon);
    GR_UNROLL for (int i = 0; i < EACH; i++) weighed[i] *= values[i] * scale;
    store_activations<THREADS>(out, start, weighed);
}

// `out` gets the normalised mix, and `plain` the mix as it is, unless that is null. With a message, each of their rows
// is the input and then the message. Grid: (1, or 2 with a message; rows).
template <int HIDDEN, int STREAMS, int THREADS>
__global__ void __launch_bounds__(THREADS) mix_depth(const float *streams, DepthMix input, DepthMix message,
                                                     float depth_epsilon, float *plain, const float *norm,
                                                     float epsilon, Activation out) {
    static_assert(STREAMS <= 32, "a lane weighs each");
    constexpr int EACH = HIDDEN / THREADS, WARPS = THREADS / 32, TOGETHER = ceil_div(24 >> FEWER_LOADS, EACH);
    __shared__ float of_warp[WARPS][2 * STREAMS];  // each stream's sum of squares, and its product with the query
    DepthMix mix = blockIdx.x ? message : input;
    int64_t row = blockIdx.y, start = (row * gridDim.x + blockIdx.x) * HIDDEN;
    int lane = threadIdx.x % 32;
    float query[EACH], mixed[EACH] = {};
    auto reads = [&](int stream) { return stream < STREAMS && (mix.mask >> stream & 1); };
    streams += row * STREAMS * HIDDEN + threadIdx.x;
    GR_UNROLL for (int i = 0; i < EACH; i++) query[i] = mix.query[i * THREADS + threadIdx.x];
    await_inputs();
    for (int first = 0; first < STREAMS; first += TOGETHER) {
        float sums[2 * TOGETHER] = {};
        GR_UNROLL for (int i = 0; i < TOGETHER * EACH; i++) {
            int own = i / EACH;
            float value = reads(first + own) ? streams[first * HIDDEN + i * THREADS] : 0.0f;
            sums[2 * own] = fmaf(value, value, sums[2 * own]);
            sums[2 * own + 1] = fmaf(value, query[i % EACH], sums[2 * own + 1]);
        }
        fold_each<32>(sums, [&](int index, float sum) {
            if (2 * first + index < 2 * STREAMS) of_warp[threadIdx.x / 32][2 * first + index] = sum;
        });
    }
    __syncthreads();

    float squares = 0.0f, product = 0.0f;
    GR_UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const float *sums = of_warp[warp] + 2 * min(lane, STREAMS - 1);
        squares += sums[0], product += sums[1];
    }
    float factor = inverse_rms(squares, HIDDEN, depth_epsilon), score = product * factor / sqrtf((float)HIDDEN);
    float top = of_rank(warp_max(reads(lane) ? rank_of(score) : 0)), share = reads(lane) ? expf(score - top) : 0.0f;
    share *= factor / fold<32>(share);
#pragma unroll TOGETHER
    for (int stream = 0; stream < STREAMS; stream++) {
        float weight = __shfl_sync(WHOLE_WARP, share, stream);
        GR_UNROLL for (int i = 0; i < EACH; i++) {
            mixed[i] = fmaf(weight, reads(stream) ? streams[stream * HIDDEN + i * THREADS] : 0.0f, mixed[i]);
        }
    }
    GR_UNROLL for (int i = 0; i < EACH && plain; i++) plain[start + i * THREADS + threadIdx.x] = mixed[i];
    store_normalized<HIDDEN, THREADS>(mixed, norm, epsilon, out, start);
}

// `pairs` is mix_depth's `plain`. A block a row.
template <int HIDDEN, int THREADS>
__global__ void __launch_bounds__(THREADS) add_message(const float *pairs, const float *gain, const float *forget,
                                                       const float *norm, float epsilon, Activation out) {
    int64_t start = (int64_t)blockIdx.x * HIDDEN;
    float values[HIDDEN / THREADS];
    await_inputs();
    GR_UNROLL for (int i = 0; i < HIDDEN / THREADS; i++) {
        int64_t at = start + i * THREADS + threadIdx.x;
        values[i] = gr_with_message(pairs[start + at], pairs[start + at + HIDDEN], gain[at], forget[at]);
    }
    store_normalized<HIDDEN, THREADS>(values, norm, epsilon, out, start);
}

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
    constexpr int EACH = HIDDEN / THREADS;
    DepthMix mix = blockIdx.x ? message : input;
    int64_t row = blockIdx.y, start = (row * gridDim.x + blockIdx.x) * HIDDEN;
    float query[EACH], mixed[EACH] = {}, top = -3.0e38f, total = 0.0f;
    GR_UNROLL for (int i = 0; i < EACH; i++) query[i] = mix.query[i * THREADS + threadIdx.x];
    await_inputs();
    for (int stream = 0; stream < STREAMS; stream++) {
        if (!(mix.mask >> stream & 1)) continue;
        float values[EACH], squares = 0.0f, product = 0.0f;
        GR_UNROLL for (int i = 0; i < EACH; i++) {
            values[i] = streams[(row * STREAMS + stream) * HIDDEN + i * THREADS + threadIdx.x];
            squares = fmaf(values[i], values[i], squares), product = fmaf(values[i], query[i], product);
        }
        float factor = inverse_rms(block_sum<THREADS>(squares), HIDDEN, depth_epsilon);
        float score = block_sum<THREADS>(product) * factor / sqrtf((float)HIDDEN), highest = fmaxf(top, score);
        float fade = expf(top - highest), share = expf(score - highest);
        top = highest, total = fmaf(total, fade, share);
        GR_UNROLL for (int i = 0; i < EACH; i++) mixed[i] = fmaf(mixed[i], fade, share * factor * values[i]);
    }
    GR_UNROLL for (int i = 0; i < EACH; i++) {
        mixed[i] /= total;
        if (plain) plain[start + i * THREADS + threadIdx.x] = mixed[i];
    }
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

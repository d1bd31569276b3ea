// Writing to the residual streams and reading from them.
#pragma once
#include "common.cuh"

// The last block's output, which the next kernel to read the streams adds to them first.
struct Write {
    const float *streams;  // (rows, STREAMS, HIDDEN), or null if they hold nothing yet
    const float *output;   // (rows, HIDDEN), or null if nothing waits to be added
    const float *inject;   // (rows, STREAMS) logits that weigh the output, or null to use `scale`
    float scale;
    alignas(8) float kept;  // multiplies `streams`, where there are no hyper-connections

    template <int STREAMS>
    GR_FN float share(int64_t row, int stream) const {
        return inject ? 2.0f * sigmoid(inject[row * STREAMS + stream] / STREAMS) : scale;
    }
};

// Does the write into `streams`, then normalises a stream for the next block, unless `norm` is null.
// Grid: (STREAMS, rows).
template <int HIDDEN, int STREAMS, int THREADS>
__global__ void __launch_bounds__(THREADS)
    write_and_normalize(Write write, float *streams, const float *norm, float epsilon, Activation out) {
    constexpr int EACH = HIDDEN / THREADS;
    int stream = blockIdx.x;
    int64_t row = blockIdx.y, start = (row * STREAMS + stream) * HIDDEN;
    float values[EACH], added[EACH], weights[EACH], squares = 0.0f;
    GR_UNROLL for (int i = 0; i < EACH; i++) weights[i] = norm ? norm[stream * HIDDEN + i * THREADS + threadIdx.x] : 1;
    await_inputs();
    GR_UNROLL for (int i = 0; i < EACH; i++) {
        int channel = i * THREADS + threadIdx.x;
        values[i] = write.streams ? write.streams[start + channel] : 0.0f;
        added[i] = write.output ? write.output[row * HIDDEN + channel] : 0.0f;
    }
    float share = write.share<STREAMS>(row, stream);
    GR_UNROLL for (int i = 0; i < EACH; i++) {
        values[i] = fmaf(share, added[i], write.kept * values[i]);
        streams[start + i * THREADS + threadIdx.x] = values[i];
        squares = fmaf(values[i], values[i], squares);
    }
    float scale = norm ? inverse_rms(block_sum<THREADS>(squares), HIDDEN, epsilon) : 1;
    GR_UNROLL for (int i = 0; i < EACH; i++) values[i] = values[i] * scale * weights[i];
    store_activations<THREADS>(out, start, values);
}

// In place, rms(values) * norm for each of a row's parts, plus `added` unless that is null. Grid: (parts, rows).
template <int WIDTH, int THREADS>
__global__ void __launch_bounds__(THREADS)
    normalize_parts(float *values, const float *norm, float epsilon, const float *added) {
    constexpr int EACH = WIDTH / THREADS;
    int64_t start = ((int64_t)blockIdx.y * gridDim.x + blockIdx.x) * WIDTH + threadIdx.x;
    float mine[EACH], weights[EACH], squares = 0.0f;
    GR_UNROLL for (int i = 0; i < EACH; i++) weights[i] = norm[blockIdx.x * WIDTH + i * THREADS + threadIdx.x];
    await_inputs();
    GR_UNROLL for (int i = 0; i < EACH; i++) mine[i] = values[start + i * THREADS];
    GR_UNROLL for (int i = 0; i < EACH; i++) squares = fmaf(mine[i], mine[i], squares);
    float scale = inverse_rms(block_sum<THREADS>(squares), WIDTH, epsilon);
    GR_UNROLL for (int i = 0; i < EACH; i++) {
        values[start + i * THREADS] = fmaf(mine[i] * scale, weights[i], added ? added[start + i * THREADS] : 0.0f);
    }
}

// A prefill chunk's hyper-connection after its up matrix: the mean of the gated streams. A thread an output.
template <int HIDDEN, int STREAMS>
__global__ void average_streams(const float *logits, const uint16_t *normalized, int64_t count, Activation out) {
    int64_t index = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= count) return;
    float sum = 0.0f;
    GR_UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        int64_t element = (index / HIDDEN * STREAMS + stream) * HIDDEN + index % HIDDEN;
        sum += sigmoid(logits[element]) * gr_half(normalized[element]);
    }
    store_activation(out, index, sum / STREAMS);
}

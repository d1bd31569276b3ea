// Sums over threads, and the forms that an activation takes.
//
// Kernels are templates over a model's sizes. None lets the order of a sum depend on the number of rows, and all are
// compiled with --fmad=false: a fused multiply-add is always written out as fmaf.
#pragma once
#include "../quant/arithmetic.h"
#include "../quant/mailbox.h"
#include "intrinsics.cuh"

__host__ __device__ constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

GR_FN float dot(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }
GR_FN float4 scaled(float4 a, float by) { return {a.x * by, a.y * by, a.z * by, a.w * by}; }
GR_FN float4 add_scaled(float4 sum, float4 a, float by) {
    return {fmaf(a.x, by, sum.x), fmaf(a.y, by, sum.y), fmaf(a.z, by, sum.z), fmaf(a.w, by, sum.w)};
}

GR_FN uint32_t word_of(uint4 quad, int index) {
    return index == 0 ? quad.x : index == 1 ? quad.y : index == 2 ? quad.z : quad.w;
}

// The sum over each LANES neighbouring threads, in all of them. This is step 4 of arithmetic.h.
template <int LANES>
GR_FN float fold(float value) {
    GR_UNROLL for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, step);
    return value;
}

// `fold` for many values, with the same bits and fewer exchanges: while their number is even, each half of the lanes
// goes on with half of them. One of the lanes calls `take(index, sum)` for each.
template <int LANES, int COUNT, class Take>
GR_FN void fold_each(const float (&values)[COUNT], Take take, int first = 0) {
    if constexpr (LANES > 1 && COUNT % 2 == 0) {
        bool upper = threadIdx.x & LANES / 2;
        float kept[COUNT / 2];
        GR_UNROLL for (int i = 0; i < COUNT / 2; i++) {
            float low = values[i], high = values[COUNT / 2 + i];
            kept[i] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, LANES / 2);
        }
        fold_each<LANES / 2>(kept, take, first + upper * (COUNT / 2));
    } else {
        GR_UNROLL for (int i = 0; i < COUNT; i++) {
            float sum = fold<LANES>(values[i]);
            if (threadIdx.x % LANES == 0) take(first + i, sum);
        }
    }
}

// The sum over the block, in every thread.
template <int THREADS>
GR_FN float block_sum(float value) {
    __shared__ float of_warp[32];
    int lane = threadIdx.x % 32;
    value = fold<32>(value);
    __syncthreads();  // an earlier call may still be reading
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return fold<32>(lane < THREADS / 32 ? of_warp[lane] : 0.0f);
}

GR_FN float inverse_rms(float sum_of_squares, int count, float epsilon) {
    return rsqrtf(sum_of_squares * (1.0f / (float)count) + epsilon);
}

// For what only ever runs on the GPU. Unlike arithmetic.h's, they take a few instructions and no branch.
GR_FN float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
GR_FN float silu(float x) { return x * sigmoid(x); }

// An integer that sorts as the float does, and back.
GR_FN uint32_t rank_of(float value) { return gr_bits(value) >> 31 ? ~gr_bits(value) : gr_bits(value) | 0x80000000; }
GR_FN float of_rank(uint32_t rank) { return gr_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }

constexpr int RING_ROWS = 2 * GR_DECODE_ROWS;  // as in settings.py

// Where one sequence stands in a pass. It is in VRAM, so that one CUDA graph serves every position and every batch.
struct alignas(16) Place {
    int position;         // of its first row
    int replay;           // how many rows of its last step were accepted, and are not yet part of DeltaNet's state
    int serial;           // differs from that of the steps before
    int first_row, rows;  // its own, among those of the pass
    int sequence;         // whose state it is

    GR_FN int position_of(int row) const { return position + row - first_row; }
};

// Kernels are given the addresses of one sequence's state. Each further sequence's is a stride behind.
struct Places {
    const Place *at;
    int64_t by_row;               // 1: a Place for each row, as in a decode step. 0: one for all
    int64_t stride, host_stride;  // bytes, in VRAM and in RAM

    GR_FN Place operator[](int row) const { return at[row * by_row]; }

    // That of the nth sequence of a pass of `rows` rows. It has no rows if there are fewer sequences.
    GR_FN Place nth(int n, int rows) const {
        Place place = at[0];
        for (; n > 0; n--) {
            if (place.first_row + place.rows == rows) return {};
            place = at[place.first_row + place.rows];
        }
        return place;
    }

    template <class Value>
    GR_FN Value *own(Value *state, const Place &place) const {
        return (Value *)((int64_t)state + place.sequence * stride);
    }
};

// What follows the experts' products. A kernel reads the biases only if it is compiled as BIASED, and likewise SCALED.
struct ExpertBiases {
    const float *gate, *up, *down;        // (experts, the matrix's rows)
    const float *scales, *shared_scales;  // (experts, 3), and (3)
};

// A lane takes 32 bytes of activations at a time. Their two halves lie in separate arrays, so that neighbouring lanes
// load neighbouring bytes.
template <class Value>
struct Units {
    static constexpr int HALF = 16 / sizeof(Value);
    uint4 *low, *high;

    GR_FN Units from(int index) const { return {low + index / (2 * HALF), high + index / (2 * HALF)}; }
    GR_FN Value &operator[](uint32_t index) const {
        return ((Value *)((index & HALF ? high : low) + index / (2 * HALF)))[index % HALF];
    }
};

// A (rows, width) input to a matrix, in the forms that its readers want; the others are null. In prefill, matrices read
// halves, and in decode the rest, each by its type.
struct Activation {
    float *values;
    uint16_t *halves;
    Units<float> runs;
    Units<int8_t> codes, woven;  // woven, for Q2_0, has each 16 codes as a transposed square: a word has every fourth
    gr_group_scale *scales;

    GR_FN Activation from(int index) const {
        return {values + index,    halves + index,    runs.from(index),
                codes.from(index), woven.from(index), scales + index / GR_GROUP};
    }
};

GR_FN uint32_t woven_index(uint32_t index) { return (index & ~15) | (index & 3) << 2 | (index >> 2 & 3); }

// A whole warp calls this together, holding one group: lane i has element 32n + i.
GR_FN void store_activation(const Activation &out, int64_t index, float value) {
    if (out.values) out.values[index] = value;
    if (out.halves) out.halves[index] = to_half(value);
    if (out.runs.low) out.runs[index] = value;
    if (out.scales) {
        gr_quantizer quantizer = gr_quantizer_for(warp_max(gr_magnitude(value)));
        int8_t code = gr_quantize(value, quantizer.inverse);
        int code_sum = warp_sum(code);
        out.codes[index] = out.woven[woven_index(index)] = code;
        if (index % GR_GROUP == 0) out.scales[index / GR_GROUP] = {quantizer.scale, code_sum};
    }
}

// The same for a block whose threads hold elements start + i * THREADS + threadIdx.x. It has far fewer instructions,
// since each lane works out the quantiser of one group.
template <int THREADS, int EACH>
GR_FN void store_activations(const Activation &out, int start, const float (&values)[EACH]) {
    Activation mine = out.from(start);
    int me = threadIdx.x, lane = me % 32;
    GR_UNROLL for (int i = 0; i < EACH; i++) {
        if (out.values) mine.values[me + i * THREADS] = values[i];
        if (out.halves) mine.halves[me + i * THREADS] = to_half(values[i]);
        if (out.runs.low) (&mine.runs[me])[i * THREADS / 2] = values[i];
    }
    if (!out.scales) return;
    int8_t *codes = &mine.codes[me], *woven = &mine.woven[woven_index(me)];
    GR_UNROLL for (int first = 0; first < EACH; first += 32) {
        uint32_t largest = 0;
        GR_UNROLL for (int i = first; i < min(first + 32, EACH); i++) {
            uint32_t of_group = warp_max(gr_magnitude(values[i]));
            if (first + lane == i) largest = of_group;
        }
        gr_quantizer quantizer = gr_quantizer_for(largest);
        int code_sum = 0;
        GR_UNROLL for (int i = first; i < min(first + 32, EACH); i++) {
            int8_t code = gr_quantize(values[i], __shfl_sync(WHOLE_WARP, quantizer.inverse, i - first));
            int of_group = warp_sum(code);
            codes[i * THREADS / 2] = woven[i * THREADS / 2] = code;
            if (first + lane == i) code_sum = of_group;
        }
        if (first + lane < EACH) mine.scales[((first + lane) * THREADS + me) / GR_GROUP] = {quantizer.scale, code_sum};
    }
}

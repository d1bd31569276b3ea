// The arithmetic of an expert, to the bit. Every CPU instruction set and every GPU gives exactly these results.
//
// The dot product of a row with an activation:
//   1. Cut the row into units: groups of 32 for quantised weights, runs of 8 for floats.
//   2. Each unit gives one float, its term: gr_group_term or gr_run_term.
//   3. There are 16 lanes, which start at +0. Unit u's term is added to lane u % 16, in ascending order of u.
//   4. Fold: lane i += lane i + 8, then + 4, + 2 and + 1. Lane 0 is the result.
//
// An expert is down(h) with h = gr_gated(gate(x), up(x)). A quantised matrix sees its input, x or h, through
// gr_quantizer; a float matrix sees the floats themselves. After the fold come the matrix's scale, and then its bias.
//
// Every operation rounds to nearest, and keeps subnormals. None is fused or reordered: compile with
// -ffp-contract=off or --fmad=false, and never with fast-math.
#pragma once
#include "blocks.h"

enum { GR_LANES = 16 };

// How 32 activations become int8: code = gr_quantize(value, inverse), and value is about code * scale.
typedef struct {
    float scale, inverse;
} gr_quantizer;

// Magnitudes compare as integers, so that a NaN is the largest, reaches the scale, and cannot go unnoticed.
GR_FN uint32_t gr_magnitude(float value) { return gr_bits(value) & 0x7fffffff; }

GR_FN gr_quantizer gr_quantizer_for(uint32_t largest_magnitude) {
    float largest = gr_float(largest_magnitude);
    gr_quantizer quantizer = {largest / 127.0f, largest > 1e-30f ? 127.0f / largest : 0.0f};
    return quantizer;
}

// Adding this to a float below 2^22 rounds it to the nearest integer, ties to even, and leaves that in the low bits.
#define GR_ROUNDER 12582912.0f

GR_FN int8_t gr_quantize(float value, float inverse) { return (int8_t)gr_bits(value * inverse + GR_ROUNDER); }

// `codes`, `scale` and `code_sum` describe the 32 activations.
GR_FN float gr_group_term(int type, const gr_group *weights, const uint32_t codes[8], float scale, int32_t code_sum) {
    int32_t first = 0, second = 0, first_sum = 0;
    GR_UNROLL for (int i = 0; i < 4; i++) {
        first = gr_dot4(weights->codes[i], codes[i], first);
        second = gr_dot4(weights->codes[i + 4], codes[i + 4], second);
        if (GR_HAS_HALF_MINIMUMS(type)) first_sum = gr_dot4(0x01010101, codes[i], first_sum);
    }
    if (type == GR_NVFP4) return ((float)first * weights->scale + (float)second * weights->second_scale) * scale;
    int32_t dot = weights->half_scale[0] * first + weights->half_scale[1] * second - weights->bias * code_sum;
    float term = (float)dot * (weights->scale * scale);
    int32_t minimums = weights->half_minimum[0] * first_sum + weights->half_minimum[1] * (code_sum - first_sum);
    return GR_HAS_MINIMUM(type) ? term - weights->minimum * (scale * (float)minimums) : term;
}

GR_FN float gr_run_term(const float w[GR_RUN], const float x[GR_RUN]) {
    return ((w[0] * x[0] + w[1] * x[1]) + (w[2] * x[2] + w[3] * x[3])) +
           ((w[4] * x[4] + w[5] * x[5]) + (w[6] * x[6] + w[7] * x[7]));
}

// e^x to about 2 ulp, with x held within -87 and 87. A NaN stays one.
GR_FN float gr_exp(float x) {
    // With constant bounds, GCC would compute all that follows once for each bound too.
    x = gr_float(gr_magnitude(x)) > 87.0f ? gr_float((gr_bits(x) & 0x80000000) | gr_bits(87.0f)) : x;
    float rounded = x * 1.44269504f + GR_ROUNDER, power = rounded - GR_ROUNDER;
    float r = (x - power * 0.693359375f) + power * 2.12194440e-4f;  // ln 2 in two parts; the first product is exact
    float series = 1.0f / 720 + r * (1.0f / 5040);
    series = 1.0f / 120 + r * series;
    series = 1.0f / 24 + r * series;
    series = 1.0f / 6 + r * series;
    series = 0.5f + r * series;
    series = 1.0f + r * series;
    series = 1.0f + r * series;
    return series * gr_float((gr_bits(rounded) + 127) << 23);
}

GR_FN float gr_sigmoid(float x) { return 1.0f / (1.0f + gr_exp(-x)); }
GR_FN float gr_silu(float x) { return x / (1.0f + gr_exp(-x)); }
GR_FN float gr_swiglu(float gate, float up) { return gr_silu(gate) * up; }

// gpt-oss's. A NaN passes the clamps.
GR_FN float gr_clamped_swiglu(float gate, float up) {
    gate = gate > 7.0f ? 7.0f : gate;
    up = up > 7.0f ? 7.0f : up;
    up = up < -7.0f ? -7.0f : up;
    return gate / (1.0f + gr_exp(-1.702f * gate)) * (up + 1.0f);
}

// With the GELU that is approximated by a tanh.
GR_FN float gr_geglu(float gate, float up) {
    return gate / (1.0f + gr_exp(-1.59576912f * (gate + 0.044715f * (gate * gate * gate)))) * up;
}

// cap * tanh(x / cap). An infinity becomes a NaN, so that it cannot go unnoticed.
GR_FN float gr_soft_cap(float x, float cap) { return cap - 2.0f * cap / (1.0f + gr_exp(2.0f * x / cap)) + (x - x); }

GR_FN float gr_capped_swiglu(float gate, float up) {
    return gr_soft_cap(gate, 4.0f) * gr_sigmoid(gate) * gr_soft_cap(up, 25.0f);
}

// GLM's. A NaN passes the clamps.
GR_FN float gr_limited_swiglu(float gate, float up) {
    up = up > 10.0f ? 10.0f : up;
    return gr_swiglu(gate > 10.0f ? 10.0f : gate, up < -10.0f ? -10.0f : up);
}

// As Gating in models/blocks.py.
enum { GR_SWIGLU, GR_CLAMPED_SWIGLU, GR_GEGLU, GR_CAPPED_SWIGLU, GR_LIMITED_SWIGLU };

GR_FN float gr_gated(int gating, float gate, float up) {
    if (gating == GR_CLAMPED_SWIGLU) return gr_clamped_swiglu(gate, up);
    if (gating == GR_CAPPED_SWIGLU) return gr_capped_swiglu(gate, up);
    if (gating == GR_LIMITED_SWIGLU) return gr_limited_swiglu(gate, up);
    return gating == GR_GEGLU ? gr_geglu(gate, up) : gr_swiglu(gate, up);
}

// As Kda in models/mixer_blocks.py.
GR_FN float gr_channel_decay(float time, float rate, float floor) { return gr_exp(floor * gr_sigmoid(-rate * time)); }

#define GR_KEY_NORM_EPSILON 1e-6f  // of an indexer that pools
enum { GR_SINKHORN_STREAMS = 4 };

// As Message in models/depth_blocks.py.
GR_FN float gr_with_message(float x, float message, float gain, float forget) {
    return (1.0f - gr_soft_cap(forget, 1.0f)) * x + gr_soft_cap(gain, 1.0f) * message;
}

// As Relative in models/mixer_blocks.py. A head's query is followed by its gate, its state, and its padded sink.
enum { GR_RELATIVE = 16 };

typedef struct {
    const float *query_scale, *state_scale;
    float longest, longest_state, log_scale, log_floor;
} gr_relative;

// What shrinks a vector of this length to at most `longest`.
GR_FN float gr_shrinking(float length, float longest) {
    float factor = longest / (length + 1e-6f);
    return factor > 1.0f ? 1.0f : factor;
}

// The logarithm of m * 2^e is 2 atanh((m - 1) / (m + 1)) + e ln 2.
GR_FN float gr_log_scaling(const gr_relative *relative, int position) {
    float ratio = (float)(position + 1) / relative->log_floor;
    if (ratio <= 1.0f) return 1.0f;
    float m = gr_float((gr_bits(ratio) & 0x7fffff) | 0x3f800000), z = (m - 1.0f) / (m + 1.0f), series = 0.0f;
    for (int odd = 15; odd > 0; odd -= 2) series = 1.0f / (float)odd + z * z * series;
    return 1.0f + relative->log_scale * (2.0f * z * series + (float)((gr_bits(ratio) >> 23) - 127) * 0.693147181f);
}

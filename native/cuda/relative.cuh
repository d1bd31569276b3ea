// What comes before attention with a relative position bias. See models/mixer_blocks.py.
#pragma once
#include "common.cuh"

// Stores in or adds to `out`, whose rows are STRIDE apart. A thread takes a channel of a row. That of a sequence's
// first row takes all the rows that read the history instead, and so can then renew it.
// Grid: (enough for the channels, rows).
//   dynamic: (rows, HEADS, TAPS), or null
//   history: (RING, CHANNELS) earlier inputs by position, so that a step's rejected rows do no harm
template <int CHANNELS, int TAPS, int HEADS, int STRIDE>
__global__ void short_conv(const float *x, const float *taps, const float *dynamic, float scale, float *history,
                           Places places, float *out, int adds) {
    constexpr int SPAN = TAPS - 1, RING = SPAN + GR_DECODE_ROWS;
    int channel = blockIdx.x * blockDim.x + threadIdx.x;
    float weights[TAPS];
    GR_UNROLL for (int lag = 0; lag < TAPS; lag++) weights[lag] = taps[min(channel, CHANNELS - 1) * TAPS + SPAN - lag];
    await_inputs();
    Place place = places[blockIdx.y];
    int own = blockIdx.y - place.first_row, start = place.position;
    if (channel >= CHANNELS || (own > 0 && own < SPAN)) return;
    x += (int64_t)place.first_row * CHANNELS + channel, history = places.own(history, place) + channel;
    for (int i = own; i < (own ? own + 1 : min(SPAN, place.rows)); i++) {
        int64_t row = place.first_row + i;
        float sum = x[(int64_t)i * CHANNELS], *target = out + row * STRIDE + channel;
        float before = adds ? *target : 0.0f;
        GR_UNROLL for (int lag = 0; lag < TAPS; lag++) {  // without a branch, so that its loads do not take turns
            float more = dynamic ? dynamic[(row * HEADS + channel / (CHANNELS / HEADS)) * TAPS + lag] : 0.0f;
            const float *earlier = history + (start + i - lag + RING) % RING * CHANNELS;
            float value = *(lag > i ? earlier : x + (int64_t)(i - lag) * CHANNELS);
            sum = fmaf(weights[lag] + more, lag > start + i ? 0.0f : value, sum);
        }
        *target = fmaf(sum, scale, before);
    }
    if (own > 0) return;
    for (int i = max(place.rows - RING, 0); i < place.rows; i++) {
        history[(start + i) % RING * CHANNELS] = x[(int64_t)i * CHANNELS];
    }
}

// The whole warp. `scale` may be null, and `out` may be `x`.
template <int COUNT>
GR_FN void shrink(const float *x, const float *scale, float longest, float then, float *out) {
    float values[ceil_div(COUNT, 32)], squares = 0.0f;
    GR_UNROLL for (int j = 0; j < ceil_div(COUNT, 32); j++) {
        int i = 32 * j + threadIdx.x;
        values[j] = i < COUNT ? x[i] * (scale ? scale[i] : 1.0f) : 0.0f;
        squares = fmaf(values[j], values[j], squares);
    }
    float factor = gr_shrinking(sqrtf(fold<32>(squares)), longest) * then;
    GR_UNROLL for (int j = 0; j < ceil_div(COUNT, 32); j++) {
        if (32 * j + (int)threadIdx.x < COUNT) out[32 * j + threadIdx.x] = values[j] * factor;
    }
}

// Joins each head's query, gate, state and sink in `out`, and shrinks `key` in place. A warp a head.
// Grid: (HEADS + KV_HEADS, rows).
template <int HEADS, int KV_HEADS, int SIZE>
__global__ void __launch_bounds__(32)
    relative_query(const float *query, const float *gate, const float *states, const float *sinks, float *key,
                   const float *query_scale, const float *state_scale, float longest, float longest_state,
                   float log_scale, float log_floor, Places places, float *out) {
    gr_relative r = {query_scale, state_scale, longest, longest_state, log_scale, log_floor};
    int head = blockIdx.x;
    int64_t row = blockIdx.y, at = row * HEADS + head;
    await_inputs();
    if (head >= HEADS) {
        key += (row * KV_HEADS + head - HEADS) * SIZE;
        shrink<SIZE>(key, nullptr, longest, 1.0f, key);
        return;
    }
    float scaling = gr_log_scaling(&r, places[blockIdx.y].position_of(blockIdx.y));
    out += at * 2 * (SIZE + GR_RELATIVE);
    shrink<SIZE>(query + at * SIZE, query_scale + head * SIZE, longest, scaling, out);
    for (int i = threadIdx.x; i < SIZE; i += 32) out[SIZE + i] = gate[at * SIZE + i];
    out += 2 * SIZE;
    shrink<GR_RELATIVE>(states + at * GR_RELATIVE, state_scale + head * GR_RELATIVE, longest_state, scaling, out);
    if (threadIdx.x == 0) out[GR_RELATIVE] = sinks[at];
}

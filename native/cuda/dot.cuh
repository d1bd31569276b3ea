// Packed rows of weights times decode activations: steps 1 to 3 of arithmetic.h, for any number of lanes.
#pragma once
#include "common.cuh"

// A unit of weights: a group, or a run of floats.
template <int TYPE>
struct WeightUnit {
    gr_group group;
    uint32_t run[8];

    static constexpr int REGISTERS = TYPE == GR_F32 ? 8 : GR_IS_FLOAT(TYPE) ? 4 : 10;

    GR_FN WeightUnit() {}
    // The row starts `moved` bytes further on, a multiple of 4.
    GR_FN WeightUnit(const uint8_t *row, uint32_t unit, int moved = 0) {
        if constexpr (GR_IS_FLOAT(TYPE)) gr_load_run(TYPE, row + moved, unit, run);
        else group = gr_unpack(TYPE, row + moved, unit);
    }
};

// The unit of activations that it meets.
template <int TYPE>
struct InputUnit {
    uint4 low, high;
    uint2 scale;  // a gr_group_scale, in one load

    GR_FN InputUnit(const Activation &x, int unit) {
        if constexpr (GR_IS_FLOAT(TYPE)) low = x.runs.low[unit], high = x.runs.high[unit];
        else low = x.codes.low[unit], high = x.codes.high[unit], scale = ((const uint2 *)x.scales)[unit];
    }

    // `sum` plus the term. An expert must be EXACT; a matrix that only ever runs on the GPU may fuse its operations.
    template <bool EXACT>
    GR_FN float added_to(float sum, const WeightUnit<TYPE> &weights) const {
        uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        if constexpr (!GR_IS_FLOAT(TYPE)) {
            return sum + gr_group_term(TYPE, &weights.group, words, gr_float(scale.x), (int32_t)scale.y);
        }
        float values[GR_RUN], run[GR_RUN];
        gr_run_values(TYPE, weights.run, run);
        GR_UNROLL for (int i = 0; i < GR_RUN; i++) values[i] = gr_float(words[i]);
        if constexpr (EXACT) return sum + gr_run_term(run, values);
        GR_UNROLL for (int i = 0; i < GR_RUN; i++) sum = fmaf(run[i], values[i], sum);
        return sum;
    }
};

// Q2_0 has so few bits that unpacking it would take longer than loading it. Its codes stay where they are: a mask picks
// every fourth, 4^k times too large, for the woven activations. The integer sum is the same.
template <>
struct WeightUnit<GR_Q2_0> {
    static constexpr int REGISTERS = 4;
    uint32_t packed[2];
    uint16_t scale;

    GR_FN WeightUnit() {}
    GR_FN WeightUnit(const uint8_t *row, uint32_t unit, int moved = 0) {
        const uint8_t *block = row + unit / 2 * 18;
        int64_t codes = (int64_t)block + (2 + unit % 2 * 8);
        const uint32_t *words = (const uint32_t *)(codes & ~3LL) + moved / 4;
        uint32_t middle = __ldg(words + 1), shift = (uint32_t)codes * 8;
        packed[0] = __funnelshift_r(__ldg(words), middle, shift),
        packed[1] = __funnelshift_r(middle, __ldg(words + 2), shift);
        scale = gr_load_u16(block + moved);
    }
};

template <>
struct InputUnit<GR_Q2_0> {
    uint4 low, high;
    uint2 scale;

    GR_FN InputUnit(const Activation &x, int unit)
        : low(x.woven.low[unit]), high(x.woven.high[unit]), scale(((const uint2 *)x.scales)[unit]) {}

    template <bool EXACT>
    GR_FN float added_to(float sum, const WeightUnit<GR_Q2_0> &weights) const {
        int dot = -(int)scale.y;  // a code stands for one less
        GR_UNROLL for (int k = 0; k < 4; k++) {
            uint32_t mask = 0x03030303u << 2 * k;
            dot = dot4_unsigned(weights.packed[0] & mask, word_of(low, k), k ? 4 * dot : dot);
            dot = dot4_unsigned(weights.packed[1] & mask, word_of(high, k), dot);
        }
        return sum + (float)(dot >> 6) * (gr_half(weights.scale) * gr_float(scale.x));
    }
};

// MXFP4's nibbles are a sign and a magnitude. As they stand they pick the levels of the positive values, and with the
// signs flipped those of the others. The activations are put in their order. The integer sum is the same.
template <>
struct WeightUnit<GR_MXFP4> {
    static constexpr int REGISTERS = 6;
    uint32_t packed[4], exponent;

    GR_FN WeightUnit() {}
    GR_FN WeightUnit(const uint8_t *row, uint32_t unit, int moved = 0) : exponent(gr_load_u8(row + moved + unit * 17)) {
        gr_load_words(row + moved + unit * 17 + 1, packed, 4);
    }
};

template <>
struct InputUnit<GR_MXFP4> {
    uint32_t codes[8];
    float scale;

    GR_FN InputUnit(const Activation &x, int unit) : scale(x.scales[unit].scale) {
        uint4 low = x.codes.low[unit], high = x.codes.high[unit];
        GR_UNROLL for (int i = 0; i < 8; i++) {
            codes[i] = gr_pick_bytes(word_of(low, i / 2), word_of(high, i / 2), i % 2 ? 0x7362 : 0x5140);
        }
    }

    template <bool EXACT>
    GR_FN float added_to(float sum, const WeightUnit<GR_MXFP4> &weights) const {
        uint32_t low = gr_nibble_levels(GR_MXFP4, 0), high = gr_nibble_levels(GR_MXFP4, 1);
        int positive = 0, negative = 0;
        GR_UNROLL for (int i = 0; i < 8; i++) {
            uint32_t word = weights.packed[i / 2];
            positive = gr_dot4(pick_or_zero(low, high, word >> i % 2 * 16), codes[i], positive);
            negative = gr_dot4(pick_or_zero(low, high, (word ^ 0x88888888) >> i % 2 * 16), codes[i], negative);
        }
        return sum + (float)(positive - negative) * (gr_mxfp4_scale(weights.exponent) * scale);
    }
};

__host__ __device__ constexpr int units_in(int type, int columns) {
    return columns / (GR_IS_FLOAT(type) ? GR_RUN : GR_GROUP);
}

// One lane's part of OUTPUTS rows of weights that are `stride` bytes apart. At once it loads as many units as fit
// in HOLD registers, which a kernel does before its inputs are there. Lanes past the last of the UNITS redo it and drop
// the term: with no branch in the way, all of a lane's loads are in flight together.
template <int TYPE, int COLUMNS, int LANES, int OUTPUTS, int HOLD = 0, int UNITS = units_in(TYPE, COLUMNS)>
class LaneWeights {
    static constexpr int STEPS = ceil_div(UNITS, LANES);
    static constexpr int FITTING = (HOLD >> FEWER_LOADS) / OUTPUTS / WeightUnit<TYPE>::REGISTERS;
    static constexpr int HELD = FITTING < STEPS ? FITTING : STEPS;
    const uint8_t *rows;
    int64_t stride;
    int lane;
    WeightUnit<TYPE> held[HELD + 1][OUTPUTS];

    GR_FN bool is_live(int step) const { return UNITS % LANES == 0 || step * LANES + lane < UNITS; }
    GR_FN int unit_of(int step) const { return is_live(step) ? step * LANES + lane : UNITS - 1; }
    GR_FN void load(int step, WeightUnit<TYPE> (&units)[OUTPUTS]) const {
        // Where a step is whole blocks, moving the row instead of the unit leaves a lane one set of shifts to work out.
        constexpr bool EVEN = UNITS % LANES == 0 && LANES % 16 == 0;
        int moved = EVEN ? step * (int)gr_row_bytes(TYPE, LANES * (COLUMNS / units_in(TYPE, COLUMNS))) : 0;
        GR_UNROLL for (int i = 0; i < OUTPUTS; i++) {
            units[i] = {rows + i * stride, (uint32_t)(EVEN ? lane : unit_of(step)), moved};
        }
    }

    template <bool EXACT, int COUNT>
    GR_FN void add_step(int step, const WeightUnit<TYPE> (&units)[OUTPUTS], const Activation &x,
                        float (&sums)[COUNT]) const {
        constexpr int ROWS = COUNT / OUTPUTS;
        GR_UNROLL for (int row = 0; row < ROWS; row++) {
            InputUnit<TYPE> input(x, row * units_in(TYPE, COLUMNS) + unit_of(step));
            GR_UNROLL for (int i = 0; i < OUTPUTS; i++) {
                float sum = input.template added_to<EXACT>(sums[i * ROWS + row], units[i]);
                if (is_live(step)) sums[i * ROWS + row] = sum;
            }
        }
    }

  public:
    GR_FN LaneWeights(const uint8_t *rows, int64_t stride, int lane) : rows(rows), stride(stride), lane(lane) {
        GR_UNROLL for (int step = 0; step < HELD; step++) load(step, held[step]);
    }

    // `sums` goes by output, and then by row of `x`. A lane with many steps should load a BATCH of them at a time.
    template <bool EXACT, int BATCH = 1, int COUNT>
    GR_FN void add_terms(const Activation &x, float (&sums)[COUNT]) const {
        GR_UNROLL for (int step = 0; step < HELD; step++) add_step<EXACT>(step, held[step], x, sums);
        // More steps than this would not fit in registers. gpt-oss's experts have six of MXFP4.
        constexpr int UNROLLED = COUNT > 4 * OUTPUTS ? 1 : TYPE == GR_MXFP4 && STEPS > 3 ? 3 : STEPS > 8 ? 4 : STEPS;
        constexpr int BATCHED = BATCH > 1 && FEWER_LOADS < 2 ? HELD + (STEPS - HELD) / BATCH * BATCH : HELD;
#pragma unroll 1
        for (int step = HELD; step < BATCHED; step += BATCH) {
            WeightUnit<TYPE> units[BATCH][OUTPUTS];
            GR_UNROLL for (int i = 0; i < BATCH; i++) load(step + i, units[i]);
            finish_loading();
            GR_UNROLL for (int i = 0; i < BATCH; i++) add_step<EXACT>(step + i, units[i], x, sums);
        }
        constexpr int IN_FLIGHT = ceil_div(UNROLLED, 1 << FEWER_LOADS);
#pragma unroll IN_FLIGHT
        for (int step = BATCHED; step < STEPS; step++) {
            WeightUnit<TYPE> units[OUTPUTS];
            load(step, units);
            add_step<EXACT>(step, units, x, sums);
        }
    }
};

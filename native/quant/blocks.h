// GGUF's block layouts, described once for the CPU and the GPU.
//
// A row of any quantised type is seen as groups of 32 values, and a row of floats as runs of 8.
// Pass `type` as a constant: everything here then folds down to that type's few instructions.
#pragma once
#include "codebook_blocks.h"

// Half scale, then 32 int8.
GR_FN void gr_unpack_q8_0(const uint8_t *row, uint32_t index, gr_group *group) {
    const uint8_t *block = row + index * 34;
    group->scale = gr_half(gr_load_u16(block));
    gr_load_words(block + 2, group->codes, 8);
}

// 16 bytes: values 0-15 in the low nibbles and 16-31 in the high ones.
GR_FN void gr_unpack_nibbles(const uint8_t *at, gr_group *group) {
    uint32_t packed[4];
    gr_load_words(at, packed, 4);
    GR_UNROLL for (int i = 0; i < 4; i++) {
        group->codes[i] = packed[i] & 0x0f0f0f0f;
        group->codes[i + 4] = packed[i] >> 4 & 0x0f0f0f0f;
    }
}

// Q4_0, Q4_1, Q5_0 and Q5_1: half scale; for _1, a half to add; for Q5, a word of fifth bits; then nibbles.
GR_FN void gr_unpack_q4_q5(int type, const uint8_t *block, gr_group *group) {
    int five_bits = type == GR_Q5_0 || type == GR_Q5_1, head = GR_HAS_MINIMUM(type) ? 4 : 2;
    group->scale = gr_half(gr_load_u16(block));
    if (GR_HAS_MINIMUM(type)) group->minimum = -gr_half(gr_load_u16(block + 2));
    else group->bias = five_bits ? 16 : 8;
    gr_unpack_nibbles(block + head + 4 * five_bits, group);
    if (five_bits) {
        uint32_t fifth;
        gr_load_words(block + head, &fifth, 1);
        GR_UNROLL for (int i = 0; i < 8; i++) group->codes[i] |= gr_bits_to_bytes(fifth >> 4 * i) << 4;
    }
}

// Four of the 16 int8 that nibbles stand for.
//   MXFP4: 0 1 2 3 4 6 8 12, and their negatives. IQ4: -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113.
GR_FN uint32_t gr_nibble_levels(int type, int quarter) {
    const uint32_t mxfp4[4] = {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc};
    const uint32_t iq4[4] = {0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535};
    return type == GR_MXFP4 ? mxfp4[quarter] : iq4[quarter];
}

GR_FN void gr_unpack_levels(int type, const uint8_t *at, gr_group *group) {
#ifdef __CUDACC__  // a GPU has no table in its registers, but picks bytes by nibbles in one instruction
    uint32_t packed[4];
    gr_load_words(at, packed, 4);
    GR_UNROLL for (int i = 0; i < 4; i++) {
        uint32_t within = packed[i] & 0x77777777, sides = 0x32103210 | (packed[i] >> 1 & 0x44444444), picked[2];
        GR_UNROLL for (int half = 0; half < 2; half++) {
            uint32_t lower = gr_pick_bytes(gr_nibble_levels(type, 0), gr_nibble_levels(type, 1), within >> 16 * half);
            uint32_t upper = gr_pick_bytes(gr_nibble_levels(type, 2), gr_nibble_levels(type, 3), within >> 16 * half);
            picked[half] = gr_pick_bytes(lower, upper, sides >> 16 * half);
        }
        group->codes[i] = gr_pick_bytes(picked[0], picked[1], 0x6420);
        group->codes[i + 4] = gr_pick_bytes(picked[0], picked[1], 0x7531);
    }
#else
    gr_unpack_nibbles(at, group);
    uint32_t levels[4];
    for (int i = 0; i < 4; i++) levels[i] = gr_nibble_levels(type, i);
    uint8_t *codes = (uint8_t *)group->codes;
    for (int i = 0; i < GR_GROUP; i++) codes[i] = ((const uint8_t *)levels)[codes[i]];
#endif
}

// Half scale, then nibbles.
GR_FN void gr_unpack_iq4_nl(const uint8_t *block, gr_group *group) {
    group->scale = gr_half(gr_load_u16(block));
    gr_unpack_levels(GR_IQ4_NL, block + 2, group);
}

// Half scale; the upper two bits, then the lower four, of each group's multiplier plus 32; then each group's nibbles.
GR_FN void gr_unpack_iq4_xs(const uint8_t *block, uint32_t g, gr_group *group) {
    uint32_t head[2];
    gr_load_words(block, head, 2);
    int32_t multiplier = (int32_t)((head[1] >> 4 * g & 15) | (head[0] >> (16 + 2 * g) & 3) << 4) - 32;
    group->scale = gr_half((uint16_t)head[0]) * (float)multiplier;
    gr_unpack_levels(GR_IQ4_XS, block + 8 + 16 * g, group);
}

GR_FN float gr_mxfp4_scale(uint32_t e) { return gr_float(e < 2 ? 0x00200000u << e : (e - 1) << 23); }

// A byte e for a scale of 2^(e - 128), then nibbles.
GR_FN void gr_unpack_mxfp4(const uint8_t *block, gr_group *group) {
    group->scale = gr_mxfp4_scale(gr_load_u8(block));
    gr_unpack_levels(GR_MXFP4, block + 1, group);
}

// An unsigned E4M3, halved since the levels are doubled. Its bits are those of a half that is 256 times too small.
GR_FN float gr_nvfp4_scale(uint32_t byte) {
    return byte == 127 ? 0.0f : gr_half((uint16_t)((byte & 127) << 7)) * 128.0f;
}

// Four scale bytes, then 8 bytes for each scale's values: MXFP4's nibbles, the low ones first. A block is two groups.
GR_FN void gr_unpack_nvfp4(const uint8_t *row, uint32_t index, gr_group *group) {
    const uint8_t *block = row + index / 2 * 36;
    uint32_t scales = gr_load_u16(block + index % 2 * 2);
    group->scale = gr_nvfp4_scale(scales & 255), group->second_scale = gr_nvfp4_scale(scales >> 8);
    gr_unpack_levels(GR_MXFP4, block + 4 + index % 2 * 16, group);
    GR_UNROLL for (int i = 2; i < 4; i++) {
        uint32_t low = group->codes[i];
        group->codes[i] = group->codes[i + 2], group->codes[i + 2] = low;
    }
}

// Half scale, then 64 two-bit codes, low bits first. A block is two groups.
GR_FN void gr_unpack_q2_0(const uint8_t *row, uint32_t index, gr_group *group) {
    const uint8_t *block = row + index / 2 * 18;
    uint32_t packed[2];
    group->scale = gr_half(gr_load_u16(block));
    group->bias = 1;
    gr_load_words(block + 2 + index % 2 * 8, packed, 2);
    GR_UNROLL for (int i = 0; i < 4; i++) {
        // Two bytes, spread to one for each half of a word; then each nibble of them to a byte.
        uint32_t spread = gr_pick_bytes(packed[i / 2], packed[i / 2] >> 4, i % 2 ? 0x7362 : 0x5140);
        uint32_t even = spread & 0x03030303, odd = spread >> 2 & 0x03030303;
        group->codes[2 * i] = gr_pick_bytes(even, odd, 0x5140);
        group->codes[2 * i + 1] = gr_pick_bytes(even, odd, 0x7362);
    }
}

// Q4_K and Q5_K: half scale, half minimum, eight 6-bit multipliers of each in 12 bytes; for Q5_K, 32 bytes whose
// bit g is group g's fifth bit; then 4 times 32 bytes, each with two groups in its low and high nibbles.
GR_FN void gr_unpack_k(const uint8_t *row, uint32_t index, int five_bits, gr_group *group) {
    const uint8_t *block = row + index / 8 * (five_bits ? 176 : 144);
    uint32_t within = index % 8, byte = within % 4 * 8, head[4], packed[8], fifth[8];
    gr_load_quads(block, head, 4);
    gr_load_quads(block + (five_bits ? 48 : 16) + within / 2 * 32, packed, 8);
    if (five_bits) gr_load_quads(block + 16, fifth, 8);
    uint32_t scales = within < 4 ? head[1] : (head[3] & 0x0f0f0f0f) | (head[1] >> 2 & 0x30303030);
    uint32_t minimums = within < 4 ? head[2] : (head[3] >> 4 & 0x0f0f0f0f) | (head[2] >> 2 & 0x30303030);
    group->scale = gr_half((uint16_t)head[0]) * (float)(scales >> byte & 63);
    group->minimum = gr_half((uint16_t)(head[0] >> 16)) * (float)(minimums >> byte & 63);
    GR_UNROLL for (int i = 0; i < 8; i++) {
        group->codes[i] = packed[i] >> within % 2 * 4 & 0x0f0f0f0f;
        if (five_bits) group->codes[i] |= (fifth[i] >> within & 0x01010101) << 4;
    }
}

// 128 bytes of low nibbles, 64 of upper two bits, an int8 scale for every 16 values, then the half scale.
GR_FN void gr_unpack_q6_k(const uint8_t *row, uint32_t index, gr_group *group) {
    const uint8_t *block = row + index / 8 * 210;
    uint32_t half = index / 4 % 2, quarter = index % 4, low[8], high[8];
    gr_load_words(block + half * 64 + quarter % 2 * 32, low, 8);
    gr_load_words(block + 128 + half * 32, high, 8);
    uint16_t half_scales = gr_load_u16(block + 192 + index % 8 * 2);
    group->half_scale[0] = (int8_t)half_scales;
    group->half_scale[1] = (int8_t)(half_scales >> 8);
    group->scale = gr_half(gr_load_u16(block + 208));
    GR_UNROLL for (int i = 0; i < 8; i++) {
        uint32_t codes = (low[i] >> quarter / 2 * 4 & 0x0f0f0f0f) | (high[i] >> quarter * 2 & 0x03030303) << 4;
        group->codes[i] = (codes + 0x60606060) ^ 0x80808080;  // 32 off each byte, with no borrow between them
    }
}

// Q2_K and Q3_K: twice 32 bytes, each with four groups in its pairs of bits.
GR_FN void gr_unpack_crumbs(const uint8_t *at, uint32_t g, gr_group *group) {
    gr_load_words(at + g / 4 * 32, group->codes, 8);
    GR_UNROLL for (int i = 0; i < 8; i++) group->codes[i] = group->codes[i] >> g % 4 * 2 & 0x03030303;
}

// For every 16 values a byte with the multipliers of the scale (low) and the minimum; the codes; those two halves.
GR_FN void gr_unpack_q2_k(const uint8_t *block, uint32_t g, gr_group *group) {
    uint32_t multipliers = gr_load_u16(block + 2 * g);
    gr_unpack_crumbs(block + 16, g, group);
    group->scale = gr_half(gr_load_u16(block + 80));
    group->minimum = gr_half(gr_load_u16(block + 82));
    GR_UNROLL for (int half = 0; half < 2; half++) {
        group->half_scale[half] = multipliers >> 8 * half & 15;
        group->half_minimum[half] = multipliers >> (8 * half + 4) & 15;
    }
}

// 32 bytes whose bit g is group g's third bit; the lower two; for every 16 values a multiplier plus 32, as 8 bytes of
// low nibbles and 4 of upper bits; then the half scale.
GR_FN void gr_unpack_q3_k(const uint8_t *block, uint32_t g, gr_group *group) {
    uint32_t low = gr_load_u16(block + 96 + g % 4 * 2) >> g / 4 * 4, third[8];
    uint32_t high = gr_load_u16(block + 104 + g % 2 * 2) >> g / 2 * 2;
    uint32_t multipliers = (low & 0x0f0f) | (high & 0x0303) << 4;
    gr_unpack_crumbs(block + 32, g, group);
    gr_load_words(block, third, 8);
    group->scale = gr_half(gr_load_u16(block + 108));
    group->half_scale[0] = (int32_t)(multipliers & 63) - 32;
    group->half_scale[1] = (int32_t)(multipliers >> 8) - 32;
    GR_UNROLL for (int i = 0; i < 8; i++) group->codes[i] |= (~third[i] >> g & 0x01010101) * 0xfc;  // 4 off, if clear
}

// Group `index` of a quantised row.
GR_FN gr_group gr_unpack(int type, const uint8_t *row, uint32_t index) {
    gr_group group = {{0}, 0, {1, 1}, {1, 1}, 0.0f, 0.0f, 0.0f};
    const uint8_t *small = row + index * (uint32_t)gr_row_bytes(type, 32);
    const uint8_t *large = row + index / 8 * (uint32_t)gr_row_bytes(type, 256);
    switch (type) {
        case GR_Q8_0: gr_unpack_q8_0(row, index, &group); break;
        case GR_Q4_0:
        case GR_Q4_1:
        case GR_Q5_0:
        case GR_Q5_1: gr_unpack_q4_q5(type, small, &group); break;
        case GR_Q2_0: gr_unpack_q2_0(row, index, &group); break;
        case GR_MXFP4: gr_unpack_mxfp4(small, &group); break;
        case GR_NVFP4: gr_unpack_nvfp4(row, index, &group); break;
        case GR_Q2_K: gr_unpack_q2_k(large, index % 8, &group); break;
        case GR_Q3_K: gr_unpack_q3_k(large, index % 8, &group); break;
        case GR_Q4_K: gr_unpack_k(row, index, 0, &group); break;
        case GR_Q5_K: gr_unpack_k(row, index, 1, &group); break;
        case GR_Q6_K: gr_unpack_q6_k(row, index, &group); break;
        case GR_IQ4_NL: gr_unpack_iq4_nl(small, &group); break;
        case GR_IQ4_XS: gr_unpack_iq4_xs(large, index % 8, &group); break;
        default: gr_unpack_codebook(type, large, index % 8, &group);
    }
    return group;
}

// Run `index` of a row of floats, still packed.
GR_FN void gr_load_run(int type, const uint8_t *row, uint32_t index, uint32_t words[8]) {
    gr_load_quads(row + index * (type == GR_F32 ? 32 : 16), words, type == GR_F32 ? 8 : 4);
}

GR_FN void gr_run_values(int type, const uint32_t words[8], float values[GR_RUN]) {
    GR_UNROLL for (int i = 0; i < GR_RUN; i++) {
        if (type == GR_F32) values[i] = gr_float(words[i]);
        if (type == GR_F16) values[i] = gr_half((uint16_t)(words[i / 2] >> i % 2 * 16));
        if (type == GR_BF16) values[i] = gr_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
}

GR_FN void gr_unpack_run(int type, const uint8_t *row, uint32_t index, float values[GR_RUN]) {
    uint32_t words[8];
    gr_load_run(type, row, index, words);
    gr_run_values(type, words, values);
}

// The 32 values from `32 * index` on, of a row of any type.
GR_FN void gr_dequantize_group(int type, const uint8_t *row, uint32_t index, float values[GR_GROUP]) {
    if (GR_IS_FLOAT(type)) {
        GR_UNROLL for (int i = 0; i < 4; i++) gr_unpack_run(type, row, 4 * index + i, values + GR_RUN * i);
        return;
    }
    gr_group group = gr_unpack(type, row, index);
    GR_UNROLL for (int half = 0; half < 2; half++) {
        float scale = type == GR_NVFP4 && half ? group.second_scale : group.scale * (float)group.half_scale[half];
        GR_UNROLL for (int i = 16 * half; i < 16 * half + 16; i++) {
            values[i] = scale * (float)(((const int8_t *)group.codes)[i] - group.bias);
            if (GR_HAS_MINIMUM(type)) values[i] -= group.minimum * (float)group.half_minimum[half];
        }
    }
}

// One step of weights, from GGUF's own layout into vectors. native/quant/blocks.h describes the layouts.
#pragma once
#include "simd_codebooks.h"

#define GR_FORM_OF(type)                       \
    (GR_IS_FLOAT(type)       ? GR_FORM_FLOATS  \
     : GR_HAS_CODEBOOK(type) ? GR_FORM_ENTRIES \
     : (type) == GR_Q2_0     ? GR_FORM_CRUMBS  \
                             : GR_FORM_WORDS)

SIMD void unpack_q8_0(coding is, const uint8_t *at, size_t stride, unpacked *w) {
    w->by.scale = load_scales(at, 34, stride);
    UNROLLED for (int part = 0; part < 2; part++) {
        words groups[4];
        UNROLLED for (int u = 0; u < 4; u++) groups[u] = load_part(is, at + 2 + 34 * u, stride, part);
        transpose(groups, w->codes + 4 * part);
    }
    UNROLLED for (int j = 0; j < 8; j++) w->codes[j] ^= SIGNED_BIAS * 0x01010101u;
}

SIMD void unpack_nibbles(const uint8_t *at, size_t pitch, size_t stride, unpacked *w) {
    words packed[4];
    load_transposed(at, pitch, stride, packed);
    UNROLLED for (int j = 0; j < 8; j++) w->codes[j] = packed[j % 4] >> j / 4 * 4 & 0x0f0f0f0f;
}

SIMD void unpack_q4_q5(int type, const uint8_t *at, size_t stride, unpacked *w) {
    int five_bits = type == GR_Q5_0 || type == GR_Q5_1, pitch = gr_row_bytes(type, GR_GROUP);
    words front[4];
    if (GR_HAS_MINIMUM(type)) {
        load_transposed(at, pitch, stride, front);
        w->by.scale = widen_low_halves(front[0]), w->by.minimum = -widen_low_halves(front[0] >> 16);
    } else {
        load_transposed(at + 2, pitch, stride, front);
        w->by.scale = load_scales(at, pitch, stride);
    }
    unpack_nibbles(at + pitch - 16, pitch, stride, w);
    UNROLLED for (int j = 0; j < 8 * five_bits; j++)
        w->codes[j] |= flags_to_masks(front[GR_HAS_MINIMUM(type)], j / 2, 0x08040201u << j % 2 * 4) & 0x10101010;
}

SIMD words nibble_levels(int type) {
    words levels = EACH_ROW(gr_nibble_levels(type, 0), gr_nibble_levels(type, 1), gr_nibble_levels(type, 2),
                            gr_nibble_levels(type, 3));
    return (words)((bytes)levels + (uint8_t)coding_of(type).bias);
}

SIMD void unpack_levels(int type, const uint8_t *at, size_t pitch, size_t stride, unpacked *w) {
    words levels = nibble_levels(type);
    unpack_nibbles(at, pitch, stride, w);
    UNROLLED for (int j = 0; j < 8; j++) w->codes[j] = look_up(levels, w->codes[j]);
}

SIMD void unpack_iq4_nl(const uint8_t *at, size_t stride, unpacked *w) {
    w->by.scale = load_scales(at, 18, stride);
    unpack_levels(GR_IQ4_NL, at + 2, 18, stride, w);
}

SIMD void unpack_mxfp4(const uint8_t *at, size_t stride, unpacked *w) {
    words exponent = load_bytes(at, 17, stride);
    w->by.scale = (floats)larger((exponent - 1) << 23, (exponent + 1) << 21);  // the second is subnormal
    unpack_levels(GR_MXFP4, at + 1, 17, stride, w);
}

// gr_nvfp4_scale of each word's lowest byte.
SIMD floats nvfp4_scales(words bits) {
    return widen_low_halves((bits & 127) << 7 & (words)((bits & 255) != 127)) * 128.0f;
}

SIMD void unpack_nvfp4(const uint8_t *at, size_t stride, unpacked *w) {
    words scales = PICK(load_word(at, stride), load_word(at + 36, stride), 0, 0, 0, 0) >> (words)EACH_ROW(0, 16, 0, 16);
    w->by.scale = nvfp4_scales(scales), w->by.second_scale = nvfp4_scales(scales >> 8);
    words loaded[4], packed[4], levels = nibble_levels(GR_MXFP4);
    UNROLLED for (int u = 0; u < 4; u++) loaded[u] = load_rows(at + u / 2 * 36 + 4 + u % 2 * 16, stride);
    transpose(loaded, packed);
    UNROLLED for (int j = 0; j < 8; j++)
        w->codes[j] = look_up(levels, packed[j / 4 * 2 + j % 2] >> j / 2 % 2 * 4 & 0x0f0f0f0f);
}

SIMD void unpack_iq4_xs_heads(const uint8_t *block, size_t stride, head heads[2]) {
    words front = load_word(block, stride), lows = load_word(block + 4, stride);
    UNROLLED for (int second = 0; second < 2; second++) {
        words low = lows >> ((words)EACH_ROW(0, 4, 8, 12) + second * 16);
        words high = front >> ((words)EACH_ROW(12, 14, 16, 18) + second * 8);
        heads[second].by.scale = widen_low_halves(front) * as_floats(((low & 15) | (high & 48)) - 32);
    }
}

// Q4_K and Q5_K.
SIMD void unpack_k_heads(const uint8_t *block, size_t stride, head heads[2]) {
    words loaded = load_rows(block, stride), lows = PICK(loaded, loaded, 3, 3, 3, 3) >> (words)EACH_ROW(0, 0, 4, 0);
    words multipliers[2] = {loaded & 0x3f3f3f3f, (lows & 0x0f0f0f0f) | (loaded >> 2 & 0x30303030)};
    floats both = widen_low_halves(look_up(loaded, (words)EACH_ROW(0x0100, 0x0302, 0, 0)));
    UNROLLED for (int second = 0; second < 2; second++) {
        factors *by = &heads[second].by;
        by->scale = (floats)PICK(both, both, 0, 0, 0, 0) * as_floats(widen_bytes(multipliers[second], 4));
        by->minimum = (floats)PICK(both, both, 1, 1, 1, 1) * as_floats(widen_bytes(multipliers[second], 8));
    }
}

SIMD void unpack_k(coding is, const uint8_t *block, int second, size_t stride, unpacked *w) {
    int five_bits = is.bits == 5;
    const uint8_t *nibbles = block + (five_bits ? 48 : 16) + second * 64;
    UNROLLED for (int part = 0; part < 2; part++) {
        words *codes = w->codes + 4 * part, fifth[4];
        spread(load_part(is, nibbles, stride, part), load_part(is, nibbles + 32, stride, part), codes);
        UNROLLED for (int j = 0; j < 4; j++) codes[j] = codes[j] >> (words)EACH_ROW(0, 4, 0, 4) & 0x0f0f0f0f;
        if (!five_bits) continue;
        words loaded = (load_part(is, block + 16, stride, part) >> second * 4) << 4;
        spread(loaded, loaded, fifth);
        UNROLLED for (int j = 0; j < 4; j++) codes[j] |= fifth[j] >> (words)EACH_ROW(0, 1, 2, 3) & 0x10101010;
    }
}

SIMD void unpack_q6_k_heads(const uint8_t *block, size_t stride, head heads[2]) {
    words multipliers = load_rows(block + 192, stride);
    floats scale = widen_low_halves(load_word(block + 206, stride) >> 16);
    UNROLLED for (int second = 0; second < 2; second++) {
        heads[second].by.scale = scale;
        heads[second].by.half_scales = (words)((shorts)interleave_bytes(multipliers, multipliers, second) >> 8);
    }
}

SIMD void unpack_q6_k(coding is, const uint8_t *block, int second, size_t stride, unpacked *w) {
    const uint8_t *nibbles = block + second * 64;
    UNROLLED for (int part = 0; part < 2; part++) {
        words low[2] = {load_part(is, nibbles, stride, part), load_part(is, nibbles + 32, stride, part)}, groups[4];
        words high = load_part(is, block + 128 + second * 32, stride, part);
        UNROLLED for (int u = 0; u < 4; u++)
            groups[u] = (low[u % 2] >> u / 2 * 4 & 0x0f0f0f0f) | move_in_bytes(high, 2 * u, 4, 0x30);
        transpose(groups, w->codes + 4 * part);
    }
}

// Q2_K's and Q3_K's 32 bytes.
SIMD void unpack_crumbs(coding is, const uint8_t *at, size_t stride, unpacked *w) {
    UNROLLED for (int part = 0; part < 2; part++) {
        words loaded = load_part(is, at, stride, part);
        spread(loaded, loaded, w->codes + 4 * part);
    }
    UNROLLED for (int j = 0; j < 8; j++) w->codes[j] = w->codes[j] >> (words)EACH_ROW(0, 2, 4, 6) & 0x03030303;
}

SIMD void unpack_q2_k_heads(const uint8_t *block, size_t stride, head heads[2]) {
    words all = load_rows(block, stride), both = load_word(block + 80, stride);
    UNROLLED for (int second = 0; second < 2; second++) {
        factors *by = &heads[second].by;
        words multipliers = widen_pairs(all, 8 * second);
        by->scale = widen_low_halves(both), by->minimum = widen_low_halves(both >> 16);
        by->half_scales = multipliers & 0x000f000f, by->half_minimums = multipliers >> 4 & 0x000f000f;
    }
}

SIMD void unpack_q3_k_heads(const uint8_t *block, size_t stride, head heads[2]) {
    words tail = load_rows(block + 92, stride), low = widen_pairs(tail, 4);
    words high = widen_pairs(PICK(tail, tail, 3, 3, 3, 3), 0) << (words)EACH_ROW(4, 4, 2, 2);
    floats scale = widen_low_halves(load_word(block + 106, stride) >> 16);
    UNROLLED for (int second = 0; second < 2; second++) {
        words multipliers = (low >> 4 * second & 0x000f000f) | (high >> 4 * second & 0x00300030);
        heads[second].by.scale = scale, heads[second].by.half_scales = (words)((shorts)multipliers - 32);
    }
}

SIMD void unpack_q3_k(coding is, const uint8_t *block, int second, size_t stride, unpacked *w) {
    unpack_crumbs(is, block + 32 + second * 32, stride, w);
    UNROLLED for (int part = 0; part < 2; part++) {
        words loaded = (load_part(is, block, stride, part) >> second * 4) << 2, third[4];
        spread(loaded, loaded, third);
        UNROLLED for (int j = 0; j < 4; j++)
            w->codes[4 * part + j] |= third[j] >> (words)EACH_ROW(0, 1, 2, 3) & 0x04040404;
    }
}

// codes[j] has value j of run u, as a float, in lane u.
SIMD void unpack_floats(int type, const uint8_t *at, size_t stride, unpacked *w) {
    words packed[8];
    load_transposed(at, gr_row_bytes(type, GR_RUN), stride, packed);
    if (type == GR_F32) load_transposed(at + 16, 32, stride, packed + 4);
    UNROLLED for (int j = 0; j < GR_RUN; j++) {
        if (type == GR_F32) w->codes[j] = packed[j];
        if (type == GR_F16) w->codes[j] = (words)widen_low_halves(packed[j / 2] >> j % 2 * 16);
        if (type == GR_BF16) w->codes[j] = j % 2 ? packed[j / 2] & 0xffff0000 : packed[j / 2] << 16;
    }
}

GR_FN int has_heads(int type) { return !gr_row_bytes(type, 128); }

// The heads of both steps of a block.
SIMD void unpack_heads(int type, const uint8_t *block, size_t stride, head *restrict heads) {
    switch (type) {
        case GR_Q2_K: unpack_q2_k_heads(block, stride, heads); break;
        case GR_Q3_K: unpack_q3_k_heads(block, stride, heads); break;
        case GR_Q4_K:
        case GR_Q5_K: unpack_k_heads(block, stride, heads); break;
        case GR_Q6_K: unpack_q6_k_heads(block, stride, heads); break;
        case GR_IQ4_XS: unpack_iq4_xs_heads(block, stride, heads); break;
        default:
            heads[0].by.scale = heads[1].by.scale = codebook_scale(type, block, stride);
            UNROLLED for (int second = 0; second < 2; second++)
                unpack_codebook_head(type, block, second, stride, &heads[second]);
    }
}

// The step at `at` in rows that are `stride` bytes apart. In a type with heads, the first or the second of that block.
SIMD void unpack(int type, coding is, const uint8_t *at, int second, size_t stride, const head heads[2], unpacked *w) {
    if (has_heads(type)) {
        const head *h = &heads[second];
        w->by.scale = h->by.scale;
        if (GR_HAS_MINIMUM(type)) w->by.minimum = h->by.minimum;
        if (coding_of(type).has_half_scales) w->by.half_scales = h->by.half_scales;
        if (GR_HAS_HALF_MINIMUMS(type)) w->by.half_minimums = h->by.half_minimums;
    }
    switch (type) {
        case GR_F32:
        case GR_F16:
        case GR_BF16: unpack_floats(type, at, stride, w); break;
        case GR_Q8_0: unpack_q8_0(is, at, stride, w); break;
        case GR_Q4_0:
        case GR_Q4_1:
        case GR_Q5_0:
        case GR_Q5_1: unpack_q4_q5(type, at, stride, w); break;
        case GR_Q2_0: w->by.scale = load_q2_0(at, stride, w->codes); break;
        case GR_MXFP4: unpack_mxfp4(at, stride, w); break;
        case GR_NVFP4: unpack_nvfp4(at, stride, w); break;
        case GR_Q2_K: unpack_crumbs(is, at + 16 + second * 32, stride, w); break;
        case GR_Q3_K: unpack_q3_k(is, at, second, stride, w); break;
        case GR_Q4_K:
        case GR_Q5_K: unpack_k(is, at, second, stride, w); break;
        case GR_Q6_K: unpack_q6_k(is, at, second, stride, w); break;
        case GR_IQ4_NL: unpack_iq4_nl(at, stride, w); break;
        case GR_IQ4_XS: unpack_levels(type, at + 8 + second * 64, 16, stride, w); break;
        default: unpack_codebook(type, &heads[second], w->codes);
    }
}

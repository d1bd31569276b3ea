// A step of weights in vectors, and the moves that get it there. Written once for every vector width.
//
// Each 128 bits of a vector belong to one row of the matrix, and lane u of those to unit u of the step. So a unit's
// sum builds up in a lane of its own, and nothing has to be added across lanes until a row ends.
//
// The including file supplies `bytes`, `shorts`, `words`, `ints` and `floats`, and these, which go row by row:
//   load_rows(at, stride)       16 bytes of each row
//   load_word(at, stride)       4 bytes of each row, in all four lanes
//   load_wide(at, stride, part) 32 bytes of each row of the first or the second half of the rows
//   narrow(a, b, half)          from two such parts, the first or the second 16 bytes of each row
//   load_inputs(step, j, wide)  what `codes[j]` meets
//   load_shared(at)             the same 16 bytes for all rows
//   PICK(a, b, i, j, k, l)      a[i], a[j], b[k], b[l]
//   interleave_low, _high       a[0], b[0], a[1], b[1], and the same of 2 and 3
//   interleave_bytes            the same of the low or the high 8 bytes
//   select_bits(mask, a, b)     a's bits where the mask has ones, and b's elsewhere
//   bytes_from(a, m, n)         each word's 8 bits from bit 0, m, n and m + n
//   look_up(table, picks)       the table's byte for each byte
//   look_up_entries             a `codebook`'s 16 bits for the even bytes of some `indices`, and for the odd ones
//   set_entry, set_indices      fill those two types
//   load_scales(at, pitch, ..)  the half at `at + u * pitch` in lane u, as a float
//   load_bytes(at, pitch, ..)   the byte there, as a word
//   larger(a, b)                of two words, as signed numbers
//   load_q2_0                   a step of the commonest type: its codes, and its scales as the result
//   widen_low_halves            the half in each word's low 16 bits, as a float
//   dot_bytes                   adds each lane's sum of code * x to each activation's dot, for codes of this `coding`
//   dot_halves                  the same, with each half of a group times its 16 bits of the multipliers
//   dot_shorts(a, b)            the sum of the products of each word's two int16
//   store_row                   one row's 16 bytes
//   store_low_bytes             the lowest byte of each of 32 words
//   store_firsts                each row's first lane
// With GFNI it also supplies AFFINE(a, matrix, constant). Bit i of each byte becomes the parity of those of its bits
// that byte 7 - i of the matrix has, and is flipped if the constant has bit i.
// 8-bit codes are signed, plus SIGNED_BIAS; all others are unsigned.
#pragma once
#include "simd_bundle.h"

// What the codes of four groups of each row are multiplied by, like gr_group's other fields.
typedef struct {
    floats scale, minimum, second_scale;
    words half_scales, half_minimums;  // two int16
} factors;

// `codes[j]` meets word j of a gr_code_step, unless it is wide.
typedef struct {
    words codes[8];
    factors by;
} unpacked;

// What is unpacked ahead of its step, in the types whose blocks are two steps long. The steps share some of this work,
// and indices need time to get from a vector to the integer units.
typedef struct {
    factors by;
    indices indices[2];
    words flags;
} head;

// What becomes vectors 4 * part to 4 * part + 3 of the codes, from 32 bytes of each row.
SIMD words load_part(coding is, const uint8_t *at, size_t stride, int part) {
    return is.wide ? load_wide(at, stride, part) : load_rows(at + 16 * part, stride);
}

// out[j] has word j of in[u] in lane u.
SIMD void transpose(const words in[4], words out[4]) {
    words low_ab = interleave_low(in[0], in[1]), low_cd = interleave_low(in[2], in[3]);
    words high_ab = interleave_high(in[0], in[1]), high_cd = interleave_high(in[2], in[3]);
    out[0] = PICK(low_ab, low_cd, 0, 1, 0, 1);
    out[1] = PICK(low_ab, low_cd, 2, 3, 2, 3);
    out[2] = PICK(high_ab, high_cd, 0, 1, 0, 1);
    out[3] = PICK(high_ab, high_cd, 2, 3, 2, 3);
}

// out[j] has word j of the 16 bytes at `at + u * pitch` in lane u.
SIMD void load_transposed(const uint8_t *at, size_t pitch, size_t stride, words out[4]) {
    words loaded[4];
    UNROLLED for (int u = 0; u < 4; u++) loaded[u] = load_rows(at + u * pitch, stride);
    transpose(loaded, out);
}

// out[j] is a[j], a[j], b[j], b[j].
SIMD void spread(words a, words b, words out[4]) {
    out[0] = PICK(a, b, 0, 0, 0, 0);
    out[1] = PICK(a, b, 1, 1, 1, 1);
    out[2] = PICK(a, b, 2, 2, 2, 2);
    out[3] = PICK(a, b, 3, 3, 3, 3);
}

// Byte i of each word is the one of that word that byte i of `picks` names, or zero for 0x80.
SIMD words in_each_word(words source, uint32_t picks) {
    return look_up(source, (words)EACH_ROW(0, 0x04040404, 0x08080808, 0x0c0c0c0c) + picks);
}

// Lane u has byte `first + u` of the 16, as an unsigned word.
SIMD words widen_bytes(words source, int first) {
    return look_up(source, (words)EACH_ROW(0, 1, 2, 3) + (0x80808000 + first));
}

// Lane u has bytes `first + 2u` and the next, as two unsigned halves.
SIMD words widen_pairs(words source, int first) {
    return look_up(source, (words)EACH_ROW(0, 0x20002, 0x40004, 0x60006) + (0x80018000 + first * 0x10001u));
}

// The half at `at`, in all four lanes. The two bytes after it are read too.
SIMD floats load_half(const uint8_t *at, size_t stride) { return widen_low_halves(load_word(at, stride)); }

// The low 16 bits of lane u have half u of the first or the second four in `all`.
SIMD words halves_of(words all, int second) {
    return (second ? PICK(all, all, 2, 2, 3, 3) : PICK(all, all, 0, 0, 1, 1)) >> (words)EACH_ROW(0, 16, 0, 16);
}

// out[j] has word j of the 8 bytes at `at + 8u` in lane u.
SIMD void load_pairs(const uint8_t *at, size_t stride, words out[2]) {
    words first = load_rows(at, stride), second = load_rows(at + 16, stride);
    out[0] = PICK(first, second, 0, 2, 0, 2);
    out[1] = PICK(first, second, 1, 3, 1, 3);
}

// Byte i of a lane is all ones if byte `k` of its `flags` has the bit that byte i of `bits` has.
SIMD words flags_to_masks(words flags, int k, uint32_t bits) {
    words copies = in_each_word(flags, k * 0x01010101u);
    return (words)((bytes)(copies & bits) == (bytes)((words){0} + bits));
}

SIMD words move_bit(words bits, int from, int to) { return from < to ? bits << (to - from) : bits >> (from - to); }

// The same within each byte, of which only the bits of `mask` are kept.
SIMD words move_in_bytes(words bits, int from, int to, uint8_t mask) {
#ifdef AFFINE
    uint64_t matrix = 0;
    UNROLLED for (int i = 0; i < 8; i++)
        if (mask >> i & 1) matrix |= UINT64_C(1) << (8 * (7 - i) + i + from - to);
    if (from != to) return AFFINE(bits, matrix, 0);
#endif
    return move_bit(bits, from, to) & mask * 0x01010101u;
}

SIMD floats as_floats(words numbers) { return __builtin_convertvector((ints)numbers, floats); }

// The vector operations that the simd_*.h files are written in, for AVX2 with or without VNNI: two rows a vector.
// The including file supplies GR_TARGET, the codebooks and the dot products of bytes.
#pragma once
#include <immintrin.h>

#include "simd_bundle.h"

#define SIMD GR_TARGET GR_FN

enum { VECTOR_ROWS = 2, ODD_Q2_0_SHIFT = 2 };

typedef uint8_t bytes __attribute__((vector_size(32)));
typedef int16_t shorts __attribute__((vector_size(32)));
typedef uint32_t words __attribute__((vector_size(32)));
typedef int32_t ints __attribute__((vector_size(32)));
typedef float floats __attribute__((vector_size(32)));

#define EACH_ROW(a, b, c, d) {a, b, c, d, a, b, c, d}
#define PICK(a, b, i, j, k, l) ((words)_mm256_shuffle_ps((__m256)(a), (__m256)(b), _MM_SHUFFLE(l, k, j, i)))

SIMD words load_rows(const uint8_t *at, size_t stride) {
    return (words)_mm256_loadu2_m128i((const __m128i *)(at + stride), (const __m128i *)at);
}

SIMD words load_shared(const void *at) { return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128(at)); }

SIMD words load_wide(const uint8_t *at, size_t stride, int part) {
    return (words)_mm256_loadu_si256((const __m256i *)(at + part * stride));
}

SIMD words load_inputs(const gr_code_step *x, int j, int wide) {
    return wide ? (words)_mm256_loadu_si256((const __m256i *)x->words[j % 4]) : load_shared(x->words[j % 4][j / 4]);
}

SIMD words narrow(words first, words second, int half) {
    __m256i a = (__m256i)first, b = (__m256i)second;
    return (words)(half ? _mm256_permute2x128_si256(a, b, 0x31) : _mm256_permute2x128_si256(a, b, 0x20));
}

SIMD words interleave_low(words a, words b) { return (words)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b); }
SIMD words interleave_high(words a, words b) { return (words)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b); }
SIMD words look_up(words table, words picks) { return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)picks); }

SIMD words interleave_bytes(words a, words b, int high) {
    return (words)(high ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}

SIMD words load_word(const uint8_t *at, size_t stride) {
    __m256i first = _mm256_broadcastd_epi32(_mm_loadu_si32(at));
    return (words)_mm256_blend_epi32(first, _mm256_broadcastd_epi32(_mm_loadu_si32(at + stride)), 0xf0);
}

SIMD words select_bits(uint32_t mask, words ones, words zeros) { return (ones & mask) | (zeros & ~mask); }

SIMD words bytes_from(words source, int second, int third) {
    words halves = (words)_mm256_blend_epi16((__m256i)source, (__m256i)(source << (16 - third)), 0xaa);
    return select_bits(0x00ff00ff, halves, halves << (8 - second));
}

// The 16 bits at AT(0) to AT(7). The first is loaded as a word.
#define WITH(AT, n, others) _mm_insert_epi16(others, gr_load_u16((const uint8_t *)AT(n)), n)
#define FOUR_HALVES(AT) WITH(AT, 3, WITH(AT, 2, WITH(AT, 1, _mm_loadu_si32(AT(0)))))
#define EIGHT_HALVES(AT) WITH(AT, 7, WITH(AT, 6, WITH(AT, 5, WITH(AT, 4, FOUR_HALVES(AT)))))

SIMD floats load_halves(const uint16_t *at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at)); }

SIMD floats load_int8s(const int8_t *at) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)at)));
}

SIMD floats load_scales(const uint8_t *at, size_t pitch, size_t stride) {
#define SCALE(n) (at + n / GR_STEP * stride + n % GR_STEP * pitch)
    return _mm256_cvtph_ps(EIGHT_HALVES(SCALE));
}

// Each load puts its byte at the bottom of its own lane.
SIMD words load_bytes(const uint8_t *at, size_t pitch, size_t stride) {
    __m128i rows[VECTOR_ROWS];
    UNROLLED for (int row = 0; row < VECTOR_ROWS; row++, at += stride) {
#define LANE(u) _mm_loadu_si128((const __m128i *)(at + u * (pitch - 4)))
        rows[row] = _mm_blend_epi32(_mm_blend_epi32(LANE(0), LANE(1), 2), _mm_blend_epi32(LANE(2), LANE(3), 8), 12);
    }
    return (words)_mm256_setr_m128i(rows[0], rows[1]) & 255;
}

SIMD words larger(words a, words b) { return (words)_mm256_max_epi32((__m256i)a, (__m256i)b); }

SIMD void load_q2_0_words(const uint8_t *at, size_t stride, words packed[2]) {
    words first = load_rows(at + 2, stride), second = load_rows(at + 20, stride);
    packed[0] = PICK(first, second, 0, 2, 0, 2), packed[1] = PICK(first, second, 1, 3, 1, 3);
}

// The codes are four times too large for odd j, which saves shifts: their sum is divided instead.
SIMD words q2_0_codes(const words packed[2], int j) { return packed[j / 4] >> j % 4 / 2 * 4 & 0x03030303 << j % 2 * 2; }

SIMD floats load_q2_0_scales(const uint8_t *at, size_t stride) {
#define BLOCK(n) (at + n / 2 * stride + n % 2 * 18)
    __m128i halves = FOUR_HALVES(BLOCK);
    return _mm256_cvtph_ps(_mm_unpacklo_epi16(halves, halves));
}

SIMD floats load_q2_0(const uint8_t *at, size_t stride, words codes[8]) {
    words packed[2];
    load_q2_0_words(at, stride, packed);
    UNROLLED for (int j = 0; j < 8; j++) codes[j] = q2_0_codes(packed, j);
    return load_q2_0_scales(at, stride);
}

SIMD floats widen_low_halves(words halves) {
    __m256i packed = (__m256i)look_up(halves, (words)EACH_ROW(0x05040100, 0x0d0c0908, 0, 0));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 8)));
}

SIMD void store_row(void *at, words rows, int row) {
    _mm_storeu_si128(at, row ? _mm256_extracti128_si256((__m256i)rows, 1) : _mm256_castsi256_si128((__m256i)rows));
}

SIMD void store_low_bytes(int8_t *at, const words group[4]) {
    __m256i first = _mm256_packus_epi32((__m256i)(group[0] & 255), (__m256i)(group[1] & 255));
    __m256i second = _mm256_packus_epi32((__m256i)(group[2] & 255), (__m256i)(group[3] & 255));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((__m256i *)at, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order));
}

SIMD void store_firsts(floats values, float *out) {
    __m256 packed = _mm256_permutevar8x32_ps(values, _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0));
    _mm_storel_pi((__m64 *)out, _mm256_castps256_ps128(packed));
}

SIMD ints dot_shorts(words a, words b) { return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

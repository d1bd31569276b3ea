// The vector operations that the simd_*.h files are written in, for AVX-512 with VNNI, VBMI and GFNI.
// A vector has four rows.
#ifdef __x86_64__
#include <immintrin.h>

#include "simd_bundle.h"

#define GR_TARGET __attribute__((target("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,gfni")))
#define GR_TABLE gr_avx512_kernels
#define SIMD GR_TARGET GR_FN

enum { VECTOR_ROWS = 4, ODD_Q2_0_SHIFT = 0 };

typedef uint8_t bytes __attribute__((vector_size(64)));
typedef int16_t shorts __attribute__((vector_size(64)));
typedef uint16_t halves __attribute__((vector_size(64)));
typedef uint32_t words __attribute__((vector_size(64)));
typedef int32_t ints __attribute__((vector_size(64)));
typedef float floats __attribute__((vector_size(64)));

#define EACH_ROW(a, b, c, d) {a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d}
#define PICK(a, b, i, j, k, l) ((words)_mm512_shuffle_ps((__m512)(a), (__m512)(b), _MM_SHUFFLE(l, k, j, i)))
#define AFFINE(source, matrix, constant) \
    ((words)_mm512_gf2p8affine_epi64_epi8((__m512i)(source), _mm512_set1_epi64((int64_t)(matrix)), constant))

SIMD words load_rows(const uint8_t *at, size_t stride) {
    __m512i rows = _mm512_castsi128_si512(_mm_loadu_si128((const __m128i *)at));
    rows = _mm512_inserti32x4(rows, _mm_loadu_si128((const __m128i *)(at + stride)), 1);
    rows = _mm512_inserti32x4(rows, _mm_loadu_si128((const __m128i *)(at + 2 * stride)), 2);
    return (words)_mm512_inserti32x4(rows, _mm_loadu_si128((const __m128i *)(at + 3 * stride)), 3);
}

SIMD words load_shared(const void *at) { return (words)_mm512_broadcast_i32x4(_mm_loadu_si128(at)); }

SIMD words load_wide(const uint8_t *at, size_t stride, int part) {
    __m512i first = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)(at + 2 * part * stride)));
    return (words)_mm512_inserti64x4(first, _mm256_loadu_si256((const __m256i *)(at + (2 * part + 1) * stride)), 1);
}

SIMD words load_inputs(const gr_code_step *x, int j, int wide) {
    if (!wide) return load_shared(x->words[j % 4][j / 4]);
    return (words)_mm512_broadcast_i32x8(_mm256_loadu_si256((const __m256i *)x->words[j % 4]));
}

SIMD words narrow(words first, words second, int half) {
    __m512i a = (__m512i)first, b = (__m512i)second;
    return (words)(half ? _mm512_shuffle_i32x4(a, b, 0xdd) : _mm512_shuffle_i32x4(a, b, 0x88));
}

SIMD words interleave_low(words a, words b) { return (words)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b); }
SIMD words interleave_high(words a, words b) { return (words)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b); }
SIMD words look_up(words table, words picks) { return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)picks); }

SIMD words interleave_bytes(words a, words b, int high) {
    return (words)(high ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b) : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
}

SIMD words load_word(const uint8_t *at, size_t stride) {
    __m512i rows = _mm512_broadcastd_epi32(_mm_loadu_si32(at));
    UNROLLED for (int row = 1; row < VECTOR_ROWS; row++)
        rows = _mm512_mask_broadcastd_epi32(rows, 15 << 4 * row, _mm_loadu_si32(at + row * stride));
    return (words)rows;
}

SIMD words select_bits(uint32_t mask, words ones, words zeros) {
    return (words)_mm512_ternarylogic_epi32((__m512i)zeros, (__m512i)ones, _mm512_set1_epi32((int)mask), 0xd8);
}

SIMD words bytes_from(words source, int second, int third) {
    words starts = (words)EACH_ROW(0, 0x20202020, 0, 0x20202020) + (second << 8 | third << 16 | (second + third) << 24);
    return (words)_mm512_multishift_epi64_epi8((__m512i)starts, (__m512i)source);
}

typedef struct {
    _Alignas(64) uint8_t planes[2][2048];  // the entries' low bytes, and their high bytes
    uint16_t entries[2048 + 1];            // any of them may be loaded as a word
} codebook;

static void set_entry(codebook *book, int index, uint16_t entry) {
    book->planes[0][index] = (uint8_t)entry, book->planes[1][index] = (uint8_t)(entry >> 8);
    book->entries[index] = entry;
}

typedef struct {
    words low, high;
} indices;

SIMD void set_indices(indices *of, int high_bits, words low, words high) {
    of->low = low;
    if (high_bits) of->high = high;
}

// A permutation looks up 64 bytes in a table of 64. Four of them cover an index's low byte.
SIMD __m512i permute_plane(const uint8_t *plane, int high_bits, const indices *of) {
    const __m512i *tables = (const __m512i *)plane;
    __m512i low = (__m512i)of->low, found[4];
    __mmask64 sixth = _mm512_test_epi8_mask(low, _mm512_set1_epi8(64)), seventh = _mm512_movepi8_mask(low);
    UNROLLED for (int i = 0; i < 1 << high_bits; i++, tables += 4) {
        found[i] = _mm512_mask_permutexvar_epi8(_mm512_permutexvar_epi8(low, tables[0]), sixth, low, tables[1]);
        found[i] = _mm512_mask_permutexvar_epi8(found[i], seventh, low, tables[2]);
        found[i] = _mm512_mask_permutexvar_epi8(found[i], _kand_mask64(sixth, seventh), low, tables[3]);
    }
    UNROLLED for (int bit = high_bits - 1; bit >= 0; bit--) {
        __mmask64 set = _mm512_test_epi8_mask((__m512i)of->high, _mm512_set1_epi8((char)(1 << bit)));
        UNROLLED for (int i = 0; i < 1 << bit; i++)
            found[i] = _mm512_mask_blend_epi8(set, found[i], found[i + (1 << bit)]);
    }
    return found[0];
}

// From the low and the high bytes of some 16-bit numbers.
SIMD void join_bytes(words low, words high, words even_and_odd[2]) {
    even_and_odd[0] = select_bits(0x00ff00ff, low, high << 8);
    even_and_odd[1] = select_bits(0x00ff00ff, low >> 8, high);
}

// Only IQ1's codebook is so large that gathering is quicker.
SIMD void look_up_entries(const codebook *book, int high_bits, const indices *of, words entries[2]) {
    if (high_bits < 3) {
        words low = (words)permute_plane(book->planes[0], high_bits, of);
        join_bytes(low, (words)permute_plane(book->planes[1], high_bits, of), entries);
        return;
    }
    join_bytes(of->low, of->high & 0x07070707, entries);
    UNROLLED for (int odd = 0; odd < 2; odd++) {
        words first = (words)_mm512_i32gather_epi32((__m512i)(entries[odd] & 0xffff), book->entries, 2);
        words second = (words)_mm512_i32gather_epi32((__m512i)(entries[odd] >> 16), book->entries, 2);
        entries[odd] = select_bits(0xffff, first, second << 16);
    }
}

SIMD floats load_halves(const uint16_t *at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)at)); }

SIMD floats load_int8s(const int8_t *at) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)at)));
}

// The picks of a byte permutation that fetches the halves at these offsets.
SIMD __m512i halves_at(halves offsets) { return (__m512i)(offsets * 0x0101 + 0x0100); }

// Each permutation takes its halves from 64 bytes of one row.
SIMD floats load_scales(const uint8_t *at, size_t pitch, size_t stride) {
    int together = 3 * pitch < 64 ? 4 : 2, last_start = GR_STEP * (int)pitch - 64;
    halves offsets = (halves){0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} * (uint16_t)pitch;
    __m512i found = {0};
    UNROLLED for (int i = 0; i < VECTOR_ROWS * GR_STEP; i += together) {
        int first = i % GR_STEP * (int)pitch, start = first < last_start ? first : last_start;
        __m512i picks = halves_at(offsets - (uint16_t)start);
        __m512i window = _mm512_loadu_si512(at + i / GR_STEP * stride + start);
        __mmask64 these = ((UINT64_C(1) << 2 * together) - 1) << 2 * i;
        found = i ? _mm512_mask_permutexvar_epi8(found, these, picks, window) : _mm512_permutexvar_epi8(picks, window);
    }
    return _mm512_cvtph_ps(_mm512_castsi512_si256(found));
}

SIMD words load_bytes(const uint8_t *at, size_t pitch, size_t stride) {
    __m512i picks = (__m512i)((words)EACH_ROW(0, 1, 2, 3) * (uint32_t)pitch), found = {0};
    UNROLLED for (int row = 0; row < VECTOR_ROWS; row++) {
        __m512i window = _mm512_loadu_si512(at + row * stride);
        found = _mm512_mask_permutexvar_epi8(found, UINT64_C(0x1111) << 16 * row, picks, window);
    }
    return (words)found;
}

SIMD words larger(words a, words b) { return (words)_mm512_max_epi32((__m512i)a, (__m512i)b); }

// Any of the 32 bytes at `at` in each row. `picks` counts from 32 in odd rows, and `later` marks those of rows 2 and 3.
SIMD __m512i pick_from_rows(const uint8_t *at, size_t stride, __m512i picks, __mmask64 later) {
    __m512i pairs[2] = {(__m512i)load_wide(at, stride, 0), (__m512i)load_wide(at, stride, 1)};
    return _mm512_mask_permutexvar_epi8(_mm512_permutexvar_epi8(picks, pairs[0]), later, picks, pairs[1]);
}

// A matrix over GF(2) moves two bits of each byte to the bottom, and clears the others.
SIMD floats load_q2_0(const uint8_t *at, size_t stride, words codes[8]) {
    words odd_rows = {0, 0, 0, 0, 32, 32, 32, 32, 0, 0, 0, 0, 32, 32, 32, 32};
    __m512i picks = (__m512i)((odd_rows + (words)EACH_ROW(2, 10, 20, 28)) * 0x01010101 + 0x03020100);
    UNROLLED for (int j = 0; j < 8; j++) {
        __m512i packed = pick_from_rows(at + j / 4 * 4, stride, picks, ~UINT64_C(0) << 32);
        codes[j] = AFFINE(packed, UINT64_C(0x0102) << (48 + j % 4 * 2), 0);
    }
    __m512i scales = halves_at((halves){0, 0, 18, 18, 32, 32, 50, 50, 0, 0, 18, 18, 32, 32, 50, 50});
    return _mm512_cvtph_ps(_mm512_castsi512_si256(pick_from_rows(at, stride, scales, 0xffff0000)));
}

SIMD floats widen_low_halves(words source) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)source)); }

SIMD void store_row(void *at, words rows, int row) {
    __m512i all = (__m512i)rows;
    _mm_storeu_si128(at, row == 3   ? _mm512_extracti32x4_epi32(all, 3)
                         : row == 2 ? _mm512_extracti32x4_epi32(all, 2)
                         : row == 1 ? _mm512_extracti32x4_epi32(all, 1)
                                    : _mm512_castsi512_si128(all));
}

SIMD void store_low_bytes(int8_t *at, const words group[2]) {
    UNROLLED for (int v = 0; v < 2; v++) _mm_storeu_si128((__m128i *)at + v, _mm512_cvtepi32_epi8((__m512i)group[v]));
}

SIMD void store_firsts(floats values, float *out) {
    __m512i firsts = _mm512_castsi128_si512(_mm_setr_epi32(0, 4, 8, 12));
    _mm_storeu_ps(out, _mm512_castps512_ps128(_mm512_permutexvar_ps(firsts, values)));
}

SIMD ints dot_shorts(words a, words b) { return (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

SIMD ints add_products(ints sums, words codes, words x) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
}

#include "simd_vnni.h"
// These use its dot products.
#include "simd_deal.h"
#include "simd_multiply.h"

SIMD void multiply(int type, const gr_product *product) { multiply_strips(type, product); }

// Last: it uses all of the above.
#include "kernel_table.h"
#endif

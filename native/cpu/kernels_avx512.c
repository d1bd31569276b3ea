// The vector operations that the simd_*.h files are written in, for AVX-512 VNNI: four rows a vector.
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

#define GR_TARGET __attribute__((target("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#define GR_TABLE gr_avx512_kernels
#define SIMD GR_TARGET GR_FN

enum { VECTOR_ROWS = 4, SIGNED_BIAS = 128 };

typedef uint8_t bytes __attribute__((vector_size(64)));
typedef uint32_t words __attribute__((vector_size(64)));
typedef int32_t ints __attribute__((vector_size(64)));
typedef float floats __attribute__((vector_size(64)));

#define EACH_ROW(a, b, c, d) {a, b, c, d, a, b, c, d, a, b, c, d, a, b, c, d}
#define PICK(a, b, i, j, k, l) ((words)_mm512_shuffle_ps((__m512)(a), (__m512)(b), _MM_SHUFFLE(l, k, j, i)))

SIMD words load_rows(const uint8_t *at, size_t stride) {
    __m512i rows = _mm512_castsi128_si512(_mm_loadu_si128((const __m128i *)at));
    rows = _mm512_inserti32x4(rows, _mm_loadu_si128((const __m128i *)(at + stride)), 1);
    rows = _mm512_inserti32x4(rows, _mm_loadu_si128((const __m128i *)(at + 2 * stride)), 2);
    return (words)_mm512_inserti32x4(rows, _mm_loadu_si128((const __m128i *)(at + 3 * stride)), 3);
}

SIMD words load_shared(const void *at) { return (words)_mm512_broadcast_i32x4(_mm_loadu_si128(at)); }
SIMD words interleave_low(words a, words b) { return (words)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b); }
SIMD words interleave_high(words a, words b) { return (words)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b); }
SIMD words look_up(words table, words picks) { return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)picks); }

SIMD words gather(const uint32_t *table, words indices) {
    return (words)_mm512_i32gather_epi32((__m512i)indices, table, 4);
}

SIMD floats load_halves(const uint16_t *at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)at)); }

SIMD floats widen_halves(const uint64_t rows[VECTOR_ROWS]) {
    return _mm512_cvtph_ps(_mm256_set_epi64x(rows[3], rows[2], rows[1], rows[0]));
}

SIMD floats widen_half_pairs(const uint32_t rows[VECTOR_ROWS]) {
    __m128i pairs = _mm_set_epi64x(rows[2] | (uint64_t)rows[3] << 32, rows[0] | (uint64_t)rows[1] << 32);
    __m512i twice = _mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
    return _mm512_permutexvar_ps(twice, _mm512_castps256_ps512(_mm256_cvtph_ps(pairs)));
}

SIMD floats widen_low_halves(words halves) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)halves)); }

SIMD void store_rows(floats values, float *out) {
    __m512i firsts = _mm512_castsi128_si512(_mm_setr_epi32(0, 4, 8, 12));
    _mm_storeu_ps(out, _mm512_castps512_ps128(_mm512_permutexvar_ps(firsts, values)));
}

SIMD ints dot_bytes(int bits, const words *codes, const uint32_t (*x)[GR_STEP], int count) {
    __m512i sums[2] = {0};
    UNROLLED for (int j = 0; j < count; j++)
        sums[j % 2] = _mm512_dpbusd_epi32(sums[j % 2], (__m512i)codes[j], (__m512i)load_shared(x[j]));
    return (ints)sums[0] + ((ints)sums[1] >> (bits == 2 ? 2 : 0));
}

#include "simd_multiply.h"

GR_TARGET GR_FN floats load_int8s(const int8_t *at) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)at)));
}

#include "kernel_table.h"
#endif

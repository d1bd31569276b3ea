// The vector operations that the simd_*.h files are written in, for AVX2: two rows a vector.
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels.h"

#define GR_TARGET __attribute__((target("avx2,f16c")))
#define GR_TABLE gr_avx2_kernels
#define SIMD GR_TARGET GR_FN

enum { VECTOR_ROWS = 2, SIGNED_BIAS = 0 };

typedef uint8_t bytes __attribute__((vector_size(32)));
typedef uint32_t words __attribute__((vector_size(32)));
typedef int32_t ints __attribute__((vector_size(32)));
typedef float floats __attribute__((vector_size(32)));

#define EACH_ROW(a, b, c, d) {a, b, c, d, a, b, c, d}
#define PICK(a, b, i, j, k, l) ((words)_mm256_shuffle_ps((__m256)(a), (__m256)(b), _MM_SHUFFLE(l, k, j, i)))

SIMD words load_rows(const uint8_t *at, size_t stride) {
    return (words)_mm256_loadu2_m128i((const __m128i *)(at + stride), (const __m128i *)at);
}

SIMD words load_shared(const void *at) { return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128(at)); }
SIMD words interleave_low(words a, words b) { return (words)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b); }
SIMD words interleave_high(words a, words b) { return (words)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b); }
SIMD words look_up(words table, words picks) { return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)picks); }

// As fast as the gather instruction on Zen 3, without its cost on Intel's cores with the Downfall microcode.
SIMD words gather(const uint32_t *table, words indices) {
    __m256i all = (__m256i)indices;
    __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    uint64_t rows[2] = {_mm_cvtsi128_si64(packed), _mm_extract_epi64(packed, 1)};
#define AT(lane) _mm256_set1_epi32((int)table[(uint16_t)(rows[(lane) / 4] >> (lane) % 4 * 16)])
#define TWO(lane) _mm256_blend_epi32(AT(lane), AT(lane + 1), 0xaa)
#define FOUR(lane) _mm256_blend_epi32(TWO(lane), TWO(lane + 2), 0xcc)
    return (words)_mm256_blend_epi32(FOUR(0), FOUR(4), 0xf0);
}

SIMD floats load_halves(const uint16_t *at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at)); }
SIMD floats widen_halves(const uint64_t rows[VECTOR_ROWS]) { return _mm256_cvtph_ps(_mm_set_epi64x(rows[1], rows[0])); }

SIMD floats widen_half_pairs(const uint32_t rows[VECTOR_ROWS]) {
    __m128i pairs = _mm_cvtsi64_si128(rows[0] | (uint64_t)rows[1] << 32);
    return _mm256_cvtph_ps(_mm_unpacklo_epi16(pairs, pairs));
}

SIMD floats widen_low_halves(words halves) {
    __m256i packed = (__m256i)look_up(halves, (words)EACH_ROW(0x05040100, 0x0d0c0908, 0, 0));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 8)));
}

SIMD void store_rows(floats values, float *out) {
    __m256 packed = _mm256_permutevar8x32_ps(values, _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0));
    _mm_storel_pi((__m64 *)out, _mm256_castps256_ps128(packed));
}

typedef int16_t shorts __attribute__((vector_size(32)));

// Sums of two adjacent products. Signed codes pass their signs to x.
SIMD shorts multiply_bytes(int bits, words codes, const uint32_t x[GR_STEP]) {
    __m256i w = (__m256i)codes, input = (__m256i)load_shared(x);
    if (bits < 8) return (shorts)_mm256_maddubs_epi16(w, input);
    return (shorts)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(input, w));
}

// Products are added in 16 bits for as long as they cannot overflow.
SIMD ints dot_bytes(int bits, const words *codes, const uint32_t (*x)[GR_STEP], int count) {
    int run = bits <= 4 ? count : bits == 5 ? 4 : bits == 6 ? 2 : 1;
    ints sum = {0};
    UNROLLED for (int first = 0; first < count; first += run) {
        shorts sums[2] = {0};
        UNROLLED for (int j = first; j < first + run; j++) sums[j % 2] += multiply_bytes(bits, codes[j], x[j]);
        sum += (ints)_mm256_madd_epi16((__m256i)(sums[0] + (sums[1] >> (bits == 2 ? 2 : 0))), _mm256_set1_epi16(1));
    }
    return sum;
}

#include "simd_multiply.h"

GR_TARGET GR_FN floats load_int8s(const int8_t *at) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)at)));
}

#include "kernel_table.h"
#endif

// The kernels for AVX2.
#ifdef __x86_64__
#define GR_TARGET __attribute__((target("avx2,f16c")))
#define GR_TABLE gr_avx2_kernels
#include "simd_avx2.h"

enum { SIGNED_BIAS = 0 };
#include "simd_coding.h"

typedef struct {
    uint16_t entries[2048 + 1];  // any of them may be loaded as a word
} codebook;

static void set_entry(codebook *book, int index, uint16_t entry) { book->entries[index] = entry; }

typedef union {
    words vectors[2];
    uint16_t narrow[VECTOR_ROWS][8];   // two of 8 bits
    uint32_t wide[2][VECTOR_ROWS][4];  // two of 16
} indices;

SIMD void set_indices(indices *of, int high_bits, words low, words high) {
    high &= ((1 << high_bits) - 1) * 0x01010101u;
    of->vectors[0] = high_bits ? interleave_bytes(low, high, 0) : low;
    if (high_bits) of->vectors[1] = interleave_bytes(low, high, 1);
}

// Loads are what this runs out of, so one brings two indices.
SIMD void nth_entries(const codebook *book, int high_bits, const indices *of, int row, int n, const uint16_t *at[2]) {
    uint32_t pair = high_bits ? of->wide[n / 4][row][n % 4] : of->narrow[row][n], width = high_bits ? 16 : 8;
    __asm__("" : "+r"(pair));
    at[0] = &book->entries[pair & ((1 << width) - 1)], at[1] = &book->entries[pair >> width];
}

// Gather instructions are slower than this on Zen, and on Intel's cores with the Downfall microcode.
SIMD void look_up_entries(const codebook *book, int high_bits, const indices *of, words entries[2]) {
    __m128i even[VECTOR_ROWS], odd[VECTOR_ROWS];
    const uint16_t *at[2];
#define INSERT(n)                                 \
    nth_entries(book, high_bits, of, row, n, at), \
        even[row] = _mm_insert_epi16(even[row], *at[0], n), odd[row] = _mm_insert_epi16(odd[row], *at[1], n)
    UNROLLED for (int row = 0; row < VECTOR_ROWS; row++) {
        nth_entries(book, high_bits, of, row, 0, at);
        even[row] = _mm_loadu_si32(at[0]), odd[row] = _mm_loadu_si32(at[1]);
        INSERT(1), INSERT(2), INSERT(3), INSERT(4), INSERT(5), INSERT(6), INSERT(7);
    }
    entries[0] = (words)_mm256_setr_m128i(even[0], even[1]), entries[1] = (words)_mm256_setr_m128i(odd[0], odd[1]);
}

// Sums of two adjacent products. Signed codes pass their signs to x.
SIMD shorts multiply_bytes(int bits, words codes, words x) {
    __m256i w = (__m256i)codes;
    if (bits < 8) return (shorts)_mm256_maddubs_epi16(w, (__m256i)x);
    return (shorts)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w));
}

// Adds words `from` up to `to`. Products are added in 16 bits for as long as they cannot overflow, and widening them
// multiplies them too.
SIMD void dot_times(coding is, const words *codes, int from, int to, words multipliers, bundle x, ints *dots) {
    int run = is.bits <= 4 ? to - from : is.bits == 5 ? 4 : is.bits == 6 ? 2 : 1;
    UNROLLED for (int first = from; first < to; first += run) {
        UNROLLED for (int i = 0; i < x.count; i++) {
            shorts sums[2] = {0};
            UNROLLED for (int j = first; j < first + run; j++)
                sums[j % 2] += multiply_bytes(is.bits, codes[j], load_inputs(step_of(x, i), j, is.wide));
            dots[i] += dot_shorts((words)(sums[0] + (sums[1] >> (is.bits == 2 ? ODD_Q2_0_SHIFT : 0))), multipliers);
            if (run == 1) __asm__("" : "+x"(dots[i]));  // keeps this order, in which a code needs its registers briefly
        }
    }
}

// With the multipliers of each row's two halves.
SIMD void dot_wide(coding is, const words *codes, words first_row, words second_row, bundle x, ints *dots) {
    ints rows[2][LARGEST_BUNDLE] = {0};
    dot_times(is, codes, 0, 4, first_row, x, rows[0]);
    dot_times(is, codes, 4, 8, second_row, x, rows[1]);
    UNROLLED for (int i = 0; i < x.count; i++) {
        __m256i a = (__m256i)rows[0][i], b = (__m256i)rows[1][i];
        dots[i] += (ints)_mm256_blend_epi32(a, b, 0xf0) + (ints)_mm256_permute2x128_si256(a, b, 0x21);
    }
}

SIMD void dot_bytes(coding is, const words *codes, bundle x, ints *dots) {
    words ones = (words){0} + 0x00010001;
    if (is.wide) dot_wide(is, codes, ones, ones, x, dots);
    else dot_times(is, codes, 0, 8, ones, x, dots);
}

SIMD void dot_halves(coding is, const words *codes, words multipliers, bundle x, ints *dots) {
    words first = look_up(multipliers, (words)EACH_ROW(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c));
    words second = look_up(multipliers, (words)EACH_ROW(0x03020302, 0x07060706, 0x0b0a0b0a, 0x0f0e0f0e));
    if (is.wide) {
        dot_wide(is, codes, narrow(first, second, 0), narrow(first, second, 1), x, dots);
    } else {
        dot_times(is, codes, 0, 4, first, x, dots);
        dot_times(is, codes, 4, 8, second, x, dots);
    }
}

typedef shorts partial;

SIMD partial add_products(partial sums, words codes, words x) {
    return sums + (shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
}

SIMD ints widen(partial sums) { return dot_shorts((words)sums, (words){0} + 0x00010001); }

#include "simd_deal.h"
#include "simd_q2_0.h"
// Last: it uses what those two define.
#include "kernel_table.h"
#endif

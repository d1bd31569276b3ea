// Activations into codes, and codes into gr_code_steps. Here each row of a vector is one step.
#pragma once
#include "simd_lanes.h"

enum { WORDS = sizeof(words) / sizeof(uint32_t), GROUP_VECTORS = GR_GROUP / WORDS };

SIMD words load_words(const void *at) {
    words loaded;
    memcpy(&loaded, at, sizeof loaded);
    return loaded;
}

// Lane n of the result is the largest lane of each[n].
SIMD ints largest_of_each(const words each[WORDS]) {
    words rows[VECTOR_ROWS], turned[4];
    UNROLLED for (int row = 0; row < VECTOR_ROWS; row++) {
        transpose(each + GR_STEP * row, turned);
        rows[row] = larger(larger(turned[0], turned[1]), larger(turned[2], turned[3]));
    }
    UNROLLED for (int left = VECTOR_ROWS; left > 1; left /= 2)
        UNROLLED for (int i = 0; i < left; i += 2)
            rows[i / 2] = larger(narrow(rows[i], rows[i + 1], 0), narrow(rows[i], rows[i + 1], 1));
    return (ints)rows[0];
}

// gr_quantizer_for and gr_quantize.
SIMD void quantize(const float *values, int count, int8_t *codes, float *scales) {
    words magnitudes[WORDS];
    UNROLLED for (int unit = 0; unit < WORDS; unit++) {
        magnitudes[unit] = (words){0};
        if (unit >= count) continue;
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)
            magnitudes[unit] = larger(magnitudes[unit], load_words(values + unit * GR_GROUP + v * WORDS) & 0x7fffffff);
    }
    floats largest = (floats)largest_of_each(magnitudes), scale = largest / 127.0f;
    floats inverse = (floats)((ints)(127.0f / largest) & (largest > 1e-30f));
    memcpy(scales, &scale, sizeof scale);
    for (int unit = 0; unit < count; unit++, values += GR_GROUP, codes += GR_GROUP) {
        words rounded[GROUP_VECTORS];
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)
            rounded[v] = (words)((floats)load_words(values + v * WORDS) * inverse[unit] + GR_ROUNDER);
        store_low_bytes(codes, rounded);
    }
}

SIMD void store_steps(gr_code_step *steps, size_t offset, words rows) {
    UNROLLED for (int row = 0; row < VECTOR_ROWS; row++) store_row((uint8_t *)&steps[row] + offset, rows, row);
}

SIMD void deal(gr_form form, const int8_t *codes, const float *scales, gr_code_step *steps) {
    static const uint8_t orders[GR_FORMS][16] = {
        [GR_FORM_WORDS] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
        [GR_FORM_CRUMBS] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15},
        [GR_FORM_ENTRIES] = {0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15},
    };
    words order = load_shared(orders[form]), groups[4], dealt[4];
    shorts pairs[2] = {0};  // add up to each half's sum
    UNROLLED for (int half = 0; half < 2; half++) {
        const uint8_t *at = (const uint8_t *)codes + 16 * half;
        UNROLLED for (int u = 0; u < GR_STEP; u++)
            groups[u] = look_up(load_rows(at + u * GR_GROUP, GR_STEP * GR_GROUP), order);
        transpose(groups, dealt);
        UNROLLED for (int j = 0; j < 4; j++) {
            store_steps(steps, offsetof(gr_code_step, words) + (2 * j + half) * sizeof steps->words[0][0], dealt[j]);
            pairs[half] += ((shorts)(dealt[j] << 8) >> 8) + ((shorts)dealt[j] >> 8);
        }
    }
    words ones = (words){0} + 0x00010001, scale = load_words(scales), first = (words)dot_shorts((words)pairs[0], ones);
    words sum = first + (words)dot_shorts((words)pairs[1], ones);
    store_steps(steps, offsetof(gr_code_step, scale), scale);
    store_steps(steps, offsetof(gr_code_step, scaled_sum), (words)((floats)scale * as_floats(sum)));
    store_steps(steps, offsetof(gr_code_step, minus_sum), -sum);
    store_steps(steps, offsetof(gr_code_step, half_sums), (first & 0xffff) | (sum - first) << 16);
}

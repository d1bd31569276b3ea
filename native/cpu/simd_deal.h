// Quantised activations into gr_code_steps. Here each row of a vector is one step.
#pragma once
#include "simd_lanes.h"

SIMD void store_steps(gr_code_step *steps, size_t offset, words rows) {
    UNROLLED for (int row = 0; row < VECTOR_ROWS; row++) store_row((uint8_t *)&steps[row] + offset, rows, row);
}

SIMD void deal(gr_form form, const int8_t *codes, const gr_group_scale *scales, gr_code_step *steps) {
    static const uint8_t orders[GR_FORMS][16] = {
        [GR_FORM_WORDS] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
        [GR_FORM_CRUMBS] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15},
        [GR_FORM_ENTRIES] = {0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15},
    };
    words order = load_shared(orders[form]), groups[4], dealt[4], fields[2];
    shorts pairs = {0};  // add up to the first half's sum
    UNROLLED for (int half = 0; half < 2; half++) {
        const uint8_t *at = (const uint8_t *)codes + 16 * half;
        UNROLLED for (int u = 0; u < GR_STEP; u++)
            groups[u] = look_up(load_rows(at + u * GR_GROUP, GR_STEP * GR_GROUP), order);
        transpose(groups, dealt);
        UNROLLED for (int j = 0; j < 4; j++) {
            store_steps(steps, offsetof(gr_code_step, words) + (4 * half + j) * sizeof steps->words[0], dealt[j]);
            if (!half) pairs += ((shorts)(dealt[j] << 8) >> 8) + ((shorts)dealt[j] >> 8);
        }
    }
    load_pairs((const uint8_t *)scales, GR_STEP * sizeof *scales, fields);
    words first = (words)dot_shorts((words)pairs, (words){0} + 0x00010001), sum = fields[1];
    store_steps(steps, offsetof(gr_code_step, scale), fields[0]);
    store_steps(steps, offsetof(gr_code_step, scaled_sum), (words)((floats)fields[0] * as_floats(sum)));
    store_steps(steps, offsetof(gr_code_step, minus_sum), -sum);
    store_steps(steps, offsetof(gr_code_step, half_sums), (first & 0xffff) | (sum - first) << 16);
}

// Quantises and rearranges activations. The including file supplies `deal`, which makes VECTOR_ROWS steps out of codes.
#pragma once
#include "kernels.h"

GR_TARGET GR_FN gr_group_scale quantize_group(const float *restrict values, int8_t *restrict codes) {
    int32_t largest = 0, sum = 0;
    for (int i = 0; i < GR_GROUP; i++) {
        int32_t magnitude = (int32_t)gr_magnitude(values[i]);
        largest = magnitude > largest ? magnitude : largest;
    }
    gr_quantizer quantizer = gr_quantizer_for((uint32_t)largest);
    for (int i = 0; i < GR_GROUP; i++) sum += codes[i] = gr_quantize(values[i], quantizer.inverse);
    return (gr_group_scale){quantizer.scale, sum};
}

// Activations come from other cores, or from the GPU: waiting for all their lines at once is quicker.
GR_TARGET GR_FN void fetch(const void *memory, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)memory + at);
}

// VECTOR_ROWS steps at a time. The last few come from a copy that is filled up with zeros.
GR_TARGET GR_FN void rearrange_codes(gr_form form, const gr_source *source, int row, gr_code_step *steps) {
    enum { GROUPS = VECTOR_ROWS * GR_STEP };
    size_t group = (size_t)row * source->columns / GR_GROUP;
    if (source->codes) {
        fetch(source->codes + group * GR_GROUP, source->columns);
        fetch(source->scales + group, source->columns / GR_GROUP * sizeof *source->scales);
    } else {
        fetch(source->values + group * GR_GROUP, source->columns * sizeof(float));
    }
    for (int left = source->columns / GR_GROUP; left > 0; left -= GROUPS, group += GROUPS, steps += VECTOR_ROWS) {
        if (source->codes && left >= GROUPS) {
            deal(form, source->codes + group * GR_GROUP, source->scales + group, steps);
            continue;
        }
        int8_t codes[GROUPS][GR_GROUP];
        gr_group_scale scales[GROUPS];
        for (int unit = 0; unit < GROUPS; unit++) {
            size_t at = (group + unit) * GR_GROUP;
            if (unit >= left) {
                memset(codes[unit], 0, GR_GROUP);
                scales[unit] = (gr_group_scale){0};
            } else if (source->codes) {
                memcpy(codes[unit], source->codes + at, GR_GROUP);
                scales[unit] = source->scales[group + unit];
            } else {
                scales[unit] = quantize_group(source->values + at, codes[unit]);
            }
        }
        deal(form, (const int8_t *)codes, scales, steps);
    }
}

GR_TARGET GR_FN void rearrange_floats(const float *restrict values, int columns, gr_float_step *restrict step) {
    for (const float *end = values + columns; values < end; values += GR_STEP * GR_RUN, step++)
        for (int j = 0; j < GR_RUN; j++)
            for (int unit = 0; unit < GR_STEP; unit++) step->values[j][unit] = values[unit * GR_RUN + j];
}

GR_TARGET static void rearrange(gr_form form, const gr_source *source, int row, void *steps) {
    int columns = source->columns;
    if (form == GR_FORM_FLOATS) rearrange_floats(source->values + (size_t)row * columns, columns, steps);
    else rearrange_codes(form, source, row, steps);
}

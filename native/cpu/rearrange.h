// Quantises and rearranges activations. The including file supplies `quantize`, for up to VECTOR_ROWS steps' worth of
// groups, and `deal`, which makes that many steps out of codes.
#pragma once
#include "kernels.h"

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
        int count = left < GROUPS ? left : GROUPS;
        int8_t copies[GROUPS * GR_GROUP];
        const int8_t *codes = copies;
        float scales[GROUPS] = {0};
        if (count < GROUPS) memset(copies, 0, sizeof copies);
        if (source->codes) {
            for (int unit = 0; unit < count; unit++) scales[unit] = source->scales[group + unit].scale;
            if (count < GROUPS) memcpy(copies, source->codes + group * GR_GROUP, count * GR_GROUP);
            else codes = source->codes + group * GR_GROUP;
        } else {
            quantize(source->values + group * GR_GROUP, count, copies, scales);
        }
        deal(form, codes, scales, steps);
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

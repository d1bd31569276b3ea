// A thread's own rearranged copies of the activations that it works on. Making them again in each thread is quicker
// than waiting for one thread to make them.
#pragma once
#include "kernels.h"
#include "system.h"

// Which rows of the phase's source the scratch holds, in each form.
typedef struct {
    int count[GR_FORMS];
    int rows[GR_FORMS][GR_MAX_INPUTS];
} gr_inputs;

static inline void gr_inputs_forget(gr_inputs *held) { memset(held->count, 0, sizeof held->count); }

static inline size_t gr_input_bytes(gr_form form, int columns) {
    // The extra line keeps rows of floats out of each other's cache sets.
    if (form == GR_FORM_FLOATS) return columns * sizeof(float) + GR_LINE;
    // Steps are made as many at a time as a vector has rows.
    return gr_round_up(gr_parts(columns, GR_STEP * GR_GROUP), GR_ROW_BLOCK) * sizeof(gr_code_step);
}

// Where a form's copies start in the scratch. GR_FORMS gives the size of them all.
static inline size_t gr_inputs_offset(int form, int columns) {
    size_t offset = 0;
    for (int before = 0; before < form; before++) offset += GR_MAX_INPUTS * gr_input_bytes(before, columns);
    return offset;
}

// Makes `rows` of `source` the inputs of `product`, whose count is set.
static inline void gr_inputs_take(gr_inputs *held, void *scratch, const gr_kernels *kernels, gr_form form,
                                  const gr_source *source, const int *rows, gr_product *product) {
    uint8_t *copies = (uint8_t *)scratch + gr_inputs_offset(form, source->columns);
    product->columns = source->columns;
    product->inputs = copies;
    product->input_bytes = gr_input_bytes(form, source->columns);
    for (int i = 0; i < product->count; i++) {
        if (i < held->count[form] && held->rows[form][i] == rows[i]) continue;
        kernels->rearrange(form, source, rows[i], copies + i * product->input_bytes);
        held->rows[form][i] = rows[i];
    }
    held->count[form] = gr_max(held->count[form], product->count);
}

// Rows of weights times activations, in the order that native/quant/arithmetic.h fixes, for every vector width.
// A row's 16 lanes are four vectors' worth: step s adds to `sums[s % 4]`.
#pragma once
#include "simd_unpack.h"

enum { STEPS_ROUND = GR_LANES / GR_STEP, LARGEST_STEP_BYTES = GR_STEP * 34, HEADS = 4 };

typedef floats lanes[STEPS_ROUND];

// gr_group_term.
SIMD floats code_terms(int type, const unpacked *w, const gr_code_step *x) {
    coding is = coding_of(type);
    words half_sums = load_shared(x->half_sums);
    ints dot;
    if (is.has_half_scales) {
        words biases = (words)((shorts)w->by.half_scales * (int16_t)-is.bias);
        ints start = is.bias ? dot_shorts(biases, half_sums) : (ints){0};
        dot = dot_halves(is.bits, w->codes, x->words, w->by.half_scales, start);
    } else {
        dot = dot_bytes(is.bits, w->codes, x->words, (ints)load_shared(x->minus_sum) * is.bias);
    }
    floats scale = (floats)load_shared(x->scale), terms = as_floats((words)dot) * (w->by.scale * scale);
    if (GR_HAS_HALF_MINIMUMS(type))
        return terms - w->by.minimum * (scale * as_floats((words)dot_shorts(w->by.half_minimums, half_sums)));
    return GR_HAS_MINIMUM(type) ? terms - w->by.minimum * (floats)load_shared(x->scaled_sum) : terms;
}

// gr_run_term.
SIMD floats float_terms(const unpacked *w, const gr_float_step *x) {
    floats p[GR_RUN];
    UNROLLED for (int j = 0; j < GR_RUN; j++) p[j] = (floats)w->codes[j] * (floats)load_shared(x->values[j]);
    return ((p[0] + p[1]) + (p[2] + p[3])) + ((p[4] + p[5]) + (p[6] + p[7]));
}

SIMD floats terms(int type, const unpacked *w, const uint8_t *input, size_t step) {
    if (GR_IS_FLOAT(type)) return float_terms(w, (const gr_float_step *)input + step);
    return code_terms(type, w, (const gr_code_step *)input + step);
}

// One vector's rows.
typedef struct {
    const uint8_t *rows, *ahead, *end;  // nothing may be read from `end` on
    size_t stride, steps;
    int spare_groups;  // after the whole steps
    const uint8_t *following;  // the rows whose first heads are unpacked during these rows' last steps
    head *heads;               // a ring of HEADS
    unsigned turn;             // where in it the next step's is
} block;

SIMD int step_values(int type) { return GR_STEP * (GR_IS_FLOAT(type) ? GR_RUN : GR_GROUP); }
SIMD size_t step_bytes(int type) { return gr_row_bytes(type, 256) * step_values(type) / 256; }

SIMD void prefetch_step(int type, const block *b, size_t step) {
    size_t bytes = VECTOR_ROWS * step_bytes(type);
    UNROLLED for (size_t at = 0; at < bytes; at += 64) __builtin_prefetch(b->ahead + step * bytes + at);
}

SIMD void take_step(int type, block *b, size_t step, unpacked *w) {
    prefetch_step(type, b, step);
    if (has_heads(type) && step % 2 == 0) {
        const uint8_t *next = step + 2 < b->steps ? b->rows + (step + 2) * step_bytes(type) : b->following;
        unpack_heads(type, next, b->stride, b->heads + (b->turn + 2) % HEADS);
    }
    unpack(type, b->rows, step, b->stride, b->heads + b->turn++ % HEADS, w);
}

// The lanes left over unpack the next row's bytes, and get a scale of zero. Adding zero changes no sum, as none is -0.
SIMD void take_spare_groups(int type, const block *b, unpacked *w) {
    uint8_t copies[VECTOR_ROWS][LARGEST_STEP_BYTES];
    const uint8_t *at = b->rows + b->steps * step_bytes(type);
    size_t stride = b->stride;
    prefetch_step(type, b, b->steps);
    if ((size_t)(b->end - at) < (VECTOR_ROWS - 1) * stride + step_bytes(type)) {
        memset(copies, 0, sizeof copies);
        for (int row = 0; row < VECTOR_ROWS; row++)
            memcpy(copies[row], at + row * stride, gr_row_bytes(type, b->spare_groups * GR_GROUP));
        at = copies[0], stride = sizeof copies[0];
    }
    unpack(type, at, 0, stride, NULL, w);
    ints live = (ints)EACH_ROW(0, 1, 2, 3) < b->spare_groups;
    w->by.scale = (floats)((ints)w->by.scale & live);
    if (GR_HAS_MINIMUM(type)) w->by.minimum = (floats)((ints)w->by.minimum & live);
}

// Turning the four vectors round does not change the result.
SIMD floats fold(const lanes sums) {
    floats four = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    floats two = four + (floats)PICK(four, four, 2, 3, 2, 3);
    return two + (floats)PICK(two, two, 1, 1, 1, 1);
}

SIMD void store(const block *b, const lanes sums, float *out) {
    if (b->stride) store_firsts(fold(sums), out);
    else *out = fold(sums)[0];
}

SIMD void add_and_turn(lanes sums, floats terms) {
    floats added = sums[0] + terms;
    sums[0] = sums[1], sums[1] = sums[2], sums[2] = sums[3], sums[3] = added;
}

SIMD void multiply_one(int type, block *b, const uint8_t *input, float *out) {
    lanes sums = {0};
    unpacked w;
    for (size_t step = 0; step < b->steps; step++) {
        take_step(type, b, step, &w);
        add_and_turn(sums, terms(type, &w, input, step));
    }
    if (b->spare_groups) {
        take_spare_groups(type, b, &w);
        add_and_turn(sums, terms(type, &w, input, b->steps));
    }
    store(b, sums, out);
}

SIMD void add_to_all(int type, const unpacked *w, const gr_product *product, size_t step, lanes *sums) {
    const uint8_t *input = product->inputs;
    size_t input_bytes = product->input_bytes;
    for (lanes *end = sums + product->count; sums < end; sums++, input += input_bytes)
        (*sums)[step % STEPS_ROUND] += terms(type, w, input, step);
}

// Each step is unpacked once for all the activations.
SIMD void multiply_many(int type, block *b, const gr_product *product, int row) {
    lanes sums[GR_MAX_INPUTS];
    unpacked w;
    for (int i = 0; i < product->count; i++)
        UNROLLED for (int slot = 0; slot < STEPS_ROUND; slot++) sums[i][slot] = (floats){0};
    for (size_t step = 0; step < b->steps; step++) {
        take_step(type, b, step, &w);
        add_to_all(type, &w, product, step, sums);
    }
    if (b->spare_groups) {
        take_spare_groups(type, b, &w);
        add_to_all(type, &w, product, b->steps, sums);
    }
    for (int i = 0; i < product->count; i++) store(b, sums[i], product->out[i] + row);
}

SIMD void multiply(int type, const gr_product *product) {
    size_t row_bytes = gr_row_bytes(type, product->columns);
    int has_small_blocks = !GR_IS_FLOAT(type) && gr_row_bytes(type, 64);
    head heads[HEADS];
    block b = {.end = product->weights + product->rows * row_bytes,
               .heads = heads,
               .steps = product->columns / step_values(type),
               .spare_groups = has_small_blocks ? product->columns % step_values(type) / GR_GROUP : 0};
    for (int row = 0; row < product->rows; row += b.stride ? VECTOR_ROWS : 1) {
        b.rows = product->weights + row * row_bytes;
        b.ahead = product->ahead + row * row_bytes;
        b.stride = product->rows - row >= VECTOR_ROWS ? row_bytes : 0;  // a last few rows each fill a vector
        b.following = b.rows + (product->rows - row >= 2 * VECTOR_ROWS ? VECTOR_ROWS * row_bytes : 0);
        if (has_heads(type) && (!row || !b.stride)) unpack_heads(type, b.rows, b.stride, heads + b.turn % HEADS);
        if (product->count == 1) multiply_one(type, &b, product->inputs, product->out[0] + row);
        else multiply_many(type, &b, product, row);
    }
}

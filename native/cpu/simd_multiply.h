// Rows of weights times activations, in the order that native/quant/arithmetic.h fixes, for every vector width.
// A row's 16 lanes are four vectors' worth: step s adds to `sums[s % 4]`.
#pragma once
#include "simd_unpack.h"

enum { STEPS_ROUND = GR_LANES / GR_STEP, LARGEST_STEP_BYTES = GR_STEP * 34, ANY_COUNT = 0 };

// The bytes ahead are prefetched in this many runs at once. A Xeon's own prefetcher then keeps more lines in flight.
enum { STREAMS = 2 };

// Takes the codes' bias back out of a dot product.
SIMD ints dot_start(coding is, const unpacked *w, const gr_code_step *x) {
    if (!is.has_half_scales || !is.bias) return (ints)load_shared(x->minus_sum) * is.bias;
    return dot_shorts((words)((shorts)w->by.half_scales * (int16_t)-is.bias), load_shared(x->half_sums));
}

// gr_group_term.
SIMD floats code_terms(int type, const unpacked *w, const gr_code_step *x, ints dot) {
    words half_sums = load_shared(x->half_sums);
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

// NVFP4's gr_group_term, which needs each half's dot product by itself.
SIMD void add_half_terms(const unpacked *w, bundle x, floats *sums) {
    coding is = coding_of(GR_NVFP4);
    ints dots[2][LARGEST_BUNDLE];
    UNROLLED for (int half = 0; half < 2; half++) {
        words only = (words){0} + (1u << 16 * half), unbias = (words)((shorts)only * (int16_t)-is.bias);
        UNROLLED for (int i = 0; i < x.count; i++) {
            const gr_code_step *step = step_of(x, i);
            dots[half][i] = dot_shorts(unbias, load_shared(step->half_sums));
        }
        dot_halves(is, w->codes, only, x, dots[half]);
    }
    UNROLLED for (int i = 0; i < x.count; i++) {
        const gr_code_step *step = step_of(x, i);
        floats both = as_floats((words)dots[0][i]) * w->by.scale + as_floats((words)dots[1][i]) * w->by.second_scale;
        sums[i * STEPS_ROUND] += both * (floats)load_shared(step->scale);
    }
}

// Adds each activation's terms to its sum. Those are STEPS_ROUND apart.
SIMD void add_bundle(int type, coding is, const unpacked *w, bundle x, floats *sums) {
    ints dots[LARGEST_BUNDLE];
    if (GR_IS_FLOAT(type)) {
        UNROLLED for (int i = 0; i < x.count; i++) sums[i * STEPS_ROUND] += float_terms(w, step_of(x, i));
        return;
    }
    if (type == GR_NVFP4) {
        add_half_terms(w, x, sums);
        return;
    }
    UNROLLED for (int i = 0; i < x.count; i++) dots[i] = dot_start(is, w, step_of(x, i));
    if (is.has_half_scales) dot_halves(is, w->codes, w->by.half_scales, x, dots);
    else dot_bytes(is, w->codes, x, dots);
    UNROLLED for (int i = 0; i < x.count; i++) sums[i * STEPS_ROUND] += code_terms(type, w, step_of(x, i), dots[i]);
}

// One vector's rows.
typedef struct {
    const uint8_t *rows, *end;  // nothing may be read from `end` on
    const uint8_t *ahead[STREAMS];
    size_t stride, steps;
    int spare_groups;          // after the whole steps
    const uint8_t *following;  // the rows whose first heads are unpacked during these rows' last steps
    head *heads, *free_heads;  // two each: those of the next two steps, and room for the two after them
} strip;

SIMD int step_values(int type) { return GR_STEP * (GR_IS_FLOAT(type) ? GR_RUN : GR_GROUP); }
SIMD size_t step_bytes(int type) { return gr_row_bytes(type, 256) * step_values(type) / 256; }

SIMD void prefetch_steps(int type, const strip *s, size_t first, int count) {
    size_t bytes = VECTOR_ROWS * step_bytes(type) / STREAMS;
    UNROLLED for (int i = 0; i < STREAMS; i++) {
        const uint8_t *from = s->ahead[i] + first * bytes;
        UNROLLED for (size_t at = 0; at < count * bytes; at += 64) __builtin_prefetch(from + at);
    }
}

// The heads of this step and the next. Unpacks those of the two after them.
SIMD const head *take_heads(int type, strip *s, size_t step) {
    head *taken = s->heads;
    const uint8_t *next = step + 2 < s->steps ? s->rows + (step + 2) * step_bytes(type) : s->following;
    unpack_heads(type, next, s->stride, s->free_heads);
    s->heads = s->free_heads, s->free_heads = taken;
    return taken;
}

// The lanes left over unpack the next row's bytes, and get a scale of zero. Adding zero changes no sum, as none is -0.
SIMD void take_spare_groups(int type, coding is, const strip *s, unpacked *w) {
    uint8_t copies[VECTOR_ROWS][LARGEST_STEP_BYTES];
    const uint8_t *at = s->rows + s->steps * step_bytes(type);
    size_t stride = s->stride;
    prefetch_steps(type, s, s->steps, 1);
    if ((size_t)(s->end - at) < (VECTOR_ROWS - 1) * stride + step_bytes(type)) {
        memset(copies, 0, sizeof copies);
        for (int row = 0; row < VECTOR_ROWS; row++)
            memcpy(copies[row], at + row * stride, gr_row_bytes(type, s->spare_groups * GR_GROUP));
        at = copies[0], stride = sizeof copies[0];
    }
    unpack(type, is, at, 0, stride, NULL, w);
    ints live = (ints)EACH_ROW(0, 1, 2, 3) < s->spare_groups;
    w->by.scale = (floats)((ints)w->by.scale & live);
    if (GR_HAS_MINIMUM(type)) w->by.minimum = (floats)((ints)w->by.minimum & live);
    if (type == GR_NVFP4) w->by.second_scale = (floats)((ints)w->by.second_scale & live);
}

// Turning the four vectors round does not change the result.
SIMD floats fold(const floats sums[STEPS_ROUND]) {
    floats four = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    floats two = four + (floats)PICK(four, four, 2, 3, 2, 3);
    return two + (floats)PICK(two, two, 1, 1, 1, 1);
}

// From here on `count` is the product's as a constant, or ANY_COUNT, and `sums` has STEPS_ROUND for each activation.
SIMD void add_step(int type, int count, const unpacked *w, const gr_product *product, size_t step, floats *sums) {
    coding is = coding_for(type, count);
    size_t size = GR_IS_FLOAT(type) ? sizeof(gr_float_step) : sizeof(gr_code_step);
    bundle x = {product->inputs + step * size, product->input_bytes, count == ANY_COUNT ? 1 : count};
    if (count == ANY_COUNT) {
        floats *sum = sums + step % STEPS_ROUND, *end = sum + product->count * STEPS_ROUND;
        do add_bundle(type, is, w, x, sum), x.first += x.apart;
        while ((sum += STEPS_ROUND) != end);
    } else if (count > 1) {
        add_bundle(type, is, w, x, sums + step % STEPS_ROUND);
    } else {  // these sums stay in registers, so they are turned round rather than indexed
        add_bundle(type, is, w, x, sums);
        floats added = sums[0];
        sums[0] = sums[1], sums[1] = sums[2], sums[2] = sums[3], sums[3] = added;
    }
}

// Each step is unpacked once for all the activations.
SIMD void add_strip(int type, int count, strip *s, const gr_product *product, floats *sums) {
    int together = has_heads(type) ? 2 : 1;
    coding is = coding_for(type, count);
    unpacked w;
    for (size_t step = 0; step < s->steps; step += together) {
        const head *heads = has_heads(type) ? take_heads(type, s, step) : NULL;
        prefetch_steps(type, s, step, together);
        UNROLLED for (int second = 0; second < together; second++) {
            unpack(type, is, s->rows + step * step_bytes(type), second, s->stride, heads, &w);
            add_step(type, count, &w, product, step + second, sums);
        }
    }
    if (s->spare_groups) {
        take_spare_groups(type, is, s, &w);
        add_step(type, count, &w, product, s->steps, sums);
    }
}

// Leaves the sums at zero.
SIMD void store_strip(int count, const strip *s, const gr_product *product, int row, floats *sums) {
    for (int i = 0; i < (count == ANY_COUNT ? product->count : count); i++, sums += STEPS_ROUND) {
        if (s->stride) store_firsts(fold(sums), product->out[i] + row);
        else product->out[i][row] = fold(sums)[0];
        UNROLLED for (int slot = 0; slot < STEPS_ROUND; slot++) sums[slot] = (floats){0};
    }
}

SIMD void multiply_rows(int type, int count, const gr_product *product, floats *sums) {
    size_t row_bytes = gr_row_bytes(type, product->columns);
    int has_small_blocks = !GR_IS_FLOAT(type) && gr_row_bytes(type, 64);
    head heads[2][2];
    strip s = {.end = product->weights + product->rows * row_bytes,
               .heads = heads[0],
               .free_heads = heads[1],
               .steps = product->columns / step_values(type),
               .spare_groups = has_small_blocks ? product->columns % step_values(type) / GR_GROUP : 0};
    for (int row = 0; row < product->rows; row += s.stride ? VECTOR_ROWS : 1) {
        s.rows = product->weights + row * row_bytes;
        UNROLLED for (int i = 0; i < STREAMS; i++)
            s.ahead[i] = product->ahead + (i * product->rows + row) * row_bytes / STREAMS;
        s.stride = product->rows - row >= VECTOR_ROWS ? row_bytes : 0;  // a last few rows each fill a vector
        s.following = s.rows + (product->rows - row >= 2 * VECTOR_ROWS ? VECTOR_ROWS * row_bytes : 0);
        if (has_heads(type) && (!row || !s.stride)) unpack_heads(type, s.rows, s.stride, s.heads);
        add_strip(type, count, &s, product, sums);
        store_strip(count, &s, product, row, sums);
    }
}

// Each constant count is one more copy of the loops. 8-bit codes gain most by it: on AVX2 a step of them, with their
// signs, does not fit the registers, and a bundle uses each as it is unpacked.
SIMD void multiply_strips(int type, const gr_product *product) {
    if (product->count == 1) {
        multiply_rows(type, 1, product, (floats[STEPS_ROUND]){0});
        return;
    }
    floats sums[GR_MAX_INPUTS * STEPS_ROUND];
    memset(sums, 0, product->count * STEPS_ROUND * sizeof *sums);
    switch (!GR_IS_FLOAT(type) && coding_of(type).bits == 8 ? product->count : ANY_COUNT) {
        case 2: multiply_rows(type, 2, product, sums); break;
        case 3: multiply_rows(type, 3, product, sums); break;
        case LARGEST_BUNDLE: multiply_rows(type, LARGEST_BUNDLE, product, sums); break;
        default: multiply_rows(type, ANY_COUNT, product, sums);
    }
}
